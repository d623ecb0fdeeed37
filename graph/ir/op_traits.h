// What the passes know of ATen's ops apart from their formulas.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace opbridge {

struct OpTraits {
  /// The composite that it starts.
  enum class Root : std::uint8_t {
    kOther,
    kConvolution,
    kDense,
    kBatchMatmul,
    kMaxPool,
    kAttention,
    kAttentionBackward,
  };

  Root root = Root::kOther;
  /// Whether it takes any strides, and gives channels-last results for channels-last operands.
  bool keeps_channels_last = false;
  /// Whether it gives the rows of its `weight` that its `indices` name.
  bool looks_up_rows = false;
  /// If its result is `self` with some elements changed: the op that changes them in place.
  std::string in_place;
};

/// For an op such as `aten::scatter.src`. Any other op has the defaults.
[[nodiscard]] const OpTraits& traits_of(std::string_view op);

}  // namespace opbridge
