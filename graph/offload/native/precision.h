// The kinds of number that the kernels take, and pointers that know which kind they point at.
// The builds for each CPU level include this header, so every function here must be inlined.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace opbridge::cpu {

enum class Precision : std::uint8_t { kFloat32, kBFloat16, kInt8 };

/// A product reads both its factors in words of 32 bits. A word holds this many neighbouring terms
/// of a sum, so one way of tiling and packing serves every precision.
[[nodiscard, gnu::always_inline]] constexpr std::int64_t per_word(Precision precision) {
  return std::int64_t{1} << static_cast<int>(precision);
}

[[nodiscard, gnu::always_inline]] constexpr std::int64_t bytes_each(Precision precision) {
  return 4 >> static_cast<int>(precision);
}

/// How many words hold `count` values. The last is padded with zeros.
[[nodiscard, gnu::always_inline]] constexpr std::int64_t words_for(std::int64_t count,
                                                                   Precision precision) {
  return (count + per_word(precision) - 1) >> static_cast<int>(precision);
}

/// `Void` is `void` or `const void`.
template <class Void>
struct TypedPointer {
  template <class T>
  using Qualified = std::conditional_t<std::is_const_v<Void>, const T, T>;

  Void* address;
  Precision type;

  [[gnu::always_inline]] constexpr TypedPointer(Qualified<float>* floats = nullptr)
      : address(floats), type(Precision::kFloat32) {}
  [[gnu::always_inline]] constexpr TypedPointer(Void* start, Precision kind)
      : address(start), type(kind) {}
  template <class Other>
    requires std::is_const_v<Void>
  [[gnu::always_inline]] constexpr TypedPointer(TypedPointer<Other> other)
      : address(other.address), type(other.type) {}

  /// Packed words are addressed as floats too.
  template <class T = float>
  [[nodiscard, gnu::always_inline]] Qualified<T>* as() const {
    return static_cast<Qualified<T>*>(address);
  }
  [[nodiscard, gnu::always_inline]] bool is_float() const { return type == Precision::kFloat32; }
  [[gnu::always_inline]] explicit operator bool() const { return address != nullptr; }
  [[gnu::always_inline]] TypedPointer operator+(std::int64_t count) const {
    return {as<char>() + count * bytes_each(type), type};
  }
};

using Pointer = TypedPointer<void>;
using ConstPointer = TypedPointer<const void>;

}  // namespace opbridge::cpu
