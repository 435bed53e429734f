// What Python sees, and the two places where the host waits for the device.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <fstream>

#include "group.hpp"

namespace stand_in {

// `.item()` and `bool()`, also where torch's C++ calls them.
c10::Scalar read_scalar(c10::DispatchKeySet keys, const at::Tensor& tensor) {
  Device::get().synchronize_stream();
  Device::get().check();
  c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  return at::_ops::_local_scalar_dense::redispatch(keys & later, tensor);
}

// The CPU computes at once, so an operator has to wait for the kernels that use its tensors.
std::unique_ptr<at::ObserverContext> wait_for_arguments(const at::RecordFunction& call) {
  if (!Device::get().busy || !std::string_view(call.name()).starts_with("aten::")) return nullptr;
  Tensors used;
  for (auto& argument : call.inputs()) {
    if (argument.isTensor()) used.push_back(argument.toTensor());
    if (argument.isTensorList()) std::ranges::copy(argument.toTensorVector(), std::back_inserter(used));
  }
  std::erase_if(used, [](auto& tensor) { return !tensor.has_storage(); });
  Device::get().synchronize([&](auto& kernel) {
    return std::ranges::find_first_of(used, kernel->tensors, [](auto& one, auto& other) { return one.is_alias_of(other); }) != used.end();
  });
  return nullptr;
}

template <typename Dump>
py::bytes noted(bool with_entries, Dump dump) {
  Event::queries = 0;
  std::string result = dump();
  if (const char* path = getenv("NCCL_STAND_IN_DUMPS"); path && with_entries) {
    std::ofstream(path, std::ios::app) << c10::str("pid ", getpid(), " queried ", Event::queries, " events\n");
  }
  return result;
}

}  // namespace stand_in

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("_local_scalar_dense", TORCH_FN(stand_in::read_scalar));
}

PYBIND11_MODULE(nccl_native, module) {
  using namespace stand_in;
  using Flag = std::optional<bool>;

  at::addGlobalCallback(at::RecordFunctionCallback(wait_for_arguments).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  pthread_atfork(nullptr, nullptr, [] { Device::get().busy = false; });  // a DataLoader's worker has no device

  py::class_<Group, Backend, c10::intrusive_ptr<Group>> group(module, "ProcessGroupNCCL");
  py::class_<Group::Settings, Backend::Options, c10::intrusive_ptr<Group::Settings>>(group, "Options", py::dynamic_attr())
      .def(py::init<bool>(), py::arg("is_high_priority_stream") = false);
  group.def(py::init<c10::intrusive_ptr<Store>, int, int, c10::intrusive_ptr<Group::Settings>>())
      .def_readonly("uid", &Group::uid)
      .def_property_readonly("options", &Group::getBackendOptions)
      .def("_set_default_timeout", &Group::setTimeout);

  // Both keep the GIL, as torch's do.
  module.def("_dump_nccl_trace_json", [](Flag entries, Flag active) {
    return noted(entries.value_or(true), [&] {
      return Recorder::get()->dump_json(CommunicatorStates(), entries.value_or(true), active.value_or(false));
    });
  }, py::arg("includeCollectives") = Flag(), py::arg("onlyActive") = Flag());
  module.def("_dump_nccl_trace", [](Flag entries, Flag stacks, Flag active) {
    return noted(entries.value_or(true), [&] {
      return Recorder::get()->dump(CommunicatorStates(), entries.value_or(true), stacks.value_or(true), active.value_or(false));
    });
  }, py::arg("includeCollectives") = Flag(), py::arg("includeStackTraces") = Flag(), py::arg("onlyActive") = Flag());

  module.def("synchronize", [](py::object) {
    Device::get().synchronize([](auto&) { return true; });
    Device::get().check();
  }, py::arg("device") = py::none());
  module.def("long_kernel", [](double seconds) {
    auto kernel = std::make_shared<Kernel>();
    kernel->takes = std::chrono::duration<double>(seconds);
    Device::get().launch(kernel, true);
  });
  module.def("failing_kernel", [] { Device::get().failed = true; });
}
