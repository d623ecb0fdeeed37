#include "bridge/binding/functions.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/utils/python_symnode.h>

#include "bridge/binding/watched.h"
#include "bridge/formulas/apply.h"
#include "bridge/graphs/handle.h"
#include "bridge/ops/formula_call.h"
#include "bridge/ops/registry.h"

namespace opbridge {
namespace {

namespace py = pybind11;

py::object to_python(const c10::IValue& value) {
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isSymInt()) return py::cast(value.toSymInt());
  if (value.isSymFloat()) return py::cast(value.toSymFloat());
  if (value.isString()) return py::str(value.toStringRef());
  if (!value.isList()) return py::none();
  py::list items;
  for (const c10::IValue& each : value.toListRef()) items.append(to_python(each));
  return items;
}

template <class Values>
py::tuple to_tuple(const Values& values) {
  py::tuple tuple(values.size());
  for (std::size_t at = 0; at < values.size(); ++at) tuple[at] = to_python(values[at]);
  return tuple;
}

c10::IValue from_python(py::handle value) {
  if (value.is_none()) return {};
  if (THPVariable_Check(value.ptr())) return THPVariable_Unpack(value.ptr());
  if (py::isinstance<py::bool_>(value)) return value.cast<bool>();
  if (py::isinstance<py::str>(value)) return value.cast<std::string>();
  if (py::isinstance<py::float_>(value) || torch::is_symfloat(value))
    return value.cast<c10::SymFloat>();
  if (!py::isinstance<py::sequence>(value)) return value.cast<c10::SymInt>();
  const bool has_tensors =
      py::len(value) != 0 && THPVariable_Check(py::object(value[py::int_(0)]).ptr());
  c10::impl::GenericList items(has_tensors ? c10::TypePtr(c10::TensorType::get())
                                           : c10::AnyType::get());
  for (const py::handle each : value) items.push_back(from_python(each));
  return items;
}

torch::jit::Stack to_stack(const py::sequence& values) {
  torch::jit::Stack stack;
  for (const py::handle value : values) stack.push_back(from_python(value));
  return stack;
}

Results to_tensors(const py::sequence& values) {
  Results tensors;
  for (const py::handle value : values)
    tensors.push_back(value.is_none() ? at::Tensor() : value.cast<at::Tensor>());
  return tensors;
}

Operands to_operands(const py::sequence& tensors, const py::sequence& scalars) {
  const torch::jit::Stack numbers = to_stack(scalars);
  return {decltype(Operands::tensors)(to_tensors(tensors)), {numbers.begin(), numbers.end()}};
}

/// Any thread may drop the last reference.
std::shared_ptr<py::object> shared(py::object object) {
  return {new py::object(std::move(object)), [](py::object* held) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire locked;
            delete held;
          }};
}

Formula::Trace to_trace(const py::object& traced) {
  using Tokens = std::vector<Arithmetic::Token>;
  Formula::Trace trace;
  if (!traced.attr("graph").is_none())
    trace.graph = traced.attr("graph").cast<std::shared_ptr<GraphHandle>>();
  for (const Tokens& condition : traced.attr("conditions").cast<std::vector<Tokens>>())
    trace.conditions.emplace_back(condition);
  for (const auto& [kind, value] :
       traced.attr("arguments").cast<std::vector<std::pair<int, Tokens>>>())
    trace.arguments.push_back(
        {static_cast<Formula::Trace::Argument::Kind>(kind), Arithmetic(value)});
  trace.results = traced.attr("results").cast<decltype(trace.results)>();
  trace.companion = shared(traced.attr("companion"));
  return trace;
}

/// `source` is a `Source` of `_formulas/source.py`.
class PythonFormula final : public Formula {
 public:
  explicit PythonFormula(py::object source) : source_(shared(std::move(source))) {}

  [[nodiscard]] Results open(const Operands& operands, at::TensorList known) const override {
    const py::gil_scoped_acquire locked;
    return to_tensors(ask("open", operands, to_tuple(known)));
  }

 private:
  template <class... More>
  py::object ask(const char* method, const Operands& operands, const More&... more) const {
    return source_->attr(method)(to_tuple(operands.tensors), to_tuple(operands.scalars), more...);
  }

