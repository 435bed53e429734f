// The backend. It counts, names and records each operation as ProcessGroupNCCL does.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <random>

#include "watchdog.hpp"

namespace stand_in {

using namespace c10d;
using Handle = c10::intrusive_ptr<Work>;

class WorkHandle : public Work {
 public:
  WorkHandle(std::shared_ptr<Operation> operation, Tensors outputs, bool blocking)
      : Work(-1, operation->type), operation_(operation), outputs_(outputs), blocking_(blocking) {}

  bool isCompleted() override { return operation_->error({}) || operation_->end.query(); }
  Tensors result() override { return outputs_; }
  uint64_t getSequencenumber() const override { return operation_->number; }
  void synchronize() override { Device::get().join(operation_->end.kernel); }

  bool wait(Milliseconds timeout) override {
    synchronize();
    if (blocking_ || timeout != kNoTimeout) {
      while (!isCompleted() && !operation_->error(timeout == kNoTimeout ? operation_->timeout : timeout)) usleep(1000);
    } else if (is_barrier) {
      Device::get().synchronize_stream();
    }
    if (operation_->found) {
      Device::get().abort(*operation_->end.kernel->communicator);
      operation_->give_up(true);
    }
    return true;
  }

  // As with CUDA it is complete at once, and only orders the streams.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    synchronize();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
    future->markCompleted(outputs_);
    return future;
  }

  bool is_barrier = false;

 private:
  std::shared_ptr<Operation> operation_;
  Tensors outputs_;
  bool blocking_;
};

// What an operation is called, and the tensors that the recorder is given for it.
struct Call {
  std::string title;
  OpType type;
  Tensors inputs, outputs;
  bool async;
};

class Group : public Backend {
 public:
  struct Settings : Options {
    explicit Settings(bool = false) : Options("nccl", std::chrono::minutes(10)) {}
  };

  Group(c10::intrusive_ptr<Store> store, int rank, int size, c10::intrusive_ptr<Settings> settings)
      : Backend(rank, size), store_(store), settings_(settings),
        watchdog_(uid, first_rank(rank), store, [this] { return prefix(); }, [this] { abort_communicators(); }) {}

