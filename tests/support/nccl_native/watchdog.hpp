// A group's two watching threads. The texts, their order and the variables are those of ProcessGroupNCCL.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "recorder.hpp"

namespace stand_in {

using Milliseconds = std::chrono::milliseconds;

constexpr const char* NCCL_VERSION = "2.29.7";

inline c10::SourceLocation source(const char* function, uint32_t line) {
  return {function, "/pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp", line};
}

template <int severity = c10::GLOG_ERROR, typename... Words>
void say(uint32_t line, const Words&... words) {
  c10::MessageLogger(source("", line), severity).stream() << c10::str(words...);
}

// One enqueued operation, as the watchdog and the caller's handle both see it.
struct Operation {
  std::string name() const {
    return c10::str("WorkNCCL(SeqNum=", number, ", OpType=", c10d::opTypeToString(type), ", NumelIn=", elements_in,
                    ", NumelOut=", elements_out, ", Timeout(ms)=", timeout.count(), ")");
  }

  std::exception_ptr error(std::optional<Milliseconds> limit) {
    Lock lock(mutex);
    auto age = std::chrono::duration_cast<Milliseconds>(Clock::now() - enqueued);
    if (!found && end.kernel->communicator->lost_a_peer) {
      c10::DistBackendError lost(
          source("checkForNCCLErrorsInternal", 2802),
          c10::str("NCCL error: remote process exited or there was a network error, NCCL version ", NCCL_VERSION,
                   "\nncclRemoteError: A call failed possibly due to a network error or a remote process exiting"
                   " prematurely.\nLast error:\nsocketProgress: Connection closed by remote peer localhost<42830>"));
      say(690, prefix, "Collective ", name(), " raised the following async exception: ", lost.what());
      found = std::make_exception_ptr(lost);
    } else if (!found && limit && age >= *limit) {
      auto text = c10::str(prefix, "Watchdog caught collective operation timeout: ", name(), " ran for ", age.count(),
                           " milliseconds before timing out.");
      say(757, text);
      found = std::make_exception_ptr(c10::DistBackendError(source("checkTimeout", 760), text));
    }
    return found;
  }

  void give_up(bool tear_down) {
    say(818, prefix, "Some NCCL operations have failed or timed out. Due to the asynchronous nature of CUDA kernels,"
                     " subsequent GPU operations might run on corrupted/incomplete data.");
    if (!tear_down) return;
    say(832, prefix, "To avoid data inconsistency, we are taking the entire process down.");
    std::rethrow_exception(found);
  }

  Event end;
  std::string prefix;
  c10d::OpType type;
  int64_t number, elements_in, elements_out;
  Milliseconds timeout;
  Recorder::TraceIdentifier entry;
  Clock::time_point enqueued = Clock::now();
  std::mutex mutex;
  std::exception_ptr found;
};

class Watchdog {
 public:
  Watchdog(size_t uid, int global_rank, c10::intrusive_ptr<c10d::Store> store, std::function<std::string()> prefix,
           std::function<void()> abort_communicators)
      : uid_(uid), global_rank_(global_rank), store_(store), prefix_(prefix), abort_communicators_(abort_communicators) {
    if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) store_ = prefixed->getUnderlyingNonPrefixStore();
    if (blocking_wait) return;
    threads_.emplace_back([this] { run(); });
    threads_.emplace_back([this] { monitor(); });
  }

  void watch(std::shared_ptr<Operation> operation) {
    if (blocking_wait) return;
    Lock lock(pending_mutex_);  // as in torch, this blocks the caller while the watchdog sleeps after a failure
    status->lastEnqueuedSeq = operation->number;
    pending_.push_back(std::move(operation));
  }

