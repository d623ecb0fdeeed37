// The softmax between attention's two products.
#pragma once

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// exp(x) for x up to 0. One below 2^-100 is dropped, which also keeps subnormal numbers out of the
/// next product.
OPBRIDGE_SIMD_INLINE Floats weight_of(Floats x) {
  const Floats exponent = x * 1.44269504F;
  return exponent < -100 ? Floats{} : modest_exp2(exponent);
}

inline float softmax(const Scores& given, Pointer to) {
  constexpr float kInfinity = __builtin_inff();
  const Scores s = given;

  Floats peaks = simd::splat(-kInfinity);
  for (std::int64_t i = 0; i < s.visible; i += kLanes) {
    Floats x = simd::load(s.data + i) * s.scale;
    if (s.mask != nullptr) x += load_up_to(s.mask + i, s.visible - i);
    if (i + kLanes > s.visible) x = simd::keep_first(x, s.visible - i, -kInfinity);
    simd::store(s.data + i, x);
    // This passes over NaN, which reaches the sum below.
    peaks = simd::detail::larger_or_second(x, peaks);
  }
  const float largest = simd::reduce_max(peaks);
  const float peak = largest == -kInfinity ? 0 : largest;

  Floats sums{};
  for (std::int64_t i = 0; i < s.visible; i += kLanes) {
    const Floats weights = weight_of(simd::load(s.data + i) - peak);
    simd::store(s.data + i, weights);
    sums += weights;
  }
  const float total = simd::reduce_sum(sums);
  const float sum = total == 0 ? 1 : total;

  const float share = 1 / sum;
  for (std::int64_t i = 0; i < s.count; i += kLanes) {
    const Floats weights = i < s.visible ? simd::load(s.data + i) * share : Floats{};
    if (to.is_float()) {
      simd::store(to.as() + i, weights);
    } else {
      simd::store(to.as<BFloat16>() + i, weights);
    }
  }
  return peak + __builtin_logf(total);
}

inline void softmax_backward(const ScoreGradients& given) {
  const ScoreGradients g = given;
  const Scores& s = g.scores;
  Floats products{};
  for (std::int64_t i = 0; i < g.width; i += kLanes) {
    products = simd::fma(load_up_to(g.output + i, g.width - i),
                         load_up_to(g.output_gradient + i, g.width - i), products);
  }
  const float mean_gradient = simd::reduce_sum(products);

  std::int64_t i = 0;
  for (; i < s.visible; i += kLanes) {
    Floats x = simd::load(s.data + i) * s.scale;
    if (s.mask != nullptr) x += load_up_to(s.mask + i, s.visible - i);
    Floats weights = weight_of(x - g.log_sum_exp);
    Floats gradients = weights * (simd::load(g.gradients + i) - mean_gradient) * s.scale;
    if (i + kLanes > s.visible) {
      weights = simd::keep_first(weights, s.visible - i);
      gradients = simd::keep_first(gradients, s.visible - i);
    }
    simd::store(s.data + i, weights);
    simd::store(g.gradients + i, gradients);
  }
  for (; i < s.count; i += kLanes) {
    simd::store(s.data + i, Floats{});
    simd::store(g.gradients + i, Floats{});
  }
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
