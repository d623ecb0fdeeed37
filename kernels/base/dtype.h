// Element types, under PyTorch's names.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace opbridge {

/// The numbers are private to one build. Files and the ABI use names or DLPack codes.
enum class DType : std::uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E8M0FNU,
};

struct DTypeInfo {
  std::string_view name;
  DLDataType dlpack;
};

/// Indexed by DType.
inline constexpr std::array<DTypeInfo, 20> kDTypes{{
    {"bool", {kDLBool, 8, 1}},
    {"uint8", {kDLUInt, 8, 1}},
    {"uint16", {kDLUInt, 16, 1}},
    {"uint32", {kDLUInt, 32, 1}},
    {"uint64", {kDLUInt, 64, 1}},
    {"int8", {kDLInt, 8, 1}},
    {"int16", {kDLInt, 16, 1}},
    {"int32", {kDLInt, 32, 1}},
    {"int64", {kDLInt, 64, 1}},
    {"float16", {kDLFloat, 16, 1}},
    {"bfloat16", {kDLBfloat, 16, 1}},
    {"float32", {kDLFloat, 32, 1}},
    {"float64", {kDLFloat, 64, 1}},
    {"complex64", {kDLComplex, 64, 1}},
    {"complex128", {kDLComplex, 128, 1}},
    {"float8_e4m3fn", {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e4m3fnuz", {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e5m2", {kDLFloat8_e5m2, 8, 1}},
    {"float8_e5m2fnuz", {kDLFloat8_e5m2fnuz, 8, 1}},
    {"float8_e8m0fnu", {kDLFloat8_e8m0fnu, 8, 1}},
}};

constexpr std::string_view name_of(DType dtype) {
  return kDTypes[static_cast<std::size_t>(dtype)].name;
}

constexpr DLDataType to_dlpack(DType dtype) {
  return kDTypes[static_cast<std::size_t>(dtype)].dlpack;
}

/// In bytes.
constexpr std::size_t size_of(DType dtype) { return to_dlpack(dtype).bits / 8U; }

constexpr std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    if (kDTypes[index].name == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

constexpr std::optional<DType> from_dlpack(DLDataType type) {
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    const DLDataType known = kDTypes[index].dlpack;
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) {
      return static_cast<DType>(index);
    }
  }
  return std::nullopt;
}

/// Real or complex floating point: the types that can have gradients.
constexpr bool is_inexact(DType dtype) { return dtype >= DType::kFloat16; }

}  // namespace opbridge
