// Python functions as formulas and as kernels.
#pragma once

#include <torch/csrc/python_headers.h>

namespace opbridge {

/// Returns false, with a Python error set, on failure.
bool add_python_functions(PyObject* module);

}  // namespace opbridge
