// Work that a backend has taken over.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace opbridge {

struct Backend;
class BackendStep;

struct Offloaded {
  /// The backend's and the pattern's, as in `native.conv2d_bias_relu`.
  std::string name;
  /// The region as a JSON graph. Joined steps have a line each.
  std::string json;
  /// It holds the region's constants, and serves every shape.
  std::shared_ptr<const BackendStep> step;
  /// Null for a step of the compiler's own.
  const Backend* backend = nullptr;
  bool returns_results = false;
  /// The size of the constants that the step holds.
  std::size_t constant_bytes = 0;
  /// Which operands it takes, and whether it gives its results, compact with axis 1 innermost.
  std::vector<bool> takes_channels_last;
  bool gives_channels_last = false;
  /// Which operands it rounds to bfloat16, and so takes in that dtype or in float32.
  std::vector<bool> rounds;
  /// Whether it can give its first result in bfloat16 too.
  bool can_round_result = false;
};

}  // namespace opbridge
