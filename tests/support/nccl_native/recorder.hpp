// torch's own flight recorder, compiled from its headers with the stand-in's events in place of CUDA's.
#pragma once

#define FMT_HEADER_ONLY
#include <torch/csrc/distributed/c10d/FlightRecorderDetail.hpp>

#include "device.hpp"

namespace stand_in {

struct Event {
  bool query() const {
    ++queries;
    Device::get().check();
    return kernel->done;
  }

  std::shared_ptr<Kernel> kernel;
  static inline thread_local int queries = 0;
};

using Recorder = c10d::FlightRecorder<Event>;
using CommunicatorStates = std::unordered_map<std::string, std::unordered_map<std::string, std::string>>;

}  // namespace stand_in

// Never called, since there are no start events without TORCH_NCCL_ENABLE_TIMING.
template <>
inline float c10d::getDurationFromEvent(stand_in::Event&, stand_in::Event&) {
  return 0;
}
