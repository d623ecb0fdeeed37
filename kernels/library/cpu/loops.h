// Vector loops over one run of elements, whose body is written once for whole and partial vectors.
#pragma once

#include <opbridge/context.h>
#include <opbridge/simd.h>

#include "counts.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

/// Fewer elements than this are done sooner than another thread could start on them.
inline constexpr int64_t kGrain = 16384;

/// The processor's own prefetching stops at each page's end.
inline constexpr int64_t kPrefetchBytes = 2048;

constexpr int64_t rows_per_grain(int64_t width) { return kGrain / (width + 1) + 1; }

template <class T>
using Lanes = simd::Vec<Wide<T>>;

/// A vector's worth of elements, from `index` on.
struct Whole {
  int64_t index;

  template <class T>
  Lanes<T> load(const T* run, Wide<T> /*fill*/ = 0) const {
    return simd::load(run + index);
  }
  template <class T>
  void store(T* run, Lanes<T> v) const {
    simd::store(run + index, v);
  }
  template <class V>
  V keep(V v, simd::ElementOf<V> /*fill*/) const {
    return v;
  }

  /// Starts fetching what lies `ahead` elements on. There need be nothing there.
  template <class T>
  void prefetch(const T* run, int64_t ahead = kPrefetchBytes / sizeof(T)) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(run + index) + ahead * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }
};

/// The last `count` elements of a run.
struct Part {
  int64_t index;
  int64_t count;

  template <class T>
  Lanes<T> load(const T* run) const {
    return simd::load(run + index, count);
  }
  template <class T>
  Lanes<T> load(const T* run, Wide<T> fill) const {
    return simd::load(run + index, count, fill);
  }
  template <class T>
  void store(T* run, Lanes<T> v) const {
    simd::store(run + index, v, count);
  }
  /// `fill` in the lanes that hold no element.
  template <class V>
  V keep(V v, simd::ElementOf<V> fill) const {
    return simd::keep_first(v, count, fill);
  }
  void prefetch(const auto* /*run*/, int64_t /*ahead*/ = 0) const {}
};

/// Calls `body(Whole)` and at most once `body(Part)`, to cover [begin, end).
template <class T, class Body>
[[gnu::flatten]] inline void for_each_vector(int64_t begin, int64_t end, Body body) {
  constexpr int kStep = simd::kLanes<T>;
  for (; begin + kStep <= end; begin += kStep) body(Whole{begin});
  if (begin < end) body(Part{begin, end - begin});
}

/// The same with `body(at, state)`. Calls alternate between two states, to halve the chain of
/// dependent instructions.
template <class T, class State, class Body>
[[gnu::flatten]] inline void fold_vectors(int64_t begin, int64_t end, State& even, State& odd,
                                          Body body) {
  constexpr int kStep = simd::kLanes<T>;
  for (; begin + 2 * kStep <= end; begin += 2 * kStep) {
    body(Whole{begin}, even);
    body(Whole{begin + kStep}, odd);
  }
  for_each_vector<T>(begin, end, [&](auto at) { body(at, even); });
}

/// Sums run in Wide<T> for this many elements, and then go on in double, so that they do not drift.
template <class T>
inline constexpr int64_t kSumBlock = 128 * simd::kLanes<T>;

/// Adds to `totals` what `body(at, Lanes<T> (&sums)[Count])` adds to `sums` over [0, count).
template <class T, int Count, class Body>
[[gnu::flatten]] inline void sum_vectors(int64_t count, double (&totals)[Count], Body body) {
  for (int64_t begin = 0; begin < count; begin += kSumBlock<T>) {
    Lanes<T> even[Count] = {};
    Lanes<T> odd[Count] = {};
    fold_vectors<T>(begin, smaller(begin + kSumBlock<T>, count), even, odd, body);
    for (int sum = 0; sum < Count; ++sum) totals[sum] += simd::reduce_sum(even[sum] + odd[sum]);
  }
}

/// Presents short runs of any stride as compact ones.
template <class T>
class Gatherer {
 public:
  static constexpr int64_t kCapacity = 512;

  /// The result lasts until the next call. `count` may pass kCapacity only if `stride` is 1.
  const T* operator()(const T* run, int64_t stride, int64_t count) {
    if (stride != 1) copy(run, stride, count);
    return stride == 1 ? run : buffer_;
  }

 private:
  [[gnu::noinline]] void copy(const T* __restrict run, int64_t stride, int64_t count) {
    if (stride == 0) {
      for (int64_t i = 0; i < count; ++i) buffer_[i] = *run;
    } else {
      for (int64_t i = 0; i < count; ++i) buffer_[i] = run[i * stride];
    }
  }

  T buffer_[kCapacity];
};

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
