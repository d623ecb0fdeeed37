#include "bridge/binding/entry.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <structmember.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <span>

#include "bridge/binding/watched.h"

namespace opbridge {
namespace {

struct Argument {
  c10::TypeKind kind;
  bool optional;
  /// For a list, the kind of its items.
  c10::TypeKind item_kind;
  /// Interned, as the keywords in a call are.
  pybind11::object name;
  std::optional<c10::IValue> fallback;
};

struct Target {
  c10::OperatorHandle handle;
  std::vector<Argument> arguments;
  /// What the traces of the op's formula have read from Python.
  std::vector<WatchedTable> watched;
};

struct Entry {
  PyObject header;
  vectorcallfunc vectorcall;
  PyObject* attributes;
  /// The OpOverload, which takes every call that is not plain.
  PyObject* overload;
  Target* target;
};

bool push_tensors(PyObject* value, torch::jit::Stack& stack) {
  if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return false;
  c10::List<at::Tensor> tensors;
  tensors.reserve(PySequence_Fast_GET_SIZE(value));
  for (PyObject* item : std::span(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value))) {
    if (!THPVariable_CheckExact(item)) return false;
    tensors.push_back(THPVariable_Unpack(item));
  }
  return stack.emplace_back(std::move(tensors)), true;
}

bool push_number(c10::TypeKind kind, PyObject* value, torch::jit::Stack& stack) {
  if (PyFloat_CheckExact(value)) {
    return kind == c10::TypeKind::FloatType && (stack.emplace_back(PyFloat_AS_DOUBLE(value)), true);
  }
  if (!PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const std::int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
  stack.push_back(kind == c10::TypeKind::FloatType ? c10::IValue(static_cast<double>(number))
                                                   : c10::IValue(number));
  return overflow == 0;
}

bool push_numbers(c10::TypeKind kind, PyObject* value, torch::jit::Stack& stack) {
  if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return false;
  c10::impl::GenericList numbers(
      kind == c10::TypeKind::FloatType ? c10::TypePtr(c10::FloatType::get()) : c10::IntType::get());
  for (PyObject* each : std::span(PySequence_Fast_ITEMS(value), PySequence_Fast_GET_SIZE(value))) {
    if (!push_number(kind, each, stack)) return false;
    numbers.push_back(torch::jit::pop(stack));
  }
  return stack.emplace_back(std::move(numbers)), true;
}

/// False for anything that needs PyTorch's own parser: subclasses, symbols and mistakes.
bool push(const Argument& argument, PyObject* value, torch::jit::Stack& stack) {
  const c10::TypeKind kind = argument.kind;
  if (value == Py_None) return argument.optional && (stack.emplace_back(), true);
  if (kind == c10::TypeKind::TensorType) {
    return THPVariable_CheckExact(value) && (stack.emplace_back(THPVariable_Unpack(value)), true);
  }
  if (kind == c10::TypeKind::ListType) {
    return argument.item_kind == c10::TypeKind::TensorType
               ? push_tensors(value, stack)
               : push_numbers(argument.item_kind, value, stack);
  }
  if (kind == c10::TypeKind::StringType) {
    if (!PyUnicode_CheckExact(value) || !PyUnicode_IS_COMPACT_ASCII(value)) return false;
    return stack.emplace_back(std::string(pybind11::reinterpret_borrow<pybind11::str>(value))),
           true;
  }
  if (kind == c10::TypeKind::BoolType) {
    return PyBool_Check(value) && (stack.emplace_back(value == Py_True), true);
  }
  return push_number(kind, value, stack);
}

bool parse(const Target& target, PyObject* const* values, std::size_t positional,
           PyObject* keywords, torch::jit::Stack& stack) {
  const Py_ssize_t keyword_count = keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords);
  Py_ssize_t keywords_used = 0;
  for (const Argument& argument : target.arguments) {
    PyObject* value = stack.size() < positional ? values[stack.size()] : nullptr;
    for (Py_ssize_t index = 0; value == nullptr && index < keyword_count; ++index) {
      if (PyTuple_GET_ITEM(keywords, index) != argument.name.ptr()) continue;
      value = values[positional + index];
      ++keywords_used;
    }
    if (value == nullptr && argument.fallback) {
      stack.push_back(*argument.fallback);
    } else if (value == nullptr || !push(argument, value, stack)) {
      return false;
    }
  }
  return positional <= stack.size() && keywords_used == keyword_count;
}

PyObject* wrap(c10::IValue& result) {
  return result.isTensor() ? THPVariable_Wrap(std::move(result).toTensor()) : Py_NewRef(Py_None);
}

PyObject* wrap_all(torch::jit::Stack& results) {
  if (results.empty()) Py_RETURN_NONE;
  if (results.size() == 1) return wrap(results[0]);
  pybind11::tuple tuple(results.size());
  for (std::size_t index = 0; index < results.size(); ++index) {
    PyObject* item = wrap(results[index]);
    if (item == nullptr) return nullptr;
    PyTuple_SET_ITEM(tuple.ptr(), index, item);
  }
  return tuple.release().ptr();
}

PyObject* call_op(PyObject* self, PyObject* const* values, std::size_t flags, PyObject* keywords) {
  HANDLE_TH_ERRORS
  const auto* entry = reinterpret_cast<Entry*>(self);
  torch::jit::Stack stack;
  stack.reserve(entry->target->arguments.size());
  if (at::impl::torch_function_mode_enabled() ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) ||
      !std::ranges::all_of(entry->target->watched, is_unchanged) ||
      !parse(*entry->target, values, PyVectorcall_NARGS(flags), keywords, stack)) {
    return PyObject_Vectorcall(entry->overload, values, flags, keywords);
  }
  // Dropping a tensor's last C++ reference takes the GIL, so that must not happen inside the call.
  const c10::SmallVector<c10::IValue, 8> inputs(stack.begin(), stack.end());
  {
    const pybind11::gil_scoped_release unlocked;
    entry->target->handle.callBoxed(stack);
  }
  return wrap_all(stack);
  END_HANDLE_TH_ERRORS
}

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject* /*keywords*/) {
  HANDLE_TH_ERRORS
  const char* name = nullptr;
  PyObject* overload = nullptr;
  if (PyArg_ParseTuple(arguments, "sO", &name, &overload) == 0) return nullptr;
  auto target = std::make_unique<Target>(
      Target{c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), {}, {}});
  for (const c10::Argument& argument : target->handle.schema().arguments()) {
    const auto optional = argument.type()->cast<c10::OptionalType>();
    const auto list = argument.type()->cast<c10::ListType>();
    target->arguments.push_back({(optional ? optional->getElementType() : argument.type())->kind(),
                                 optional != nullptr,
                                 (list ? list->getElementType() : argument.type())->kind(),
                                 pybind11::reinterpret_steal<pybind11::object>(
                                     PyUnicode_InternFromString(argument.name().c_str())),
                                 argument.default_value()});
  }
  auto* entry = reinterpret_cast<Entry*>(type->tp_alloc(type, 0));
  if (entry == nullptr) return nullptr;
  entry->vectorcall = call_op;
  entry->overload = Py_NewRef(overload);
  entry->target = target.release();
  return &entry->header;
  END_HANDLE_TH_ERRORS
}

