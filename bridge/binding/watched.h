// Python state that a trace relied on, and that is compared in each call.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <utility>
#include <vector>

namespace opbridge {

/// A dictionary, a sequence, a closure's cell or another object, its size, and the very objects
/// that it must hold at some keys. The size may be -1, for any. In a dictionary, NotImplemented
/// stands for a key that must be absent. Elsewhere a string is the name of an attribute, except in
/// the read-only dictionary of a class.
using WatchedTable = std::tuple<pybind11::object, Py_ssize_t,
                                std::vector<std::pair<pybind11::object, pybind11::object>>>;

/// Null, with no error set, unless `dict` is a dictionary that has `key`.
inline PyObject* item(PyObject* dict, const pybind11::object& key) {
  return dict != nullptr && PyDict_Check(dict) ? PyDict_GetItem(dict, key.ptr()) : nullptr;
}

inline bool is_unchanged(const WatchedTable& watched) {
  const auto& [table, size, items] = watched;
  if (PyCell_Check(table.ptr())) return PyCell_GET(table.ptr()) == items.at(0).second.ptr();
  const bool is_dict = PyDict_Check(table.ptr());
  if (size >= 0 && size != (is_dict ? PyDict_GET_SIZE(table.ptr()) : PyObject_Size(table.ptr())))
    return false;
  for (const auto& [key, value] : items) {
    if (is_dict) {
      const PyObject* found = PyDict_GetItem(table.ptr(), key.ptr());
      if ((found != nullptr ? found : Py_NotImplemented) != value.ptr()) return false;
    } else if (PyUnicode_Check(key.ptr()) && !Py_IS_TYPE(table.ptr(), &PyDictProxy_Type)) {
      if (!pybind11::getattr(table, key).is(value)) return false;
    } else if (!pybind11::object(table[key]).is(value)) {
      return false;
    }
  }
  return true;
}

}  // namespace opbridge
