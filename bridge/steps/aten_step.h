// Any op that the dispatcher knows, as a step of a graph.
#pragma once

#include <memory>

#include "graph/ir/call.h"
#include "graph/runtime/plan.h"

namespace opbridge {

/// Throws Error if the op is not registered, or does not take the call's arguments.
[[nodiscard]] std::shared_ptr<const BackendStep> make_aten_step(const Call& call,
                                                                const Extents& extents);

}  // namespace opbridge
