// One of opbridge's own ops, as a step of a graph.
#pragma once

#include <memory>
#include <string>

#include "graph/ir/call.h"
#include "graph/runtime/plan.h"

namespace opbridge {

/// Whether the op only calls a kernel. One that draws random numbers first needs the dispatcher.
[[nodiscard]] bool is_plain_op(const std::string& op);

/// For a plain op. The step fills its results, and always calls the kernel that is loaded last.
[[nodiscard]] std::shared_ptr<const BackendStep> make_op_step(const Call& call,
                                                              const Extents& extents);

}  // namespace opbridge
