// The rows of the op table that move data.
#pragma once

#include <span>
#include <string_view>

#include "graph/ir/rewrite.h"

namespace opbridge {

struct Movement {
  /// As in OpDef.
  std::string_view aten;
  Rewrite (*rewrite)(TracedCall& call);
};

[[nodiscard]] std::span<const Movement> movements();

}  // namespace opbridge
