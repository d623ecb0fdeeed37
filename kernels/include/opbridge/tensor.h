// Typed views of a kernel's tensor arguments. They own nothing, and can be passed by value to a
// CUDA kernel.
#pragma once

#include <opbridge/abi.h>
#include <opbridge/half.h>

#ifdef OPBRIDGE_DEBUG
#include <opbridge/context.h>
#endif

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace detail {

/// Does nothing unless OPBRIDGE_DEBUG is defined. Device code cannot throw, so it prints and traps.
OPBRIDGE_HOST_DEVICE inline int64_t checked(int64_t index, [[maybe_unused]] int64_t extent) {
#ifdef OPBRIDGE_DEBUG
  if (index >= 0 && index < extent) return index;
#if OPBRIDGE_GPU_ARCH
  printf("index %lld is out of range for an extent of %lld\n", 0LL + index, 0LL + extent);
  __trap();
#else
  fail("index %lld is out of range for an extent of %lld", 0LL + index, 0LL + extent);
#endif
#endif
  return index;
}

/// The same for an argument that is marked `?`.
OPBRIDGE_HOST_DEVICE inline void check_present([[maybe_unused]] bool is_present) {
#ifdef OPBRIDGE_DEBUG
  if (is_present) return;
#if OPBRIDGE_GPU_ARCH
  printf("the kernel uses an optional argument that is absent\n");
  __trap();
#else
  fail("the kernel uses an optional argument that is absent");
#endif
#endif
}

}  // namespace detail

/// Kernels spell this through the aliases below.
template <class T, int Rank, bool IsStrided>
class Tensor {
 public:
  using Element = T;

  Tensor() = default;

  /// `strides` are in elements. Null means compact.
  OPBRIDGE_HOST_DEVICE Tensor(T* data, const int64_t* sizes, const int64_t* strides) : data_(data) {
    int64_t compact = 1;
    for (int axis = Rank - 1; axis >= 0; --axis) {
      sizes_[axis] = sizes[axis];
      strides_[axis] = IsStrided && strides != nullptr ? strides[axis] : compact;
      compact *= sizes[axis];
    }
  }

  [[nodiscard]] OPBRIDGE_HOST_DEVICE T* data() const { return data_; }
  [[nodiscard]] OPBRIDGE_HOST_DEVICE int64_t size(int axis) const {
    return sizes_[detail::checked(axis, Rank)];
  }

  /// In elements.
  [[nodiscard]] OPBRIDGE_HOST_DEVICE int64_t stride(int axis) const {
    return !IsStrided && axis == Rank - 1 ? 1 : strides_[detail::checked(axis, Rank)];
  }

  [[nodiscard]] OPBRIDGE_HOST_DEVICE int64_t numel() const {
    int64_t count = 1;
    for (int axis = 0; axis < Rank; ++axis) count *= sizes_[axis];
    return count;
  }

  /// The element at one index per axis. Bounds are checked only in a debug build.
  template <class... Index>
  OPBRIDGE_HOST_DEVICE T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == Rank, "give one index per axis");
    if constexpr (Rank == 0) detail::check_present(data_ != nullptr);
    int64_t offset = 0;
    [[maybe_unused]] int axis = 0;
    ((offset += detail::checked(static_cast<int64_t>(index), sizes_[axis]) * stride(axis), ++axis),
     ...);
    return data_[offset];
  }

  /// An element of a vector, or else a view with the first axis removed.
  OPBRIDGE_HOST_DEVICE decltype(auto) operator[](int64_t index) const {
    static_assert(Rank > 0, "read a 0-dim tensor with x()");
    if constexpr (Rank == 1) {
      return (*this)(index);
    } else {
      return Tensor<T, Rank - 1, IsStrided>(data_ + detail::checked(index, sizes_[0]) * stride(0),
                                            sizes_ + 1, strides_ + 1);
    }
  }

 private:
  T* data_ = nullptr;
  int64_t sizes_[Rank > 0 ? Rank : 1] = {};
  int64_t strides_[Rank > 0 ? Rank : 1] = {};
};

/// A compact input.
template <class T, int Rank>
using In = Tensor<const T, Rank, false>;

/// A compact output, or a `mut` input.
template <class T, int Rank>
using Out = Tensor<T, Rank, false>;

/// For the arguments that the signature lists in `@strided`.
template <class T, int Rank>
using StridedIn = Tensor<const T, Rank, true>;
template <class T, int Rank>
using StridedOut = Tensor<T, Rank, true>;

/// Specialise this to use an element type of your own, such as a float8 struct.
template <class T>
struct DTypeOf;

#define OPBRIDGE_DEFINE_DTYPE(Type, code)                          \
  template <>                                                      \
  struct DTypeOf<Type> {                                           \
    static constexpr DLDataType kValue{code, 8 * sizeof(Type), 1}; \
  }
OPBRIDGE_DEFINE_DTYPE(bool, kDLBool);
OPBRIDGE_DEFINE_DTYPE(int8_t, kDLInt);
OPBRIDGE_DEFINE_DTYPE(int16_t, kDLInt);
OPBRIDGE_DEFINE_DTYPE(int32_t, kDLInt);
OPBRIDGE_DEFINE_DTYPE(int64_t, kDLInt);
OPBRIDGE_DEFINE_DTYPE(uint8_t, kDLUInt);
OPBRIDGE_DEFINE_DTYPE(uint16_t, kDLUInt);
OPBRIDGE_DEFINE_DTYPE(uint32_t, kDLUInt);
OPBRIDGE_DEFINE_DTYPE(uint64_t, kDLUInt);
OPBRIDGE_DEFINE_DTYPE(Half, kDLFloat);
OPBRIDGE_DEFINE_DTYPE(BFloat16, kDLBfloat);
OPBRIDGE_DEFINE_DTYPE(float, kDLFloat);
OPBRIDGE_DEFINE_DTYPE(double, kDLFloat);
#undef OPBRIDGE_DEFINE_DTYPE

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