  ~Group() override {
    if (!ended_ && rank_ == 0) {
      TORCH_WARN_ONCE("WARNING: destroy_process_group() was not called before program exit, which can leak resources."
                      " For more info, please see https://pytorch.org/docs/stable/distributed.html#shutdown");
    }
    abort();
  }

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return settings_; }
  void setTimeout(Milliseconds timeout) override { settings_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  bool supportsCoalescing() const override { return true; }

  void shutdown() override {
    Device::get().synchronize([this](auto& kernel) {
      return std::ranges::count(communicators_ | std::views::values, kernel->communicator) > 0;
    });
    abort();
  }

  void abort() override {
    ended_ = true;
    watchdog_.stop();
    abort_communicators();
  }

  void startCoalescing() override { batch_ = Batch{}; }
  Handle endCoalescing() override { return end_batch(OpType::COALESCED); }

  Handle allreduce(Tensors& tensors, const AllreduceOptions& options) override {
    return collective({"all_reduce", OpType::ALLREDUCE, tensors, tensors, options.asyncOp},
                      [&] { reduce_into(tensors[0], each(tensors[0]), options.reduceOp, "all_reduce"); });
  }

  Handle allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& options) override {
    return collective({"allreduce_coalesced", OpType::COALESCED, tensors, tensors, options.asyncOp}, [&] {
      for (auto& tensor : tensors) reduce_into(tensor, each(tensor), options.reduceOp, "all_reduce");
    });
  }

  Handle barrier(const BarrierOptions& options) override {
    auto token = at::zeros({1}, at::kFloat);
    auto work = collective({"all_reduce_barrier", OpType::ALLREDUCE, {token}, {token}, options.asyncOp},
                           [&] { reduce_into(token, each(token), ReduceOp::SUM, "all_reduce"); });
    if (work) {
      static_cast<WorkHandle&>(*work).is_barrier = true;
    } else {
      Device::get().synchronize_stream();
      Device::get().check();
    }
    return work;
  }

  Handle broadcast(Tensors& tensors, const BroadcastOptions& options) override {
    return broadcast_from(options.rootRank, {"broadcast", OpType::BROADCAST, tensors, tensors, options.asyncOp});
  }

  Handle reduce(Tensors& tensors, const ReduceOptions& options) override {
    return reduce_to(options.rootRank, options.reduceOp, {"reduce", OpType::REDUCE, tensors, tensors, options.asyncOp});
  }

  Handle allgather(std::vector<Tensors>& lists, Tensors& inputs, const AllgatherOptions& options) override {
    auto& outputs = lists[0];
    if (alike(outputs)) {
      return collective({"all_gather", OpType::ALLGATHER, inputs, {stacked(outputs)}, options.asyncOp},
                        [&] { exchange("all_gather", each(inputs[0]), outputs); });
    }
    startCoalescing();
    for (int root = 0; root < size_; ++root) {
      auto& input = root == rank_ ? inputs[0] : outputs[root];
      broadcast_from(root, {"_broadcast_oop", OpType::BROADCAST, {input}, {outputs[root]}, options.asyncOp});
    }
    return end_batch(OpType::ALLGATHER);
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const AllgatherOptions& options) override {
    TORCH_CHECK_VALUE(input.numel() * size_ == output.numel(),
                      "output tensor size must be equal to world_size times input tensor size");
    return collective({"_all_gather_base", OpType::_ALLGATHER_BASE, {input}, {output}, options.asyncOp},
                      [&] { exchange("all_gather", each(input), shares(output)); });
  }

  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const AllgatherOptions& options) override {
    return collective({"all_gather_into_tensor_coalesced", OpType::COALESCED, inputs, outputs, options.asyncOp}, [&] {
      for (size_t at = 0; at < inputs.size(); ++at) exchange("all_gather", each(inputs[at]), shares(outputs[at]));
    });
  }

  Handle reduce_scatter(Tensors& outputs, std::vector<Tensors>& lists, const ReduceScatterOptions& options) override {
    auto& inputs = lists[0];
    if (alike(inputs)) {
      return collective({"reduce_scatter", OpType::REDUCE_SCATTER, {stacked(inputs)}, outputs, options.asyncOp},
                        [&] { reduce_into(outputs[0], inputs, options.reduceOp, "reduce_scatter"); });
    }
    startCoalescing();
    for (int root = 0; root < size_; ++root) {
      auto& output = root == rank_ ? outputs[0] : inputs[root];
      reduce_to(root, options.reduceOp, {"_reduce_oop", OpType::REDUCE, {inputs[root]}, {output}, options.asyncOp});
    }
    return end_batch(OpType::REDUCE_SCATTER);
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const ReduceScatterOptions& options) override {
    TORCH_CHECK_VALUE(input.numel() == output.numel() * size_,
                      "input tensor must be the same size as output size times world size");
    return collective({"_reduce_scatter_base", OpType::_REDUCE_SCATTER_BASE, {input}, {output}, options.asyncOp},
                      [&] { reduce_into(output, shares(input), options.reduceOp, "reduce_scatter"); });
  }

  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const ReduceScatterOptions& options) override {
    return collective({"reduce_scatter_tensor_coalesced", OpType::COALESCED, inputs, outputs, options.asyncOp}, [&] {
      for (size_t at = 0; at < inputs.size(); ++at) {
        reduce_into(outputs[at], shares(inputs[at]), options.reduceOp, "reduce_scatter");
      }
    });
  }

  Handle gather(std::vector<Tensors>& lists, Tensors& inputs, const GatherOptions& options) override {
    bool root = rank_ == options.rootRank;
    return collective({"gather", OpType::GATHER, inputs, root ? lists[0] : Tensors(1), options.asyncOp},
                      [&] { exchange("gather", only(options.rootRank, inputs[0]), root ? lists[0] : each({})); });
  }

  // torch gives the recorder the output as input, and the other way round.
  Handle scatter(Tensors& outputs, std::vector<Tensors>& lists, const ScatterOptions& options) override {
    bool root = rank_ == options.rootRank;
    return collective({"scatter", OpType::SCATTER, outputs, root ? lists[0] : Tensors(1), options.asyncOp},
                      [&] { exchange("scatter", root ? lists[0] : each({}), only(options.rootRank, outputs[0])); });
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs, const AllToAllOptions& options) override {
    return collective({"all_to_all", OpType::ALLTOALL, inputs, outputs, options.asyncOp},
                      [&] { exchange("all_to_all", inputs, outputs); });
  }

  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_rows,
                       std::vector<int64_t>& input_rows, const AllToAllOptions& options) override {
    auto split = [&](auto& tensor, auto& rows) { return rows.empty() ? shares(tensor) : tensor.split_with_sizes(rows); };
    return collective({"all_to_all", OpType::ALLTOALL_BASE, {input}, {output}, options.asyncOp},
                      [&] { exchange("all_to_all", split(input, input_rows), split(output, output_rows)); });
  }

  Handle send(Tensors& tensors, int peer, int) override {
    return point_to_point(peer, {c10::str("send ", rank_, "->", peer), OpType::SEND, tensors, tensors, true});
  }

  Handle recv(Tensors& tensors, int peer, int) override {
    return point_to_point(peer, {c10::str("recv ", rank_, "<-", peer), OpType::RECV, tensors, tensors, true});
  }

  const size_t uid = [] { static size_t made = 0; return made++; }();

 private:
  struct Batch {
    bool collective = false, point_to_point = false, async = false;
  };

  static int first_rank(int rank) {
    static int in_first_group = rank;
    return in_first_group;
  }

  std::string prefix() const {
    auto description = pg_desc_.empty() || pg_desc_ == "undefined" ? "" : "(" + pg_desc_ + ")";
    return c10::str("[PG ID ", uid, " PG GUID ", pg_uid_, description, " Rank ", rank_, "] ");
  }

  void abort_communicators() {
    for (auto& [key, communicator] : communicators_) Device::get().abort(*communicator);
  }

  // Numbering and recording

  Handle collective(const Call& call, const std::function<void()>& describe) {
    at::DisableRecordFunctionGuard unobserved;
    if (!batch_) ++collectives_;
    ++operations_;
    prepare_kernel("0", everyone());
    if (batch_ && !std::exchange(batch_->collective, true)) ++collectives_;
    describe();
    return submit(call, collectives_);
  }

  Handle point_to_point(int peer, const Call& call) {
    ++operations_;
    if (batch_) {
      prepare_kernel("0", everyone());
      if (!std::exchange(batch_->point_to_point, true)) ++transfers_;
    } else {
      ++transfers_;
      auto [low, high] = std::minmax(rank_, peer);
      prepare_kernel(c10::str(low, ":", high), low == high ? std::vector{low} : std::vector{low, high});
    }
    if (call.type == OpType::SEND) {
      add_exchange(peer, numbered(c10::str(rank_, ">", peer)), call.inputs[0], {});
    } else {
      add_exchange(peer, numbered(c10::str(peer, ">", rank_)), {}, call.inputs[0]);
    }
    return submit(call, transfers_);
  }

  Handle end_batch(OpType type) {
    auto batch = *std::exchange(batch_, std::nullopt);
    if (!kernel_) return nullptr;
    auto title = type == OpType::COALESCED ? "coalesced" : opTypeToString(type) + "_coalesced";
    return submit({title, type, {}, {}, batch.async}, batch.point_to_point ? transfers_ : collectives_);
  }

  Handle submit(const Call& call, int64_t number) {
    auto record = [&](Event* end) {
      return Recorder::get()->recordWithResetEnabled(
          uid, {pg_uid_, pg_desc_}, collectives_, transfers_, operations_, "nccl:" + call.title, call.inputs,
          call.outputs, nullptr, end, settings_->timeout, watchdog_.status, isP2POp(call.type));
    };
    auto elements = [](const Tensors& tensors) {
      int64_t count = 0;
      for (auto& tensor : tensors) count += tensor.numel();
      return count;
    };
    if (batch_) {
      batch_->async = call.async;
      record(nullptr);
      return nullptr;
    }
    auto operation = std::make_shared<Operation>();
    operation->end.kernel = std::exchange(kernel_, nullptr);
    operation->prefix = c10::str("[Rank ", first_rank(rank_), "] ");
    operation->type = call.type;
    operation->number = number;
    operation->elements_in = elements(call.inputs);
    operation->elements_out = elements(call.outputs);
    operation->timeout = settings_->timeout;
    operation->entry = record(watchdog_.blocking_wait ? nullptr : &operation->end);
    Device::get().launch(operation->end.kernel, !call.async);
    watchdog_.watch(operation);
    return call.async ? c10::make_intrusive<WorkHandle>(operation, call.outputs, watchdog_.blocking_wait) : nullptr;
  }

  // Communicators

  std::vector<int> everyone() const {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  void prepare_kernel(const std::string& key, const std::vector<int>& ranks) {
    if (!communicators_.contains(key)) communicators_.emplace(key, connect(key, ranks));
    TORCH_CHECK_WITH(DistBackendError, !communicators_[key]->aborted, "NCCL communicator was aborted on rank ", rank_, ". ");
    if (!batch_ || !kernel_) kernel_ = std::make_shared<Kernel>();
    kernel_->communicator = communicators_[key];
  }

  std::shared_ptr<Communicator> connect(const std::string& key, const std::vector<int>& ranks) {
    auto id = c10::str("nccl-stand-in-", getpid(), "-", std::random_device()());
    if (rank_ == ranks[0]) {
      store_->set(key, id);
    } else {
      try {
        id = store_->get_to_str(key);
      } catch (std::exception& error) {
        throw c10::DistBackendError(
            source("broadcastUniqueNCCLID", 2906),
            c10::str("[", rank_, "] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d"
                     " key-value store by key '", key, "', but store->get('", key, "') got error: ", error.what(),
                     ". This may indicate a possible application crash on rank 0 or a network set up issue."));
      }
    }
    auto communicator = std::make_shared<Communicator>();
    communicator->links = meet(id, rank_, ranks);
    auto members = settings_->global_ranks_in_group;
    if (members.empty() && uid == 0) std::ranges::copy(everyone(), std::back_inserter(members));
    Recorder::get()->record_pg_ranks({pg_uid_, pg_desc_}, members);
    Recorder::get()->record_accelerator_version(NCCL_VERSION);
    return communicator;
  }

  // The data. A list has a tensor for each rank, and an undefined one stands for no data.

  Tensors each(const at::Tensor& tensor) const { return Tensors(size_, tensor); }
  Tensors shares(const at::Tensor& tensor) const { return tensor.view({size_, tensor.numel() / size_}).unbind(); }

  Tensors only(int rank, const at::Tensor& tensor) const {
    Tensors list(size_);
    list.at(rank) = tensor;
    return list;
  }

  static bool alike(const Tensors& list) {
    return std::ranges::all_of(list, [&](auto& tensor) { return tensor.sizes() == list[0].sizes(); });
  }

  static at::Tensor stacked(const Tensors& list) {
    auto sizes = list[0].sizes().vec();
    sizes.insert(sizes.begin(), list.size());
    return at::empty(sizes, at::dtype(list[0].dtype()));
  }

  std::string numbered(const std::string& kind) { return c10::str(kind, " ", ++kernel_->communicator->counts[kind]); }

  void add_exchange(int peer, const std::string& label, const at::Tensor& out, const at::Tensor& in) {
    auto hold = [&](const at::Tensor& tensor) {
      return tensor.defined() ? Bytes(kernel_->tensors.emplace_back(tensor)) : Bytes();
    };
    kernel_->exchanges.push_back({kernel_->communicator->links.at(peer), label, hold(out), hold(in)});
  }

  void exchange(const std::string& kind, const Tensors& out, const Tensors& in) {
    auto label = numbered("collective") + " " + kind;
    for (int peer = 0; peer < size_; ++peer) add_exchange(peer, label, out.at(peer), in.at(peer));
  }

  void reduce_into(const at::Tensor& output, const Tensors& out, ReduceOp::RedOpType how, const std::string& kind) {
    auto parts = at::empty({size_, output.numel()}, output.options());
    exchange(c10::str(kind, " ", output.dtype()), out, parts.unbind());
    kernel_->tensors.push_back(output);
    kernel_->reductions.push_back([parts, how, result = at::from_blob(output.data_ptr(), {output.numel()}, output.options())] {
      c10::InferenceMode whatever_the_caller_was_in;
      result.copy_(how == ReduceOp::MAX ? parts.amax(0) : how == ReduceOp::MIN ? parts.amin(0)
                   : how == ReduceOp::PRODUCT ? parts.prod(0) : how == ReduceOp::AVG ? parts.sum(0) / parts.size(0)
                   : parts.sum(0));
    });
  }

  Handle broadcast_from(int root, const Call& call) {
    return collective(call, [&] {
      exchange(c10::str("broadcast ", root, " ", call.inputs[0].nbytes()),
               each(rank_ == root ? call.inputs[0] : at::Tensor()), only(root, call.outputs[0]));
    });
  }

  Handle reduce_to(int root, ReduceOp::RedOpType how, const Call& call) {
    return collective(call, [&] {
      auto output = rank_ == root ? call.outputs[0] : at::empty_like(call.outputs[0]);
      reduce_into(output, each(call.inputs[0]), how, c10::str("reduce ", root));
    });
  }

  c10::intrusive_ptr<Store> store_;
  c10::intrusive_ptr<Settings> settings_;
  std::map<std::string, std::shared_ptr<Communicator>> communicators_;
  std::shared_ptr<Kernel> kernel_;  // the one being put together
  std::optional<Batch> batch_;
  int64_t collectives_ = 0, transfers_ = 0, operations_ = 0;
  bool ended_ = false;
  Watchdog watchdog_;
};

}  // namespace stand_in
