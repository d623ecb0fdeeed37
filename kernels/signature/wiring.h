// Connects `<op>_backward` to `<op>` by the names of their parameters.
#pragma once

#include <optional>
#include <vector>

#include "kernels/signature/signature.h"

namespace opbridge {

struct Wiring {
  struct Source {
    enum class Kind : std::uint8_t { kInput, kOutput, kGradient, kExtent };
    Kind kind = Kind::kInput;
    /// Into the forward's variables for an extent, and otherwise into its parameters.
    std::size_t index = 0;
    /// Whether the backward can do without it.
    bool optional = false;
  };

  /// One for each input of the backward.
  std::vector<Source> sources;
  /// For each input of the forward: which of the backward's returned outputs is its gradient.
  std::vector<std::optional<std::size_t>> results;
  /// Whether the backward's tensors have `...` just where the forward's do. If the forward's rows
  /// are independent, the backward can then run on any split of them, and what has no `...` adds
  /// up.
  bool follows_rows = true;

  [[nodiscard]] bool takes_gradient_of(std::size_t output) const;
};

/// Throws Error, pointing into the backward's signature, at a name that does not fit.
[[nodiscard]] Wiring wire(const Signature& forward, const Signature& backward);

}  // namespace opbridge
