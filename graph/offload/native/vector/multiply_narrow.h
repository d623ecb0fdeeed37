// Products of bfloat16 and of int8 factors. A tile leaves bare sums, which one routine finishes.
#pragma once

#include "graph/offload/native/vector/convert.h"
#include "graph/offload/native/vector/tile.h"

namespace opbridge::cpu {
inline namespace OPBRIDGE_TARGET {

/// What all narrow terms share. Their words are whole, unless they say otherwise.
template <class SumVector>
struct NarrowTerms {
  using Sum = SumVector;
  static constexpr int kParts = 1;
  /// Whether a tile can apply the epilogue that `store_tile` does, and a scale.
  static constexpr bool kFinishes = false;

  OPBRIDGE_SIMD_INLINE static Words left(const float* a, int /*part*/ = 0) {
    unsigned word = 0;
    __builtin_memcpy(&word, a, sizeof(word));
    return simd::splat(word);
  }
  OPBRIDGE_SIMD_INLINE static Words right(const float* b, int /*part*/ = 0) {
    return simd::detail::as<Words>(simd::load(b));
  }

  template <int Rows, int Vectors>
  OPBRIDGE_SIMD_INLINE static void store(const Tile& tile, Sum (&sums)[Rows][Vectors]) {
    float* const c = tile.c;
    OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
      OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) {
        simd::store(c + r * kPanelWidth + v * kLanes, __builtin_convertvector(sums[r][v], Floats));
      }
    }
  }
};

/// Each half of a word becomes a float. The high half comes first, as in the instruction.
struct PairTerms : NarrowTerms<Floats> {
  static constexpr int kParts = 2;

  OPBRIDGE_SIMD_INLINE static Floats half(Words pairs, int part) {
    return simd::detail::as<Floats>(part == 0 ? pairs & 0xffff0000U : pairs << 16);
  }
  OPBRIDGE_SIMD_INLINE static Floats left(const float* a, int part) {
    return half(NarrowTerms::left(a), part);
  }
  OPBRIDGE_SIMD_INLINE static Floats right(const float* b, int part) {
    return half(NarrowTerms::right(b), part);
  }
  OPBRIDGE_SIMD_INLINE static Floats add(Floats a, Floats b, Floats sum) {
    return simd::fma(a, b, sum);
  }
};

/// Unsigned bytes of `a` by signed bytes of `b`. Every other byte is widened to 16 bits first,
/// since the instruction that multiplies bytes without VNNI saturates.
struct ByteTerms : NarrowTerms<Ints> {
  using Shorts = simd::Vec<short, 2 * kLanes>;
  using UnsignedShorts = simd::Vec<unsigned short, 2 * kLanes>;
  static constexpr int kParts = 2;

  OPBRIDGE_SIMD_INLINE static Ints left(const float* a, int part) {
    const auto bytes = simd::detail::as<UnsignedShorts>(NarrowTerms::left(a));
    return simd::detail::as<Ints>(part == 0 ? bytes & 0xff : bytes >> 8);
  }
  OPBRIDGE_SIMD_INLINE static Ints right(const float* b, int part) {
    const auto bytes = simd::detail::as<UnsignedShorts>(NarrowTerms::right(b));
    return simd::detail::as<Ints>(simd::detail::as<Shorts>(part == 0 ? bytes << 8 : bytes) >> 8);
  }
  OPBRIDGE_SIMD_INLINE static Ints add(Ints a, Ints b, Ints sum) {
#if defined(__AVX__)
    __asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
#elif defined(__x86_64__)
    __asm__("pmaddwd %1, %0" : "+x"(a) : "x"(b));
#else
    a = (a & 0xffff) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
    return sum + a;
  }
};

/// Each byte of `b` becomes a float, and meets a float of `a`.
struct FloatByteTerms : NarrowTerms<Floats> {
  static constexpr int kParts = 4;

  OPBRIDGE_SIMD_INLINE static Floats left(const float* a, int part) { return simd::splat(a[part]); }
  OPBRIDGE_SIMD_INLINE static Floats right(const float* b, int part) {
    const Words on_top = NarrowTerms::right(b) << (24 - 8 * part);
    return __builtin_convertvector(simd::detail::as<Ints>(on_top) >> 24, Floats);
  }
  OPBRIDGE_SIMD_INLINE static Floats add(Floats a, Floats b, Floats sum) {
    return simd::fma(a, b, sum);
  }
};

