// The extension module `opbridge._native`.
#include "bridge/binding/entry.h"
#include "bridge/binding/functions.h"
#include "bridge/binding/graph.h"

PyMODINIT_FUNC PyInit__native() {  // NOLINT(bugprone-reserved-identifier, *-identifier-naming)
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "opbridge._native", nullptr, -1};
  PyObject* module = PyModule_Create(&definition);
  if (module != nullptr && !(opbridge::add_op_type(module) && opbridge::add_graph_type(module) &&
                             opbridge::add_python_functions(module)))
    Py_CLEAR(module);
  return module;
}
