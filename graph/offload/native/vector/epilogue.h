// Activations on vectors, and the epilogue of a finished piece of a result.
#pragma once

#include <opbridge/simd.h>

#include <cstdint>

#include "graph/offload/native/routines.h"

#define OPBRIDGE_UNROLL _Pragma("GCC unroll 16")

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

using Floats = simd::Vec<float>;
using Ints = simd::Vec<int>;
using Words = simd::Vec<unsigned>;
inline constexpr std::int64_t kLanes = simd::kLanes<float>;

OPBRIDGE_SIMD_INLINE std::int64_t lesser(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

/// Takes any count from 1 up. Some processors are slow at masked access, so whole vectors avoid it.
template <class T>
OPBRIDGE_SIMD_INLINE Floats load_up_to(const T* from, std::int64_t count) {
  return count >= kLanes ? simd::load(from) : simd::load(from, count);
}

template <class T>
OPBRIDGE_SIMD_INLINE void store_up_to(T* to, Floats v, std::int64_t count) {
  if (count >= kLanes) {
    simd::store(to, v);
  } else {
    simd::store(to, v, count);
  }
}

OPBRIDGE_SIMD_INLINE Floats clamp(Floats x, float low, float high) {
  return simd::detail::smaller_or_second(simd::splat(high),
                                         simd::detail::larger_or_second(simd::splat(low), x));
}

/// Horner's rule, from the constant term up, on vectors whose steps take turns. One vector's steps
/// wait for each other, and a processor looks too few instructions ahead to find the next one's.
template <int N, int Terms>
OPBRIDGE_SIMD_INLINE void polynomials(const Floats (&x)[N], Floats (&y)[N],
                                      const float (&terms)[Terms]) {
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) y[i] = simd::splat(terms[Terms - 1]);
  OPBRIDGE_UNROLL for (int at = Terms - 2; at >= 0; --at) {
    OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) y[i] =
        simd::fma(y[i], x[i], simd::splat(terms[at]));
  }
}

/// 2^x for x from -126 to 0, within 2e-7 of itself. It takes half the time of simd::exp.
template <int N>
OPBRIDGE_SIMD_INLINE void modest_exp2(Floats (&x)[N]) {
  using simd::detail::as, simd::detail::kRounder;
  Floats shifted[N];
  Floats fractions[N];
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) shifted[i] = x[i] + kRounder<Floats>;
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) fractions[i] = x[i] - (shifted[i] - kRounder<Floats>);
  polynomials(fractions, x,
              {1.0F, 6.9314698e-1F, 2.4022242e-1F, 5.5507338e-2F, 9.6715204e-3F, 1.3264746e-3F});
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) x[i] *=
      as<Floats>((as<Words>(shifted[i]) + 127) << 23);
}

/// x * (1 + erf(x / sqrt(2))) / 2, whose second factor is within 2e-7. Like that formula in
/// float32, that is 0 below about -6.
template <int N>
OPBRIDGE_SIMD_INLINE void gelu(Floats (&x)[N]) {
  Floats sizes[N];
  Floats tails[N];
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) sizes[i] = simd::abs(x[i]);
  // A minimax fit of the tail's logarithm up to 6, weighted by the error that it causes in GELU.
  polynomials(sizes, tails,
              {-1.0F, -1.1511218F, -4.5904152e-1F, -5.3027662e-2F, 7.8235025e-3F, -6.8934114e-4F,
               2.3861618e-5F});
  modest_exp2(tails);
  OPBRIDGE_UNROLL for (int i = 0; i < N; ++i) {
    const Floats kept = sizes[i] < 6 ? tails[i] : Floats{};
    x[i] *= x[i] < 0 ? kept : 1 - kept;
  }
}

/// Whether a kernel that has applied `clamp` in its registers still has to call `apply_curve`.
OPBRIDGE_SIMD_INLINE bool is_curved(const Activation& activation) {
  return activation.kind > Activation::Kind::kClamp;
}

