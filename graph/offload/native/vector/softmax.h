// The softmax between attention's two products.
#pragma once

#include "graph/offload/native/vector/epilogue.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

inline float softmax(const Scores& given) {
  constexpr float kInfinity = __builtin_inff();
  constexpr float kLog2E = 1.44269504F;
  // A weight below 2^-100 is dropped, which also keeps subnormal numbers out of the next product.
  constexpr float kLeastExponent = -100;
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
    const Floats x = (simd::load(s.data + i) - peak) * kLog2E;
    const Floats weights = x < kLeastExponent ? Floats{} : modest_exp2(x);
    simd::store(s.data + i, weights);
    sums += weights;
  }
  const float total = simd::reduce_sum(sums);
  const float sum = total == 0 ? 1 : total;

  const float share = 1 / sum;
  for (std::int64_t i = 0; i < s.count; i += kLanes) {
    simd::store(s.data + i, i < s.visible ? simd::load(s.data + i) * share : Floats{});
  }
  return peak + __builtin_logf(sum);
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
