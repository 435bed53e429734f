// What the GPU and NCCL's proxy thread do: run queued kernels in order, behind the host's back.
#pragma once

#include <Python.h>
#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <condition_variable>
#include <list>
#include <thread>

#include "link.hpp"

namespace stand_in {

using Clock = std::chrono::steady_clock;
using Tensors = std::vector<at::Tensor>;
using Lock = std::unique_lock<std::mutex>;

struct WithoutGil {
  PyThreadState* state = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() noexcept(false) {
    if (state) PyEval_RestoreThread(state);
  }
};

struct Bytes {
  Bytes() = default;
  Bytes(const at::Tensor& tensor) : start(static_cast<char*>(tensor.data_ptr())), size(tensor.nbytes()) {
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  }
  char* start = nullptr;
  size_t size = 0;
};

// One message to a peer, and one from it.
struct Exchange {
  std::shared_ptr<Link> link;
  std::string label;
  Bytes out, in;
  bool arrived = false;
};

struct Kernel;
using Kernels = std::vector<std::shared_ptr<Kernel>>;

struct Communicator {
  Links links;
  std::map<std::string, int> counts;  // of the messages so far, for each kind
  std::weak_ptr<Kernel> last;
  std::atomic<bool> lost_a_peer = false, aborted = false;
};

struct Kernel {
  std::shared_ptr<Communicator> communicator = std::make_shared<Communicator>();
  std::vector<Exchange> exchanges;
  std::vector<std::function<void()>> reductions;
  std::chrono::duration<double> takes{0};
  Tensors tensors;
  Kernels after;
  std::optional<Clock::time_point> began;
  std::atomic<bool> done = false;
};

class Device {
 public:
  static Device& get() {
    static auto* device = new Device;  // never freed, since its thread outlasts the interpreter
    return *device;
  }

  // Without `on_current_stream` it goes to the communicator's own stream, and `join` is to follow.
  void launch(const std::shared_ptr<Kernel>& kernel, bool on_current_stream) {
    Tensors freed;  // here, because freeing one may take the GIL
    Lock lock(mutex_);
    freed.swap(spent_);
    std::call_once(started_, [this] { std::thread([this] { run(); }).detach(); });
    std::erase_if(current_, [](auto& earlier) { return earlier->done.load(); });
    kernel->after = current_;
    if (auto last = kernel->communicator->last.lock()) kernel->after.push_back(last);
    kernel->communicator->last = kernel;
    if (on_current_stream) current_ = {kernel};
    queue_.push_back(kernel);
    busy = true;
    wake_.notify_one();
  }

  void join(const std::shared_ptr<Kernel>& kernel) {
    Lock lock(mutex_);
    current_.push_back(kernel);
  }

  void synchronize_stream() {
    synchronize([&](auto& kernel) { return std::ranges::count(current_, kernel) > 0; });
  }

  // Spins as CUDA does, until the chosen kernels have ended. No signal handler of Python's runs meanwhile.
  template <typename Choice>
  void synchronize(Choice chosen) {
    if (!busy) return;
    Kernels awaited;
    {
      Lock lock(mutex_);
      std::ranges::copy_if(queue_, std::back_inserter(awaited), chosen);
    }
    if (awaited.empty()) return;
    WithoutGil released;
    for (auto& kernel : awaited) {
      while (!kernel->done && !failed) sched_yield();
    }
  }

  // Its kernels end with whatever their tensors hold.
  void abort(Communicator& communicator) {
    Lock lock(mutex_);
    communicator.aborted = true;
    for (auto& [rank, link] : communicator.links) link->disconnect();
  }

  void check() const {
    if (!failed) return;
    throw c10::AcceleratorError(
        {"c10_cuda_check_implementation", "/pytorch/c10/cuda/CUDAException.cpp", 44}, 710,
        "CUDA error: device-side assert triggered\n"
        "Search for `cudaErrorAssert' in https://docs.nvidia.com/cuda/cuda-runtime-api/group__CUDART__TYPES.html"
        " for more information.\n"
        "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below"
        " might be incorrect.\n"
        "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
        "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n");
  }

  std::atomic<bool> busy = false, failed = false;

 private:
  void run() {
    at::DisableRecordFunctionGuard unobserved;
    for (;;) {
      bool over_network = false;
      {
        Lock lock(mutex_);
        wake_.wait(lock, [this] { return busy && !failed; });
        std::erase_if(queue_, [&](auto& kernel) { return advance(*kernel, over_network); });
        busy = !queue_.empty();
      }
      // NCCL's proxy spins only for the network.
      over_network ? sched_yield() : usleep(500);
    }
  }

  bool advance(Kernel& kernel, bool& over_network) {
    if (!std::ranges::all_of(kernel.after, [](auto& earlier) { return earlier->done.load(); })) return false;
    kernel.after.clear();
    if (!kernel.communicator->aborted) {
      if (!exchange(kernel, over_network) || Clock::now() - *kernel.began < kernel.takes) return false;
      for (auto& reduce : kernel.reductions) reduce();
    }
    std::ranges::move(kernel.tensors, std::back_inserter(spent_));
    kernel.tensors.clear();
    return kernel.done = true;
  }

  static bool exchange(Kernel& kernel, bool& over_network) {
    if (!kernel.began) {
      kernel.began = Clock::now();
      for (auto& step : kernel.exchanges) {
        step.link->send(c10::str(step.label, " ", step.out.size), std::string(step.out.start, step.out.size));
      }
    }
    bool complete = true;
    for (auto& step : kernel.exchanges) {
      step.link->pump();
      if (auto payload = step.link->take(c10::str(step.label, " ", step.in.size))) {
        payload->copy(step.in.start, step.in.size);
        step.arrived = true;
      }
      complete &= step.arrived && step.link->flushed();
      over_network |= step.link->remote;
      // Over NVLink or shared memory nothing tells that a peer has gone.
      if (!step.arrived && step.link->closed && step.link->remote) kernel.communicator->lost_a_peer = true;
    }
    return complete;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::once_flag started_;
  std::list<std::shared_ptr<Kernel>> queue_;
  Kernels current_;  // what the current stream waits for
  Tensors spent_;
};

}  // namespace stand_in
