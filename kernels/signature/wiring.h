// Connects `<op>_backward` to `<op>` by the names of their parameters.
#pragma once

#include <optional>
#include <vector>

#include "kernels/signature/signature.h"

namespace opbridge {

struct Wiring {
  struct Source {
    /// An index into the forward's parameters.
    std::size_t parameter = 0;
    /// Whether it is that output's gradient, not the value itself.
    bool gradient = false;
    /// Whether the backward can do without it.
    bool optional = false;
  };

  /// One for each input of the backward.
  std::vector<Source> sources;
  /// For each input of the forward: which of the backward's returned outputs is its gradient.
  std::vector<std::optional<std::size_t>> results;

  [[nodiscard]] bool takes_gradient_of(std::size_t output) const;
};

/// Throws Error, pointing into the backward's signature, at a name that does not fit.
[[nodiscard]] Wiring wire(const Signature& forward, const Signature& backward);

}  // namespace opbridge
