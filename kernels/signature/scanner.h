// Splits a signature into tokens, and points at the place where it went wrong.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kernels/base/error.h"
#include "kernels/signature/signature.h"

namespace opbridge {

/// Throws an Error that shows `text` with a caret under byte `position`.
[[noreturn]] void refuse_at(std::string_view op, std::string_view text, std::size_t position,
                            const std::string& problem);

class Scanner {
 public:
  /// Reads `signature.text`. Both it and the name, which errors start with, must not change.
  explicit Scanner(const Signature& signature) : op_(signature.name), text_(signature.text) {}

  /// Of the next token.
  [[nodiscard]] std::size_t position();
  [[nodiscard]] bool at_end() { return position() == text_.size(); }
  [[nodiscard]] std::string_view text_since(std::size_t start) const;

  /// Consumes the punctuation if it is next.
  bool accept(std::string_view token);
  void expect(std::string_view token);

  /// The next token if it is a name, or else empty.
  [[nodiscard]] std::string_view peek_name();
  std::string_view name(std::string_view what);
  /// Consumes the name if it is next.
  bool accept_name(std::string_view word) { return peek_name() == word && accept(word); }

  /// Consumes a number, `true` or `false` if one is next.
  std::optional<Literal> literal();

  /// Calls `item` for each of the comma-separated items before `closer`, and consumes that.
  template <class Item>
  void list(std::string_view closer, const Item& item) {
    while (!accept(closer)) {
      item();
      if (accept(closer)) return;
      if (!accept(",")) fail(position(), "expected ',' or '", closer, "'");
    }
  }

  /// Fails here unless there is room for one more than `count`.
  void limit(std::size_t count, std::size_t most, const char* what) {
    if (count >= most) fail(position(), "there are more than ", most, " ", what);
  }

  template <class... Parts>
  [[noreturn]] void fail(std::size_t position, const Parts&... parts) const {
    refuse_at(op_, text_, position, concat(parts...));
  }

 private:
  std::optional<Literal> number();

  std::string_view op_;
  std::string_view text_;
  std::size_t next_ = 0;
};

}  // namespace opbridge
