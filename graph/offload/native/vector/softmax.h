// The softmax between attention's two products.
#pragma once

#include "graph/offload/native/vector/convert.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// exp(x) for x up to 0. One below 2^-100 is dropped, which also keeps subnormal numbers out of the
/// next product.
template <int N>
OPBRIDGE_SIMD_INLINE void make_weights(Floats (&x)[N]) {
  Floats exponents[N];
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) x[i] = exponents[i] = x[i] * 1.44269504F;
  modest_exp2(x);
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) x[i] = exponents[i] < -100 ? Floats{} : x[i];
}

OPBRIDGE_SIMD_INLINE Floats weight_of(Floats x) {
  Floats one[] = {x};
  make_weights(one);
  return one[0];
}

OPBRIDGE_SIMD_INLINE std::int64_t visible_in(const Scores& s, std::int64_t row) {
  return lesser(s.count, s.visible + row * s.visible_step);
}

/// Scaled and masked, with minus infinity past the `visible` ones.
template <class Mask>
OPBRIDGE_SIMD_INLINE Floats score_at(const float* row, const Mask* mask, float scale,
                                     std::int64_t i, std::int64_t visible) {
  Floats x = simd::load(row + i) * scale;
  if (mask != nullptr) x += load_up_to(mask + i, visible - i);
  return i + kLanes <= visible ? x : simd::keep_first(x, visible - i, -__builtin_inff());
}

/// Of lanes that hold no NaN.
template <class V>
OPBRIDGE_SIMD_INLINE float largest_lane(V v) {
  if constexpr (simd::kLanesOf<V> == 1) {
    return v[0];
  } else {
    const auto halves = simd::detail::split(v);
    return largest_lane(simd::detail::larger_or_second(halves.low, halves.high));
  }
}

/// Scales and masks each row, and gives its largest score, or 0 if all are masked.
template <class Mask>
void find_peaks(const Scores& s, const Mask* masks, float* peaks) {
  for (std::int64_t row = 0; row < s.rows; ++row) {
    float* const data = s.data + row * s.stride;
    const Mask* const mask = masks != nullptr ? masks + row * s.mask_stride : nullptr;
    const std::int64_t visible = visible_in(s, row);
    Floats largest = simd::splat(-__builtin_inff());
    for (std::int64_t i = 0; i < visible; i += kLanes) {
      const Floats x = score_at(data, mask, s.scale, i, visible);
      simd::store(data + i, x);
      // This passes over NaN, which reaches the sum of the weights.
      largest = simd::detail::larger_or_second(x, largest);
    }
    const float peak = largest_lane(largest);
    peaks[row] = peak == -__builtin_inff() ? 0 : peak;
  }
}

/// Overwrites the start of each row with its exponentials as `To`, and gives their sums.
template <class To>
void exponentiate(const Scores& s, const float* peaks, float* totals) {
  for (std::int64_t row = 0; row < s.rows; ++row) {
    float* const data = s.data + row * s.stride;
    To* const to = reinterpret_cast<To*>(data);
    const Floats peak = simd::splat(peaks[row]);
    const std::int64_t visible = visible_in(s, row);
    Floats sums{};
    const auto keep = [&](std::int64_t i, Floats weights) __attribute__((always_inline)) {
      sums += weights;
      if constexpr (sizeof(To) == 2) {
        // Halves round up, and NaN is left to the sum.
        const auto rounded =
            simd::convert<unsigned short>((simd::detail::as<Words>(weights) + 0x8000U) >> 16);
        __builtin_memcpy(static_cast<void*>(to + i), &rounded, sizeof(rounded));
      } else {
        simd::store(to + i, weights);
      }
    };
    std::int64_t i = 0;
    for (; i + (kTogether - 1) * kLanes < visible; i += kTogether * kLanes) {
      Floats x[kTogether];
      OPBRIDGE_UNROLL for (int j = 0; j < kTogether; ++j) x[j] =
          simd::load(data + i + j * kLanes) - peak;
      make_weights(x);
      OPBRIDGE_UNROLL for (int j = 0; j < kTogether; ++j) keep(i + j * kLanes, x[j]);
    }
    for (; i < visible; i += kLanes) keep(i, weight_of(simd::load(data + i) - peak));
    for (; i < s.count; i += kLanes) simd::store(to + i, Floats{});
    totals[row] = simd::reduce_sum(sums);
  }
}

/// Each step goes through all the rows, whose reductions can then overlap.
inline void softmax(const Scores& given, Quantization* shares, Denominator* denominators) {
  const Scores s = given;
  float peaks[kMostScoreRows];
  float totals[kMostScoreRows];
  with_type(s.mask, [&](const auto* mask) { find_peaks(s, mask, peaks); });
  if (shares != nullptr) {
    exponentiate<BFloat16>(s, peaks, totals);
  } else {
    exponentiate<float>(s, peaks, totals);
  }
  for (std::int64_t row = 0; row < s.rows; ++row) {
    const float share = totals[row] == 0 ? 1 : 1 / totals[row];
    if (shares != nullptr) shares[row] = {share};
    float* const data = s.data + row * s.stride;
    for (std::int64_t i = 0; shares == nullptr && i < visible_in(s, row); i += kLanes)
      simd::store(data + i, simd::load(data + i) * share);
    denominators[row] = {peaks[row], totals[row]};
  }
}

template <class Value>
OPBRIDGE_SIMD_INLINE float dot(const Value* a, const Value* b, std::int64_t count) {
  Floats products{};
  for (std::int64_t i = 0; i < count; i += kLanes)
    products = simd::fma(load_up_to(a + i, count - i), load_up_to(b + i, count - i), products);
  return simd::reduce_sum(products);
}

template <class Mask>
void differentiate(const ScoreGradients& g, const Mask* masks, const float* mean_gradients) {
  const Scores& s = g.scores;
  for (std::int64_t row = 0; row < s.rows; ++row) {
    float* const data = s.data + row * s.stride;
    float* const upstream = g.gradients + row * s.stride;
    const Mask* const mask = masks != nullptr ? masks + row * s.mask_stride : nullptr;
    const std::int64_t visible = visible_in(s, row);
    const Floats log_sum_exp = simd::splat(g.log_sum_exp[row * g.log_sum_exp_stride]);
    const Floats mean_gradient = simd::splat(mean_gradients[row]);
    std::int64_t i = 0;
    for (; i < visible; i += kLanes) {
      Floats weights = weight_of(score_at(data, mask, s.scale, i, visible) - log_sum_exp);
      Floats gradients = weights * (simd::load(upstream + i) - mean_gradient) * s.scale;
      if (i + kLanes > visible) {
        weights = simd::keep_first(weights, visible - i);
        gradients = simd::keep_first(gradients, visible - i);
      }
      simd::store(data + i, weights);
      simd::store(upstream + i, gradients);
    }
    for (; i < s.count; i += kLanes) {
      simd::store(data + i, Floats{});
      simd::store(upstream + i, Floats{});
    }
  }
}

inline void softmax_backward(const ScoreGradients& given) {
  const ScoreGradients g = given;
  float mean_gradients[kMostScoreRows];
  with_type(g.output, [&]<class Value>(const Value* output) {
    for (std::int64_t row = 0; row < g.scores.rows; ++row) {
      mean_gradients[row] =
          dot(output + row * g.output_stride,
              g.output_gradient.as<Value>() + row * g.output_gradient_stride, g.width);
    }
  });
  with_type(g.scores.mask, [&](const auto* mask) { differentiate(g, mask, mean_gradients); });
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
