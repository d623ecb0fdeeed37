// The exception for everything that a user can get wrong, and a way to build its text.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace opbridge {

/// Its message names the op or file, the cause and the way out.
class Error : public std::runtime_error {
 public:
  /// Paths, compilers and kernels may give any bytes. `what()` is whole and is UTF-8, as Python
  /// requires: U+FFFD stands for each NUL, and for what does not decode.
  [[gnu::visibility("default")]] explicit Error(std::string message);
};

template <class... Parts>
[[nodiscard]] std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <class Range>
[[nodiscard]] std::string join(const Range& items, const char* separator = ", ") {
  std::ostringstream out;
  const char* lead = "";
  for (const auto& item : items) {
    out << lead << item;
    lead = separator;
  }
  return std::move(out).str();
}

}  // namespace opbridge