void destroy(PyObject* self) {
  auto* entry = reinterpret_cast<Entry*>(self);
  PyTypeObject* type = Py_TYPE(self);
  Py_XDECREF(entry->attributes);
  Py_DECREF(entry->overload);
  delete entry->target;
  type->tp_free(self);
  Py_DECREF(type);
}

/// Once one of these tables has changed, the OpOverload takes the calls.
PyObject* watch(PyObject* self, PyObject* tables) {
  HANDLE_TH_ERRORS
  auto watched = pybind11::cast<std::vector<WatchedTable>>(pybind11::handle(tables));
  reinterpret_cast<Entry*>(self)->target->watched.swap(watched);
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

/// Whether no watched table has changed, and no mode or tracer is active.
PyObject* is_undisturbed(PyObject* self, PyObject* /*unused*/) {
  HANDLE_TH_ERRORS
  const auto& watched = reinterpret_cast<Entry*>(self)->target->watched;
  const bool is_alone =
      c10::impl::tls_local_dispatch_key_set().included_ == c10::default_included_set;
  return PyBool_FromLong(is_alone && std::ranges::all_of(watched, is_unchanged) ? 1 : 0);
  END_HANDLE_TH_ERRORS
}

/// Dynamo inlines the `__call__` that it finds in the type's dictionary, while CPython uses the C
/// slot. An ordinary assignment would replace the slot too.
PyObject* set_traced_call(PyObject* type, PyObject* function) {
  auto* self = reinterpret_cast<PyTypeObject*>(type);
  if (PyDict_SetItemString(self->tp_dict, "__call__", function) != 0) return nullptr;
  PyType_Modified(self);
  Py_RETURN_NONE;
}

}  // namespace

bool add_op_type(PyObject* module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Entry, vectorcall), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Entry, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict}, {}};
  static PyMethodDef methods[] = {{"_set_traced_call", set_traced_call, METH_O | METH_CLASS},
                                  {"_watch", watch, METH_O},
                                  {"_is_undisturbed", is_undisturbed, METH_NOARGS},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec{"opbridge._native.Op", sizeof(Entry), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL, slots};
  const auto type = pybind11::reinterpret_steal<pybind11::object>(PyType_FromSpec(&spec));
  return type && PyModule_AddObjectRef(module, "Op", type.ptr()) == 0;
}

}  // namespace opbridge
