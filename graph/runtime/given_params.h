// Checks the names in a params file that a user gives for a graph.
#pragma once

#include <span>

#include "graph/bundle/params.h"
#include "graph/runtime/program.h"

namespace opbridge {

/// Throws Error, naming the tensors, where loading `given` would quietly leave a value that the
/// file was meant to replace. `settable` are the arguments of `program` that the caller will set by
/// name.
///
/// TVM's own files can hold more than the graph's arguments: copies of the constants that are built
/// into the library, and weights that the model never used. Those pass.
void check_given_params(std::span<const StoredTensor> given, const Program& program,
                        std::span<const Program::Argument> settable);

}  // namespace opbridge
