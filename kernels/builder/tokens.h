// Preprocessed C++ as words, literals and single marks, each with the place where it was written.
#pragma once

#include <string_view>
#include <vector>

namespace opbridge {

struct Token {
  /// A part of the text that was split, as `file` is.
  std::string_view text;
  std::string_view file;
  int line = 0;
  bool is_system = false;

  bool operator==(std::string_view other) const { return text == other; }
  [[nodiscard]] bool is_word() const;
};

/// Leaves out line markers and pragmas. An empty token stands at each end.
[[nodiscard]] std::vector<Token> tokens_of(std::string_view preprocessed);

}  // namespace opbridge