  [[nodiscard]] Trace trace(const Operands& operands) const override {
    const py::gil_scoped_acquire locked;
    return to_trace(ask("trace", operands));
  }

  [[nodiscard]] Results run_in_python(const Operands& operands) const override {
    const py::gil_scoped_acquire locked;
    return to_tensors(ask("run", operands));
  }

  [[nodiscard]] FormulaPointer derive(Derivation how, const Mask& mask) const override {
    const py::gil_scoped_acquire locked;
    return std::make_shared<PythonFormula>(
        source_->attr("derive")(static_cast<int>(how), to_tuple(mask)));
  }

  std::shared_ptr<py::object> source_;
};

template <class Body>
auto without_gil(const Body& body) {
  const py::gil_scoped_release unlocked;
  return body();
}

void define_formula(py::module_& module) {
  using Self = const std::shared_ptr<PythonFormula>&;
  using Values = const py::sequence&;
  py::class_<PythonFormula, std::shared_ptr<PythonFormula>>(module, "Formula")
      .def(py::init<py::object>())
      .def("run",
           [](Self self, Values tensors, Values scalars) {
             const Operands operands = to_operands(tensors, scalars);
             return to_tuple(without_gil([&] { return self->run(operands); }));
           })
      .def("companion",
           [](Self self, Values tensors, Values scalars) {
             const Formula::Trace* trace = self->find_trace(to_operands(tensors, scalars));
             return trace == nullptr ? py::none()
                                     : *static_cast<py::object*>(trace->companion.get());
           })
      .def("apply",
           [](Self self, Values tensors, Values scalars, Values known) {
             const Operands operands = to_operands(tensors, scalars);
             const Results values = to_tensors(known);
             return to_tuple(without_gil([&] { return apply_formula(self, operands, values); }));
           })
      .def("stand_behind", [](Self self, const std::string& op, bool is_news) {
        without_gil([&] { set_formula(op, self, is_news); });
      });
}

py::tuple prepare(const std::string& op, const py::sequence& inputs) {
  const PreparedCall prepared = prepare_call(op, to_stack(inputs));
  py::list outputs;
  for (const auto& output : prepared.outputs) {
    outputs.append(output
                       ? py::object(py::make_tuple(output->shape, output->strides, output->dtype))
                       : py::none());
  }
  return py::make_tuple(to_tuple(prepared.inputs), outputs);
}

PythonKernel as_kernel(const py::object& function) {
  if (function.is_none()) return nullptr;
  return [held = shared(function)](const torch::jit::Stack& arguments) {
    const py::gil_scoped_acquire locked;
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_CallObject(held->ptr(), to_tuple(arguments).ptr()));
    if (!result) throw py::error_already_set();
  };
}

void define_calls(py::module_& module) {
  using Text = const std::string&;
  module.def("define_op",
             [](Text space, Text name, Text signature, const py::object& function, bool cuda) {
               const PythonKernel kernel = as_kernel(function);
               return without_gil([&] { return define_op(space, name, signature, kernel, cuda); });
             });
  module.def("prepare_call", prepare);
  module.def("server_of", [](Text op, const py::sequence& inputs) {
    return std::array{"module", "python", "formula"}.at(
        static_cast<std::size_t>(server_of(op, to_stack(inputs))));
  });
  module.def("call_as_declared", [](Text op, const py::sequence& inputs) {
    return to_tuple(call_as_declared(op, to_stack(inputs)));
  });
  module.def("have_only_history", [](const std::vector<at::Tensor>& tensors) {
    const c10::AutoGradMode no_grad(false);
    return can_skip_dispatcher(borrow(tensors));
  });
  module.def("are_unchanged", [](const std::vector<WatchedTable>& tables) {
    return std::ranges::all_of(tables, is_unchanged);
  });
}

}  // namespace

bool add_python_functions(PyObject* module) {
  HANDLE_TH_ERRORS
  auto borrowed = py::reinterpret_borrow<py::module_>(module);
  define_formula(borrowed);
  define_calls(borrowed);
  return true;
  END_HANDLE_TH_ERRORS_RET(false)
}

}  // namespace opbridge
