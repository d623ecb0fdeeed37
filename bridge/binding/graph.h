// `_native.Graph`: a GraphHandle, as Python sees it.
#pragma once

#include <torch/csrc/python_headers.h>

namespace opbridge {

/// Returns false, with a Python error set, on failure. Afterwards pybind11 converts a
/// `std::shared_ptr<GraphHandle>` to and from the type.
bool add_graph_type(PyObject* module);

}  // namespace opbridge