/// All of the epilogue but a curved activation, for the product's rows from `first` on. `to` and
/// `sums` start there. `Residual` is void if there is none.
template <class Residual, class To>
void finish_rows(const PanelProduct& p, std::int64_t first, std::int64_t rows, const float* sums,
                 To* to, std::int64_t to_stride) {
  const Epilogue e = p.epilogue;
  const Quantization* const steps = p.quantizations;
  const bool clamps = e.activation.kind == Activation::Kind::kClamp;
  const auto finish_columns = [&](std::int64_t i,
                                  std::int64_t count) __attribute__((always_inline)) {
    const auto by_column = [&](const float* values, float absent) __attribute__((always_inline)) {
      return values != nullptr ? load_up_to(values + i, count) : simd::splat(absent);
    };
    const Floats scale = by_column(e.scale, 1);
    const Floats bias = by_column(e.bias, 0);
    const Floats column_sums = by_column(p.column_sums, 0);
    for (std::int64_t r = 0; r < rows; ++r) {
      Floats v = simd::load(sums + r * kPanelWidth + i);
      if (steps != nullptr) v = (v - column_sums * steps[first + r].zero) * steps[first + r].step;
      v = simd::fma(v, scale, bias);
      if constexpr (!std::is_void_v<Residual>) {
        v += load_up_to(e.residual.as<Residual>() + (first + r) * e.residual_stride + i, count);
      }
      if (clamps) v = clamp(v, e.activation.low, e.activation.high);
      store_up_to(to + r * to_stride + i, v, count);
    }
  };
  const std::int64_t columns = p.columns;
  std::int64_t i = 0;
  for (; i + kLanes <= columns; i += kLanes) finish_columns(i, kLanes);
  if (i < columns) finish_columns(i, columns - i);
}

/// `sums` holds a tile, whose rows are a panel apart, and is overwritten.
inline void finish_tile(const PanelProduct& p, std::int64_t first, std::int64_t rows, float* sums) {
  const Pointer result = p.c + first * p.c_stride;
  const bool curves = is_curved(p.epilogue.activation);
  const bool is_rounded_later = curves && !result.is_float();
  const Pointer to = is_rounded_later ? Pointer(sums) : result;
  const std::int64_t stride = is_rounded_later ? kPanelWidth : p.c_stride;
  with_type(to, [&](auto* values) {
    if (!p.epilogue.residual) {
      finish_rows<void>(p, first, rows, sums, values, stride);
    } else if (p.epilogue.residual.is_float()) {
      finish_rows<float>(p, first, rows, sums, values, stride);
    } else {
      finish_rows<BFloat16>(p, first, rows, sums, values, stride);
    }
  });
  if (curves) apply_curve({to.as(), rows, p.columns, stride}, p.epilogue.activation);
  if (is_rounded_later) copy_rows({to, stride, 1, result, p.c_stride, rows, p.columns});
}

template <class Terms>
void multiply_narrow(const PanelProduct& p) {
  const TileFunction* functions = tile_functions<Terms>(p.columns);
  alignas(64) float sums[kTileRows * kPanelWidth];
  const Epilogue& epilogue = p.epilogue;
  const bool is_direct = Terms::kFinishes && p.c.is_float() && epilogue.residual.is_float() &&
                         p.quantizations == nullptr && !is_curved(epilogue.activation) &&
                         p.columns % kLanes == 0;
  for_each_tile(p, [&](Tile& tile, std::int64_t row, std::int64_t rows) {
    tile.c = is_direct ? p.c.as() + row * p.c_stride : sums;
    tile.c_stride = is_direct ? p.c_stride : kPanelWidth;
    if (is_direct) tile.epilogue = epilogue;
    if (is_direct && epilogue.residual)
      tile.epilogue.residual = epilogue.residual.as() + row * epilogue.residual_stride;
    functions[rows - 1](p, tile);
    if (!is_direct) finish_tile(p, row, rows, sums);
  });
}

inline void finish_any(const PanelProduct& p, ConstPointer given, std::int64_t stride) {
  alignas(64) float sums[kTileRows * kPanelWidth]{};
  for (std::int64_t row = 0; row < p.rows; row += kTileRows) {
    const std::int64_t rows = lesser(kTileRows, p.rows - row);
    copy_rows({given + row * stride, stride, 1, sums, kPanelWidth, rows, p.columns});
    finish_tile(p, row, rows, sums);
  }
}

// The instructions are assembly, so that the rest of a level's code never comes to depend on them.
#if OPBRIDGE_CPU_LEVEL == 4
struct PairInstructionTerms : NarrowTerms<Floats> {
  OPBRIDGE_SIMD_INLINE static Floats add(Words a, Words b, Floats sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static constexpr bool kFinishes = true;
  template <int Rows, int Vectors>
  OPBRIDGE_SIMD_INLINE static void store(const Tile& tile, Floats (&sums)[Rows][Vectors]) {
    if (const float* scale = tile.epilogue.scale) {
      OPBRIDGE_UNROLL for (int r = 0; r < Rows; ++r) {
        OPBRIDGE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] *=
            simd::load(scale + v * kLanes);
      }
    }
    store_tile(tile, sums);
  }
};
inline constexpr Multiply kMultiplyPairs = multiply_narrow<PairInstructionTerms>;
#else
inline constexpr Multiply kMultiplyPairs = nullptr;
#endif

#if OPBRIDGE_CPU_LEVEL >= 3
struct ByteInstructionTerms : NarrowTerms<Ints> {
  OPBRIDGE_SIMD_INLINE static Ints add(Words a, Words b, Ints sum) {
#if OPBRIDGE_CPU_LEVEL == 4
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
    return sum;
  }
};
inline constexpr Multiply kMultiplyBytes = multiply_narrow<ByteInstructionTerms>;
#else
inline constexpr Multiply kMultiplyBytes = nullptr;
#endif

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge::cpu
