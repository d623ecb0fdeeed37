// Where the inputs of a pointwise op keep each element.
#pragma once

#include <opbridge/tensor.h>

#include <type_traits>

namespace opbridge::library::inline OPBRIDGE_TARGET {

inline constexpr int kMaxRank = 4;

/// `Count` tensors of one shape. Axes run from the innermost out, and are merged wherever every
/// tensor allows, so compact tensors have just one.
template <class T, int Count>
struct Layout {
  const T* data[Count];
  int rank;
  int64_t numel;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank][Count];

  /// Finds element number `position` in each tensor, and returns its index on the innermost axis.
  OPBRIDGE_HOST_DEVICE int64_t locate(int64_t position, const T* (&found)[Count]) const {
    int64_t innermost = 0;
    for (int tensor = 0; tensor < Count; ++tensor) found[tensor] = data[tensor];
    for (int axis = 0; axis < kMaxRank; ++axis) {
      if (axis >= rank) continue;
      const int64_t outer = axis + 1 == rank ? 0 : position / sizes[axis];
      const int64_t index = position - outer * sizes[axis];
      for (int tensor = 0; tensor < Count; ++tensor) found[tensor] += index * strides[axis][tensor];
      if (axis == 0) innermost = index;
      position = outer;
    }
    return innermost;
  }
};

template <class T, int Rank, bool IsStrided, class... Rest>
auto layout_of(const Tensor<T, Rank, IsStrided>& first, const Rest&... rest) {
  static_assert(Rank <= kMaxRank);
  constexpr int kCount = 1 + sizeof...(Rest);
  Layout<std::remove_const_t<T>, kCount> layout{
      {first.data(), rest.data()...}, 0, first.numel(), {1}, {}};
  for (int64_t& stride : layout.strides[0]) stride = 1;
  for (int axis = Rank - 1; axis >= 0; --axis) {
    if (first.size(axis) == 1) continue;
    const int64_t strides[] = {first.stride(axis), rest.stride(axis)...};
    const int inner = layout.rank - 1;
    bool merges = inner >= 0;
    for (int tensor = 0; merges && tensor < kCount; ++tensor) {
      merges = strides[tensor] == layout.strides[inner][tensor] * layout.sizes[inner];
    }
    if (merges) {
      layout.sizes[inner] *= first.size(axis);
      continue;
    }
    layout.sizes[layout.rank] = first.size(axis);
    for (int tensor = 0; tensor < kCount; ++tensor) {
      layout.strides[layout.rank][tensor] = strides[tensor];
    }
    ++layout.rank;
  }
  if (layout.rank == 0) layout.rank = 1;
  return layout;
}

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