  void stop() {
    {
      Lock lock(stop_mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    WithoutGil released;
    for (auto& thread : std::exchange(threads_, {})) thread.join();
  }

  const std::shared_ptr<c10d::ProcessGroupStatus> status = std::make_shared<c10d::ProcessGroupStatus>();
  const bool blocking_wait = c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT"}, false);

 private:
  static constexpr const char* DUMP_KEY = "exception_dump";
  enum Handling { NONE, TEAR_DOWN, CLEAN_UP_ONLY, SKIP_CLEAN_UP };

  // Returns false once the group is stopping.
  bool pause(Milliseconds time) {
    Lock lock(stop_mutex_);
    return !wake_.wait_for(lock, time, [this] { return stopping_; });
  }

  void run() {
    c10::setThreadName("pt_nccl_watchdg");
    try {
      for (bool again = true; again;) {
        again = pause(Milliseconds(100));
        Lock lock(pending_mutex_);
        pending_.remove_if([this](auto& operation) { return retire(*operation); });
      }
    } catch (std::exception& error) {
      auto text = c10::str(prefix_(), "Process group watchdog thread terminated with exception: ", error.what());
      say(2197, text);
      // Uncaught, so that the C++ runtime prints it and aborts.
      std::rethrow_exception(std::make_exception_ptr(c10::DistBackendError(source("run", 2203), text)));
    }
  }

  bool retire(Operation& operation) {
    if (operation.error(operation.timeout)) {
      fail(operation);
    } else if (!operation.end.query()) {
      return false;
    }
    status->lastCompletedSeq = operation.number;
    Recorder::get()->retire_id(operation.entry.id, operation.entry.reset_epoch, true);
    return true;
  }

  void fail(Operation& operation) {
    say(2395, prefix_(), " failure detected by watchdog at work sequence id: ", operation.number,
        " PG status: last enqueued work: ", status->lastEnqueuedSeq, ", last completed work: ", status->lastCompletedSeq);
    if (auto entry = Recorder::get()->getEntry(operation.entry.id, operation.entry.reset_epoch)) {
      say(801, "Stack trace of the failed collective: \n", entry->getTraceback());
    }
    try {
      auto* rank = reinterpret_cast<const uint8_t*>(&global_rank_);
      store_->set(DUMP_KEY, std::vector(rank, rank + sizeof global_rank_));
    } catch (std::exception& error) {
      say(2715, prefix_(), "Failed to broadcast signal ", DUMP_KEY, " through TCPStore. Error: ", error.what());
    }
    if (!dumping_.exchange(true)) say(2732, prefix_(), "First PG on this rank to signal dumping.");
    std::this_thread::sleep_for(4 * Milliseconds(dump_time_));
    if (handling_ == TEAR_DOWN || handling_ == CLEAN_UP_ONLY) {
      abort_communicators_();
      // That took 0.2 to 1.5 s in a public log, and the program ran on meanwhile.
      std::this_thread::sleep_for(Milliseconds(200));
    }
    operation.give_up(handling_ == TEAR_DOWN || handling_ == SKIP_CLEAN_UP);
  }

  void monitor() {
    c10::setThreadName("pt_nccl_heartbt");
    std::string signaller;
    while (signaller.empty()) {
      if (!pause(Milliseconds(uid_ == 0 ? check_interval_ : 1000 * heartbeat_seconds_))) return;
      if (uid_ == 0 && dump_on_timeout_) signaller = dumping_ ? "this local rank" : remote_signaller();
    }
    say(1987, prefix_(), "Received a dump signal due to a collective timeout from ", signaller,
        " and we will try our best to dump the debug info. Last enqueued NCCL work: ", status->lastEnqueuedSeq,
        ", last completed NCCL work: ", status->lastCompletedSeq,
        ".This is most likely caused by incorrect usages of collectives, e.g., wrong sizes used across ranks, the order"
        " of collectives is not same for all ranks or the scheduled collective, for some reason, didn't run."
        " Additionally, this can be caused by GIL deadlock or other reasons such as network errors or bugs in the"
        " communications library (e.g. NCCL), etc. ");
    say(1700, prefix_(), "ProcessGroupNCCL preparing to dump debug info. Include stack trace: 1, only active collectives: 0");
    if (!pause(Milliseconds(1000 * heartbeat_seconds_))) return;
    say<c10::GLOG_FATAL>(1725, prefix_(), prefix_(),
                         "Terminating the process after attempting to dump debug info, due to collective timeout or exception.");
  }

  std::string remote_signaller() {
    try {
      if (!store_->check({DUMP_KEY})) return "";
      say(1890, prefix_(), "Observed flight recorder dump signal from another rank via TCPStore.");
      dumping_ = true;
      return c10::str(" rank ", *reinterpret_cast<int*>(store_->get(DUMP_KEY).data()));
    } catch (std::exception& error) {
      say<c10::GLOG_WARNING>(1870, prefix_(), "Failed to check the \"should dump\" flag on TCPStore, (maybe TCPStore"
                             " server has shut down too early), with error: ", error.what());
      return "";
    }
  }

  const int handling_ = c10d::getCvarInt({"TORCH_NCCL_ASYNC_ERROR_HANDLING"}, SKIP_CLEAN_UP);
  const int dump_time_ = c10d::getCvarInt({"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"}, 15000);
  const int check_interval_ = c10d::getCvarInt({"TORCH_NCCL_COORD_CHECK_MILSEC"}, 1000);
  const int heartbeat_seconds_ = c10d::getCvarInt({"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"}, 480);
  const bool dump_on_timeout_ = c10d::getCvarBool({"TORCH_NCCL_DUMP_ON_TIMEOUT"}, true);
  const size_t uid_;
  const int global_rank_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::function<std::string()> prefix_;
  std::function<void()> abort_communicators_;
  std::list<std::shared_ptr<Operation>> pending_;
  std::mutex pending_mutex_, stop_mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
  static inline std::atomic<bool> dumping_ = false;
};

}  // namespace stand_in
