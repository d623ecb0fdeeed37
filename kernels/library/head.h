// The arithmetic of a loss head's rows. V is a vector on the CPU and a scalar on CUDA.
#pragma once

#include "functions.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

/// `weight * gap`, where a class that cannot occur counts as nothing though its gap is infinite.
template <class V>
OPBRIDGE_FORMULA V weighted(V weight, V gap) {
  return weight == 0 ? V{} : weight * gap;
}

/// From a product of the linear layer to its logit.
template <class W>
class Logit {
 public:
  Logit(double scale, Optional<double> softcap)
      : is_capped_(softcap),
        scale_(static_cast<W>(scale)),
        inner_(static_cast<W>(scale / softcap.value_or(1))),
        cap_(static_cast<W>(softcap.value_or(1))),
        inverse_cap_(1 / cap_) {}

  template <class V>
  OPBRIDGE_FORMULA V operator()(V product) const {
    return rounded(is_capped_ ? tanh(product * inner_) * cap_ : product * scale_);
  }

  /// The derivative, where the result is `logit`.
  template <class V>
  OPBRIDGE_FORMULA V slope(V logit) const {
    if (!is_capped_) return V{} + scale_;
    return (cap_ - logit) * inverse_cap_ * ((cap_ + logit) * inner_);
  }

 private:
  /// A product that was fused into the subtraction of the row's highest logit would be rounded
  /// otherwise than that one was, and a huge logit would then overflow. A sum is not fused again.
  template <class V>
  OPBRIDGE_FORMULA static V rounded(V product) {
    return product + 0;
  }

  bool is_capped_;
  W scale_, inner_, cap_, inverse_cap_;
};

/// The gradient of a row's logits, but for what the target's own gets on top.
///
/// With p = exp(gap) / sum, a log-probability has the derivative -p and the entropy has
/// -p * (gap - mean gap), where the mean is weighted by p.
template <class W>
struct RowGradient {
  W on_target, on_weight, on_moment, spread;

  /// `upstream` is the gradient of the log-probability and of the entropy.
  OPBRIDGE_FORMULA RowGradient(const double* upstream, double sum, double mean_gap,
                               double smoothing, int64_t classes)
      : on_target(static_cast<W>(upstream[0] * (1 - smoothing))),
        on_weight(static_cast<W>((upstream[1] * mean_gap - upstream[0]) / sum)),
        on_moment(static_cast<W>(-upstream[1] / sum)),
        spread(static_cast<W>(upstream[0] * smoothing / static_cast<double>(classes))) {}

  /// `weight` is exp(gap).
  template <class V>
  OPBRIDGE_FORMULA V operator()(V weight, V gap) const {
    return weight * on_weight + weighted(weight, gap) * on_moment + spread;
  }
};

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
