#include "tests/kernels/simd/probe.h"

#include <opbridge/simd.h>

namespace opbridge::probe {
namespace {

template <class V>
V apply(Function function, V x) {
  // clang-format off
  switch (function) {
    case kAbs: return simd::abs(x);
    case kSqrt: return simd::sqrt(x);
    case kFloor: return simd::floor(x);
    case kCeil: return simd::ceil(x);
    case kTrunc: return simd::trunc(x);
    case kRound: return simd::round(x);
    case kExp: return simd::exp(x);
    case kExpm1: return simd::expm1(x);
    case kLog: return simd::log(x);
    case kLog2: return simd::log2(x);
    case kLog10: return simd::log10(x);
    case kLog1p: return simd::log1p(x);
    case kTanh: return simd::tanh(x);
    case kSigmoid: return simd::sigmoid(x);
    case kSin: return simd::sin(x);
    case kCos: return simd::cos(x);
    default: return simd::erf(x);
  }
  // clang-format on
}

template <class T, int N>
constexpr Arithmetic<T> kArithmetic = {
    .lanes = N,
    .map =
        [](Function function, const T* x, T* y, long count) {
          for (long i = 0; i < count; i += N) {
            simd::store(y + i, apply(function, simd::load<N>(x + i)));
          }
        },
    .map_pairs =
        [](Operation operation, const T* x, const T* y, T* z, long count) {
          for (long i = 0; i < count; i += N) {
            const auto a = simd::load<N>(x + i);
            const auto b = simd::load<N>(y + i);
            if (operation == kAtan2) simd::store(z + i, simd::atan2(a, b));
            if (operation == kPow) simd::store(z + i, simd::pow(a, b));
            if (operation == kFmod) simd::store(z + i, simd::fmod(a, b));
          }
        },
    .combine =
        [](const T* a, const T* b, const T* c, T* maximum, T* minimum, T* fma) {
          simd::store(maximum, simd::maximum(simd::load<N>(a), simd::load<N>(b)));
          simd::store(minimum, simd::minimum(simd::load<N>(a), simd::load<N>(b)));
          simd::store(fma, simd::fma(simd::load<N>(a), simd::load<N>(b), simd::splat<N>(*c)));
        },
    .reduce =
        [](const T* x, T* sum, T* max, T* min) {
          *sum = simd::reduce_sum(simd::load<N>(x));
          *max = simd::reduce_max(simd::load<N>(x));
          *min = simd::reduce_min(simd::load<N>(x));
        },
};

template <class T, int N>
constexpr Access<Wide<T>> kAccess = {
    .lanes = N,
    .load = [](const void* from,
               Wide<T>* to) { simd::store(to, simd::load<N>(static_cast<const T*>(from))); },
    .load_first =
        [](const void* from, Wide<T>* to, long count, Wide<T> fill) {
          simd::store(to, simd::load<N>(static_cast<const T*>(from), count, fill));
        },
    .store = [](const Wide<T>* from,
                void* to) { simd::store(static_cast<T*>(to), simd::load<N>(from)); },
    .store_first = [](const Wide<T>* from, void* to,
                      long count) { simd::store(static_cast<T*>(to), simd::load<N>(from), count); },
};

void mix(const unsigned char* flag, const long* whole, const float* x, const double* y, double* out,
         long count) {
  const auto large = simd::maximum(simd::abs(simd::load<4>(whole, count)), simd::splat<4>(3L));
  const auto sum = simd::convert<double>(simd::load<4>(x, count)) + simd::load<4>(y, count);
  const auto chosen = simd::convert<long>(simd::load<4>(flag, count) != 0);
  simd::store(out, chosen ? simd::convert<double>(large) : sum, count);
}

}  // namespace

#define AT_EACH_WIDTH(table, T) \
  {table<T, 2>, table<T, simd::kLanes<T>>, table<T, 2 * simd::kLanes<T>>}

constexpr Level OPBRIDGE_PASTE(kLevel, OPBRIDGE_PROBE_LEVEL) = {
    .number = OPBRIDGE_PROBE_LEVEL,
    .floats = AT_EACH_WIDTH(kArithmetic, float),
    .doubles = AT_EACH_WIDTH(kArithmetic, double),
    .float_access = AT_EACH_WIDTH(kAccess, float),
    .half_access = AT_EACH_WIDTH(kAccess, Half),
    .bfloat16_access = AT_EACH_WIDTH(kAccess, BFloat16),
    .double_access = AT_EACH_WIDTH(kAccess, double),
    .int64_access = AT_EACH_WIDTH(kAccess, long),
    .byte_access = AT_EACH_WIDTH(kAccess, unsigned char),
    .mix = mix,
};

}  // namespace opbridge::probe
