// Preprocessed C++ as words, literals and single marks, each with the place where it was written.
#pragma once

#include <initializer_list>
#include <string>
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
  [[nodiscard]] const char* end() const { return text.data() + text.size(); }
};

/// Leaves out line markers and pragmas. An empty token stands at each end.
[[nodiscard]] std::vector<Token> tokens_of(std::string_view preprocessed);

/// A place among those tokens. What follows throws Error, with the file and line, if brackets do
/// not match.
using At = const Token*;

[[noreturn]] void refuse_at(At at, std::string_view reason);
[[nodiscard]] bool is_any(const Token& token, std::initializer_list<std::string_view> texts);

/// The bracket at the other end of this one. Any other token is its own.
[[nodiscard]] At partner(At from);
/// The first of `texts` from `from` on, outside any brackets that open there.
[[nodiscard]] At find_outside(At from, std::initializer_list<std::string_view> texts);
[[nodiscard]] At start_of_statement(At at);
/// From the end of `name` or of `name<...>`, to the name.
[[nodiscard]] At before_template_arguments(At last);
/// On one line.
[[nodiscard]] std::string copy_between(At open, At close);

}  // namespace opbridge
