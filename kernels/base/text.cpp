#include "kernels/base/text.h"

namespace opbridge {

std::string in_quotes(std::string_view name) {
  constexpr std::size_t kShown = 200;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "'";
  for (const char letter : name.substr(0, kShown)) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= ' ') {
      text += letter;
    } else {
      text += {'\\', 'x', kDigits[code / 16], kDigits[code % 16]};
    }
  }
  return text + (name.size() > kShown ? "...'" : "'");
}

std::string type_text(std::string_view dtype, std::span<const std::int64_t> shape) {
  std::string text = std::string(dtype) + '[';
  for (const std::int64_t extent : shape) {
    if (text.back() != '[') text += ", ";
    text += extent < 0 ? "?" : std::to_string(extent);
  }
  return text + ']';
}

}  // namespace opbridge
