#include "bridge/binding/graph.h"

#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <unistd.h>

#include "bridge/binding/fast_call.h"
#include "bridge/graphs/compile.h"
#include "bridge/graphs/graph_op.h"
#include "bridge/graphs/handle.h"
#include "bridge/graphs/probes.h"
#include "bridge/graphs/run.h"
#include "bridge/graphs/watch.h"
#include "bridge/graphs/writes.h"
#include "bridge/host/torch_host.h"

namespace opbridge {
namespace {

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;

/// Python handles signals only on its main thread.
void run_signal_handlers() {
  if (gettid() != getpid() || PyGILState_GetThisThreadState() == nullptr) return;
  const py::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

std::vector<std::string> names_of(std::span<const Program::Argument> arguments) {
  std::vector<std::string> names;
  for (const Program::Argument& argument : arguments) names.push_back(argument.name);
  return names;
}

void define(py::module_ module) {
  using Self = const GraphHandle&;
  using Tensors = const std::vector<at::Tensor>&;
  using Path = const std::optional<std::string>&;
  py::class_<GraphHandle, std::shared_ptr<GraphHandle>>(module, "Graph")
      .def_property_readonly("digest", &GraphHandle::digest)
      .def_property_readonly("name",
                             [](Self self) {
                               return py::module_::import("os").attr("fsdecode")(
                                   py::bytes(self.program().interface().name));
                             })
      .def_property_readonly(
          "input_names", [](Self self) { return names_of(self.program().interface().inputs()); })
      .def_property_readonly(
          "weight_names", [](Self self) { return names_of(self.program().interface().weights()); })
      .def_property_readonly("output_count",
                             [](Self self) { return self.program().interface().outputs.size(); })
      .def_property_readonly("writes", [](Self self) { return self.program().interface().writes; })
      .def("run_in_place_with_history", run_in_place_with_history, Unlocked())
      .def_property_readonly("convention",
                             [](Self self) { return self.program().interface().convention; })
      .def_property_readonly(
          "is_for_cuda",
          [](Self self) { return self.program().interface().device.device_type == kDLCUDA; })
      .def_property_readonly("uses_cuda_graphs", &GraphHandle::uses_cuda_graphs)
      .def("with_cuda_graphs", &GraphHandle::with_cuda_graphs)
      .def("fast_call", fast_call)
      .def("explain", [](Self self) { return py::bytes(self.program().explain()); })
      .def("watch",
           [](Self self, Tensors arguments, bool copy_results, const StepWatcher& watch) {
             watch_program(self.program(), arguments, copy_results, watch);
           })
      .def(
          "save",
          [](Self self, const std::string& path, Tensors weights) { self.save(path, weights); },
          Unlocked())
      .def("to_bytes", [](Self self) { return py::bytes(self.to_bytes()); })
      .def_static("from_bytes", &GraphHandle::from_bytes);
  module.def(
      "load_graph",
      [](const std::string& path, Path library, Path params) {
        auto [handle, weights] = load_graph({path, library, params});
        return std::pair(std::move(handle), std::move(weights));
      },
      Unlocked());
  module.def("compile_graph", compile_graph,
             py::call_guard<torch::PyWarningHandler, py::gil_scoped_release>());
  set_interrupt_check(run_signal_handlers);
  module.def("refuse_shared_memory",
             [](const std::string& graph, Tensors tensors, const std::vector<std::size_t>& written,
                const std::vector<std::string>& names) {
               HANDLE_TH_ERRORS
               refuse_shared_memory(graph, borrow(tensors), written,
                                    [&](std::size_t at) { return names.at(at); });
               END_HANDLE_TH_ERRORS_PYBIND
             });
  module.def("replace_file", replace_file_with);
  module.def("table_ops", table_ops);
  module.def("list_cuda_kernels", list_cuda_kernels);
  module.def("cuda_image_size", cuda_image_size, Unlocked());
  module.def("describe", describe_graph_file, Unlocked());
}

}  // namespace

bool add_graph_type(PyObject* module) {
  HANDLE_TH_ERRORS
  define(py::reinterpret_borrow<py::module_>(module));
  return true;
  END_HANDLE_TH_ERRORS_RET(false)
}

}  // namespace opbridge
