#include "graph/tvm/tvm_type.h"

#include <array>
#include <charconv>

#include "graph/bundle/limits.h"
#include "kernels/base/error.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

constexpr std::uint8_t kFirstCustomCode = 129;

struct Family {
  std::string_view name;
  std::uint8_t code;
  std::uint8_t default_bits;
};

constexpr std::array<Family, 8> kFamilies{{
    {"int", kDLInt, 32},
    {"uint", kDLUInt, 32},
    {"float", kDLFloat, 32},
    {"handle", kDLOpaqueHandle, 64},
    {"bfloat", kDLBfloat, 16},
    {"e4m3_float", 6, 8},
    {"e5m2_float", 7, 8},
    {"bool", kDLUInt, 1},
}};

bool take(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

/// Leaves both alone unless `text` starts with a number that fits.
template <class Number>
bool take_number(std::string_view& text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc{}) text.remove_prefix(static_cast<std::size_t>(end - text.data()));
  return error == std::errc{};
}

std::optional<DLDataType> take_family(std::string_view& text) {
  for (const Family& family : kFamilies) {
    if (take(text, family.name)) return DLDataType{family.code, family.default_bits, 1};
  }
  const std::size_t close = text.find(']');
  if (!text.starts_with("custom[") || close == std::string_view::npos) return std::nullopt;
  text.remove_prefix(close + 1);
  return DLDataType{kFirstCustomCode, 32, 1};
}

}  // namespace

std::optional<DLDataType> parse_tvm_dtype(std::string_view text) {
  std::optional<DLDataType> type = take_family(text);
  if (!type) return std::nullopt;
  take_number(text, type->bits);
  if (take(text, "x")) {
    const bool scalable = take(text, "vscalex");
    std::int16_t lanes = 0;
    if (!take_number(text, lanes) || lanes <= 0) return std::nullopt;
    type->lanes = static_cast<std::uint16_t>(scalable ? -lanes : lanes);
  }
  return text.empty() && type->bits != 0 ? type : std::nullopt;
}

std::string tvm_dtype_name(DLDataType type) {
  if (const std::optional<DType> known = from_tvm(type)) return std::string(name_of(*known));
  const auto lanes = static_cast<std::int16_t>(type.lanes);
  const std::string suffix = lanes == 1  ? ""
                             : lanes < 0 ? concat("xvscalex", -lanes)
                                         : concat("x", lanes);
  for (const Family& family : kFamilies) {
    if (family.code == type.code) return concat(family.name, +type.bits, suffix);
  }
  return concat("custom[", +type.code, "]", +type.bits, suffix);
}

std::optional<std::uint64_t> checked_bytes(std::span<const std::int64_t> shape,
                                           std::uint64_t element_bytes) {
  std::uint64_t bytes = element_bytes;
  bool empty = false;
  for (const std::int64_t extent : shape) {
    empty |= extent == 0;
    if (extent == 0) continue;
    if (extent < 0 || __builtin_mul_overflow(bytes, extent, &bytes) ||
        bytes > limits::kTensorBytes) {
      return std::nullopt;
    }
  }
  return empty ? 0 : bytes;
}

}  // namespace opbridge
