// The SIMD functions of one CPU level, behind plain pointers. Only probe.cpp is compiled for each
// level, so the tests themselves run on any processor.
#pragma once

namespace opbridge::probe {

enum Function : unsigned char {
  kAbs,
  kSqrt,
  kFloor,
  kCeil,
  kTrunc,
  kRound,
  kExp,
  kExpm1,
  kLog,
  kLog2,
  kLog10,
  kLog1p,
  kTanh,
  kSigmoid,
  kErf,
  kSin,
  kCos,
  kFunctionCount
};

enum Operation : unsigned char { kAtan2, kPow, kFmod };

template <class T>
struct Arithmetic {
  int lanes;
  /// `count` is a multiple of `lanes`.
  void (*map)(Function function, const T* x, T* y, long count);
  void (*map_pairs)(Operation operation, const T* x, const T* y, T* z, long count);
  /// One vector each.
  void (*combine)(const T* a, const T* b, const T* c, T* maximum, T* minimum, T* fma);
  void (*reduce)(const T* x, T* sum, T* max, T* min);
};

/// Moves one vector between memory of some element type and an array of Wide.
template <class Wide>
struct Access {
  int lanes;
  void (*load)(const void* from, Wide* to);
  void (*load_first)(const void* from, Wide* to, long count, Wide fill);
  void (*store)(const Wide* from, void* to);
  void (*store_first)(const Wide* from, void* to, long count);
};

/// Vectors narrower than a register, as wide, and wider.
inline constexpr int kWidths = 3;

struct Level {
  int number;
  Arithmetic<float> floats[kWidths];
  Arithmetic<double> doubles[kWidths];
  Access<float> float_access[kWidths];
  Access<float> half_access[kWidths];
  Access<float> bfloat16_access[kWidths];
  Access<double> double_access[kWidths];
  Access<long> int64_access[kWidths];
  Access<unsigned char> byte_access[kWidths];
  /// out = flag ? max(|whole|, 3) : x + y, in double, for `count` <= 4 values.
  void (*mix)(const unsigned char* flag, const long* whole, const float* x, const double* y,
              double* out, long count);
};

extern const Level kLevel1;
extern const Level kLevel3;
extern const Level kLevel4;

}  // namespace opbridge::probe
