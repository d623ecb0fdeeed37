// `lib.op`: calls an op from Python without the general argument parser of torch.ops.
#pragma once

#include <torch/csrc/python_headers.h>

namespace opbridge {

/// Adds the type `Op` to the module. Returns false, with a Python error set, on failure.
bool add_op_type(PyObject* module);

}  // namespace opbridge