/// All of the epilogue but a curved activation, on `count` sums from `column` of `row` on.
OPBRIDGE_SIMD_INLINE Floats begin_epilogue(Floats v, const Epilogue& epilogue, std::int64_t row,
                                           std::int64_t column, std::int64_t count) {
  if (epilogue.bias != nullptr) v += load_up_to(epilogue.bias + column, count);
  if (epilogue.residual) {
    v += load_up_to(epilogue.residual.as() + row * epilogue.residual_stride + column, count);
  }
  const Activation& activation = epilogue.activation;
  return activation.kind == Activation::Kind::kClamp ? clamp(v, activation.low, activation.high)
                                                     : v;
}

/// A rectangle of a result.
struct Patch {
  float* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride;
};

template <class Function>
OPBRIDGE_SIMD_INLINE void transform(Patch patch, Function function) {
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    float* values = patch.data + row * patch.stride;
    for (std::int64_t i = 0; i < patch.columns; i += kLanes) {
      store_up_to(values + i, function(load_up_to(values + i, patch.columns - i)),
                  patch.columns - i);
    }
  }
}

/// How many vectors go through a long formula together.
inline constexpr int kTogether = kLanes == 16 ? 4 : 2;

inline void apply_gelu(const Patch& patch) {
  const std::int64_t whole = patch.columns / (kTogether * kLanes) * (kTogether * kLanes);
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    float* const values = patch.data + row * patch.stride;
    for (std::int64_t i = 0; i < whole; i += kTogether * kLanes) {
      Floats x[kTogether];
      OPBRIDGE_UNROLL for (int j = 0; j < kTogether; ++j) x[j] =
          simd::load(values + i + j * kLanes);
      gelu(x);
      OPBRIDGE_UNROLL for (int j = 0; j < kTogether; ++j)
          simd::store(values + i + j * kLanes, x[j]);
    }
  }
  transform({patch.data + whole, patch.rows, patch.columns - whole, patch.stride}, [](Floats x) {
    Floats one[] = {x};
    gelu(one);
    return one[0];
  });
}

/// Does nothing unless the activation is curved.
inline void apply_curve(const Patch& patch, Activation activation) {
  using Kind = Activation::Kind;
  constexpr float kTwiceRootTwoOverPi = 1.5957691F;
  switch (activation.kind) {
    case Kind::kNone:
    case Kind::kClamp:
      return;
    case Kind::kSigmoid:
      return transform(patch, [](Floats x) { return simd::sigmoid(x); });
    case Kind::kTanh:
      return transform(patch, [](Floats x) { return simd::tanh(x); });
    case Kind::kSilu:
      return transform(patch, [](Floats x) { return x / (1 + simd::exp(-x)); });
    case Kind::kHardswish:
      return transform(patch, [](Floats x) { return x * (clamp(x + 3, 0, 6) * (1.0F / 6)); });
    case Kind::kHardsigmoid:
      return transform(patch, [](Floats x) { return clamp(x + 3, 0, 6) * (1.0F / 6); });
    case Kind::kGelu:
      return apply_gelu(patch);
    case Kind::kGeluTanh:
      // (1 + tanh(u)) / 2 is the sigmoid of 2u.
      return transform(patch, [](Floats x) {
        return x / (1 + simd::exp(x * (x * x * 0.044715F + 1) * -kTwiceRootTwoOverPi));
      });
  }
}

/// Writes the epilogue of `sums`, which may be the patch itself, to the patch.
inline void finish(const Patch& patch, const float* sums, std::int64_t sums_stride,
                   const Epilogue& epilogue) {
  for (std::int64_t row = 0; row < patch.rows; ++row) {
    for (std::int64_t i = 0; i < patch.columns; i += kLanes) {
      const std::int64_t count = patch.columns - i;
      const Floats v = load_up_to(sums + row * sums_stride + i, count);
      store_up_to(patch.data + row * patch.stride + i, begin_epilogue(v, epilogue, row, i, count),
                  count);
    }
  }
  apply_curve(patch, epilogue.activation);
}

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
