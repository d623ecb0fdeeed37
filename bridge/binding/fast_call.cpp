#include "bridge/binding/fast_call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "bridge/graphs/run.h"

namespace opbridge {
namespace {

namespace py = pybind11;

py::object interned(std::string_view text) {
  PyObject* name = py::str(text.data(), text.size()).release().ptr();
  PyUnicode_InternInPlace(&name);
  return py::reinterpret_steal<py::object>(name);
}

/// Finds the weights anew in every call, from the module down. Nothing is cached that an
/// assignment, a load or a copy of the module could make stale.
class FastCall {
 public:
  FastCall(std::shared_ptr<GraphHandle> graph, std::vector<WatchedTable> watched)
      : graph_(std::move(graph)), watched_(std::move(watched)), owners_(1) {
    const Program::Interface& interface = graph_->program().interface();
    for (const Program::Argument& input : interface.inputs())
      inputs_.push_back(interned(input.name));
    std::map<std::pair<std::size_t, std::string_view>, std::size_t> known;
    for (std::size_t at = interface.input_count; at < interface.arguments.size(); ++at) {
      std::string_view name = interface.arguments[at].name;
      std::size_t owner = 0;
      for (std::size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
        const auto [child, is_new] =
            known.try_emplace({owner, name.substr(0, dot)}, owners_.size());
        if (is_new) owners_.push_back({owner, interned(name.substr(0, dot)), {}});
        owner = child->second;
        name.remove_prefix(dot + 1);
      }
      owners_[owner].weights.push_back({at, interned(name)});
    }
  }

  /// NotImplemented for any call that needs the dispatcher, or an error about its form.
  PyObject* operator()(PyObject* module, PyObject* positional, PyObject* keywords) const {
    const std::size_t count = graph_->program().interface().arguments.size();
    Objects objects(count);
    if (!std::ranges::all_of(watched_, is_unchanged)) Py_RETURN_NONE;
    if (at::impl::torch_function_mode_enabled() || !find_inputs(positional, keywords, objects)) {
      Py_RETURN_NOTIMPLEMENTED;
    }
    find_weights(module, objects);
    c10::SmallVector<const at::Tensor*, 32> tensors(count);
    for (std::size_t at = 0; at < count; ++at) {
      if (!objects[at] || !THPVariable_CheckExact(objects[at].ptr())) Py_RETURN_NOTIMPLEMENTED;
      tensors[at] = &THPVariable_Unpack(objects[at].ptr());
    }
    if (!can_skip_dispatcher(tensors)) Py_RETURN_NOTIMPLEMENTED;
    GraphOutputs outputs = [&] {
      const py::gil_scoped_release unlocked;
      return graph_->run(tensors);
    }();
    if (outputs.size() == 1) return THPVariable_Wrap(std::move(outputs[0]));
    py::tuple tuple(outputs.size());
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      PyObject* output = THPVariable_Wrap(std::move(outputs[at]));
      if (output == nullptr) return nullptr;
      PyTuple_SET_ITEM(tuple.ptr(), at, output);
    }
    return tuple.release().ptr();
  }

 private:
  /// Owned, since another thread may replace a weight while the graph runs.
  using Objects = c10::SmallVector<py::object, 32>;

  struct Weight {
    std::size_t position;
    py::object name;
  };

  /// The module itself, or a submodule, which comes after its parent.
  struct Owner {
    std::size_t parent = 0;
    py::object name;
    std::vector<Weight> weights;
  };

  bool find_inputs(PyObject* positional, PyObject* keywords, Objects& objects) const {
    const auto given = static_cast<std::size_t>(PyTuple_GET_SIZE(positional));
    if (given + static_cast<std::size_t>(PyDict_GET_SIZE(keywords)) != inputs_.size()) return false;
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      objects[at] = py::reinterpret_borrow<py::object>(at < given ? PyTuple_GET_ITEM(positional, at)
                                                                  : item(keywords, inputs_[at]));
    }
    return true;
  }

  void find_weights(PyObject* module, Objects& objects) const {
    Objects attributes(owners_.size());
    for (std::size_t at = 0; at < owners_.size(); ++at) {
      const Owner& owner = owners_[at];
      PyObject* self =
          at == 0 ? module : item(item(attributes[owner.parent].ptr(), modules_), owner.name);
      if (self == nullptr) return;
      attributes[at] = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(self, nullptr));
      if (!attributes[at]) return PyErr_Clear();
      PyObject* parameters = item(attributes[at].ptr(), parameters_);
      for (const Weight& weight : owner.weights) {
        PyObject* found = item(parameters, weight.name);
        if (found == nullptr) found = item(item(attributes[at].ptr(), buffers_), weight.name);
        objects[weight.position] = py::reinterpret_borrow<py::object>(found);
      }
    }
  }

  std::shared_ptr<GraphHandle> graph_;
  std::vector<WatchedTable> watched_;
  std::vector<py::object> inputs_;
  std::vector<Owner> owners_;
  py::object modules_ = interned("_modules");
  py::object parameters_ = interned("_parameters");
  py::object buffers_ = interned("_buffers");
};

PyObject* call(PyObject* capsule, PyObject* const* values, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyTuple_Check(values[1]) && PyDict_Check(values[2]),
                   "expected a module, a tuple and a dict");
  return (*static_cast<const FastCall*>(PyCapsule_GetPointer(capsule, nullptr)))(
      values[0], values[1], values[2]);
  END_HANDLE_TH_ERRORS
}

}  // namespace

py::object fast_call(const std::shared_ptr<GraphHandle>& graph, std::vector<WatchedTable> watched) {
  static PyMethodDef definition{"fast_call",
                                reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                                METH_FASTCALL, nullptr};
  const py::capsule state(new FastCall(graph, std::move(watched)),
                          [](void* self) { delete static_cast<FastCall*>(self); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, state.ptr()));
}

}  // namespace opbridge
