// Dtypes and devices, between PyTorch's types and ours.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

#include "kernels/base/dtype.h"

namespace opbridge {

/// Indexed by DType.
inline constexpr std::array<c10::ScalarType, kDTypes.size()> kScalarTypes{c10::kBool,
                                                                          c10::kByte,
                                                                          c10::kUInt16,
                                                                          c10::kUInt32,
                                                                          c10::kUInt64,
                                                                          c10::kChar,
                                                                          c10::kShort,
                                                                          c10::kInt,
                                                                          c10::kLong,
                                                                          c10::kHalf,
                                                                          c10::kBFloat16,
                                                                          c10::kFloat,
                                                                          c10::kDouble,
                                                                          c10::kComplexFloat,
                                                                          c10::kComplexDouble,
                                                                          c10::kFloat8_e4m3fn,
                                                                          c10::kFloat8_e4m3fnuz,
                                                                          c10::kFloat8_e5m2,
                                                                          c10::kFloat8_e5m2fnuz,
                                                                          c10::kFloat8_e8m0fnu};

constexpr c10::ScalarType to_torch(DType dtype) {
  return kScalarTypes[static_cast<std::size_t>(dtype)];
}

/// Empty for the dtypes that no kernel can take, such as the quantised ones.
inline std::optional<DType> from_torch(c10::ScalarType type) {
  static constexpr auto kInverse = [] {
    std::array<std::optional<DType>, c10::NumScalarTypes> table{};
    for (std::size_t index = 0; index < kScalarTypes.size(); ++index) {
      table[static_cast<std::size_t>(kScalarTypes[index])] = static_cast<DType>(index);
    }
    return table;
  }();
  return kInverse[static_cast<std::size_t>(type)];
}

/// Both take the CPU or a CUDA device only.
inline c10::Device to_torch(DLDevice device) {
  if (device.device_type == kDLCPU) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

inline DLDevice to_dlpack(c10::Device device) {
  return device.is_cpu() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device.index()};
}

}  // namespace opbridge
