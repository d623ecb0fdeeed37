#include "kernels/builder/tokens.h"

#include <algorithm>
#include <charconv>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// The preprocessor spells letters beyond ASCII in UTF-8, or as \U and their number.
bool is_letter(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '$' || c == '\\' ||
         static_cast<unsigned char>(c) >= 0x80;
}

std::size_t quoted_length(std::string_view text) {
  std::size_t at = 1;
  while (at < text.size() && text[at] != text[0]) at += text[at] == '\\' ? 2 : 1;
  return at + 1;
}

/// Of the word or number at the start, and of the raw string that it opens, if it does.
std::size_t word_length(std::string_view text) {
  const auto belongs = [&](char c) {
    return is_letter(c) || is_digit(c) || (is_digit(text[0]) && (c == '\'' || c == '.'));
  };
  const auto length =
      static_cast<std::size_t>(std::ranges::find_if_not(text, belongs) - text.begin());
  if (!text.substr(length - 1).starts_with("R\"")) return length;
  const std::string_view tag = text.substr(length + 1, text.find('(') - length - 1);
  return std::min(text.find(concat(")", tag, "\""), length), text.size()) + tag.size() + 2;
}

std::size_t token_length(std::string_view text) {
  if (text[0] == '"' || text[0] == '\'') return quoted_length(text);
  if (is_letter(text[0]) || is_digit(text[0])) return word_length(text);
  return text.starts_with("::") || text.starts_with("->") ? 2 : 1;
}

/// A marker is `# 12 "file" 1 3`, where 3 means a system header. It gives the next line's number.
void follow_marker(std::string_view line, Token& place) {
  const std::size_t open = line.find('"');
  if (open == std::string_view::npos || !line.starts_with("# ") || !is_digit(line[2])) return;
  const std::size_t close = line.rfind('"');
  std::from_chars(line.data() + 2, line.data() + open, place.line);
  --place.line;
  place.file = line.substr(open + 1, close - open - 1);
  place.is_system = line.find('3', close) != std::string_view::npos;
}

int nesting(At at) { return is_any(*at, {"(", "[", "{"}) - is_any(*at, {")", "]", "}"}); }

}  // namespace

bool Token::is_word() const { return !text.empty() && is_letter(text[0]) && text.back() != '"'; }

std::vector<Token> tokens_of(std::string_view preprocessed) {
  Token next{preprocessed.substr(0, 0)};
  std::vector<Token> tokens{next};
  for (std::string_view rest = preprocessed; !rest.empty(); rest.remove_prefix(next.text.size())) {
    next.text = rest.substr(0, rest[0] == '#' ? rest.find('\n') : token_length(rest));
    if (rest[0] == '#') {
      follow_marker(next.text, next);
    } else if (static_cast<unsigned char>(rest[0]) > ' ') {
      tokens.push_back(next);
    }
    next.line += static_cast<int>(std::ranges::count(next.text, '\n'));
  }
  next.text = preprocessed.substr(preprocessed.size());
  tokens.push_back(next);
  return tokens;
}

void refuse_at(At at, std::string_view reason) { refuse(at->file, ":", at->line, ": ", reason); }

bool is_any(const Token& token, std::initializer_list<std::string_view> texts) {
  return std::ranges::find(texts, token.text) != texts.end();
}

At partner(At from) {
  const int direction = nesting(from);
  At at = from;
  for (int depth = direction; depth != 0; depth += nesting(at)) {
    at += direction;
    if (at->text.empty()) refuse_at(from, concat("this '", from->text, "' has no partner."));
  }
  return at;
}

At find_outside(At from, std::initializer_list<std::string_view> texts) {
  At at = from;
  for (; !is_any(*at, texts); at = partner(at) + 1) {
    if (at->text.empty() || nesting(at) < 0) refuse_at(from, "what starts here does not end.");
  }
  return at;
}

At start_of_statement(At at) {
  while (!is_any(at[-1], {";", "{", "}", ""})) --at;
  return at;
}

At before_template_arguments(At last) {
  if (*last != ">") return last;
  At at = last - 1;
  for (int depth = 1; depth > 0; at = partner(at) - 1) {
    if (at->text.empty() || nesting(at) > 0) refuse_at(last, "this '>' has no partner.");
    depth += (*at == ">") - (*at == "<");
  }
  return at;
}

std::string copy_between(At open, At close) {
  std::string text;
  for (At at = open + 1; at < close; ++at) {
    (text += at[-1].end() == at->text.data() ? "" : " ") += at->text;
  }
  return text;
}

}  // namespace opbridge
