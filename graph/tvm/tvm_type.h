// Tensor types as TVM's files state them. They may be types that PyTorch does not have.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace opbridge {

/// Such as `float32`, `uint1`, `int8x4` or `custom[posit]16`. All custom types get one code.
[[nodiscard]] std::optional<DLDataType> parse_tvm_dtype(std::string_view text);

/// PyTorch's name if it has the type, and otherwise TVM's.
[[nodiscard]] std::string tvm_dtype_name(DLDataType type);

/// Empty if an extent is negative, or if the size, with empty axes left out, passes the limit.
[[nodiscard]] std::optional<std::uint64_t> checked_bytes(std::span<const std::int64_t> shape,
                                                         std::uint64_t element_bytes);

}  // namespace opbridge
