#include "kernels/signature/scanner.h"

#include <algorithm>
#include <charconv>

namespace opbridge {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_name_character(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

}  // namespace

bool is_identifier(std::string_view text) {
  return !text.empty() && !is_digit(text[0]) &&
         std::all_of(text.begin(), text.end(), is_name_character);
}

void refuse_at(std::string_view op, std::string_view text, std::size_t position,
               const std::string& problem) {
  refuse(op, ": bad signature: ", problem, ".\n  ", text, "\n  ", std::string(position, ' '), "^");
}

std::size_t Scanner::position() {
  while (next_ < text_.size() && text_[next_] == ' ') ++next_;
  return next_;
}

std::string_view Scanner::text_since(std::size_t start) const {
  const std::string_view text = text_.substr(start, next_ - start);
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

bool Scanner::accept(std::string_view token) {
  if (!text_.substr(position()).starts_with(token)) return false;
  next_ += token.size();
  return true;
}

void Scanner::expect(std::string_view token) {
  if (!accept(token)) fail(position(), "expected '", token, "'");
}

std::string_view Scanner::peek_name() {
  const std::string_view rest = text_.substr(position());
  const std::string_view word(rest.begin(),
                              std::find_if_not(rest.begin(), rest.end(), is_name_character));
  return is_identifier(word) ? word : std::string_view();
}

std::string_view Scanner::name(std::string_view what) {
  const std::string_view word = peek_name();
  if (word.empty()) fail(position(), "expected ", what);
  next_ += word.size();
  return word;
}

std::optional<Literal> Scanner::literal() {
  const std::string_view word = peek_name();
  if (word.empty()) return number();
  const bool is_true = word == "true" || word == "True";
  if (!is_true && word != "false" && word != "False") return std::nullopt;
  next_ += word.size();
  return is_true;
}

std::optional<Literal> Scanner::number() {
  const char* first = text_.data() + position();
  const char* last = text_.data() + text_.size();
  const char* digits = first != last && *first == '-' ? first + 1 : first;
  if (digits == last || (!is_digit(*digits) && *digits != '.')) return std::nullopt;

  std::int64_t integer = 0;
  double real = 0;
  const auto as_integer = std::from_chars(first, last, integer);
  const auto as_real = std::from_chars(first, last, real);
  if (as_real.ptr == first) return std::nullopt;
  const bool is_integer = as_integer.ptr == as_real.ptr;
  if ((is_integer ? as_integer : as_real).ec != std::errc()) fail(next_, "the number is too large");
  next_ = static_cast<std::size_t>(as_real.ptr - text_.data());
  return is_integer ? Literal(integer) : Literal(real);
}

}  // namespace opbridge
