// The movements that take their positions from tensors.
#pragma once

#include "graph/ir/rewrite.h"

namespace opbridge::lookups {

[[nodiscard]] Rewrite embedding(TracedCall& call);
[[nodiscard]] Rewrite gather(TracedCall& call);
[[nodiscard]] Rewrite index(TracedCall& call);
[[nodiscard]] Rewrite index_select(TracedCall& call);
/// Both work in place.
[[nodiscard]] Rewrite index_copy(TracedCall& call);
[[nodiscard]] Rewrite index_put(TracedCall& call);

}  // namespace opbridge::lookups
