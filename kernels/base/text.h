// Names and shapes as they appear in messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace opbridge {

/// In quotes, shortened if it is long, and with control characters escaped.
[[nodiscard]] std::string in_quotes(std::string_view name);

/// Such as `float32[1, 3]`. A negative extent, which stands for any size, is a question mark.
[[nodiscard]] std::string type_text(std::string_view dtype, std::span<const std::int64_t> shape);

}  // namespace opbridge
