#include "graph/bundle/binary.h"

#include <algorithm>

#include "graph/bundle/limits.h"

namespace opbridge {

void BinaryReader::advance(std::uint64_t bytes, const char* what) {
  field_ = position_;
  if (bytes > remaining()) {
    fail(what, " needs ", bytes, " bytes, but ", remaining(),
         " remain. The file is cut short or damaged. Copy or write it again.");
  }
  position_ += bytes;
}

void BinaryReader::read(void* destination, std::size_t bytes, const char* what) {
  constexpr std::size_t kWindow = 4096;
  advance(bytes, what);
  if (position_ > window_start_ + window_.size()) {
    window_start_ = field_;
    window_.resize(std::max(bytes, std::min(kWindow, source_.size() - field_)));
    source_.read(field_, window_.data(), window_.size());
  }
  window_.copy(static_cast<char*>(destination), bytes, field_ - window_start_);
}

std::size_t BinaryReader::count(std::size_t item_bytes, const char* what) {
  const auto items = number(what);
  if (items > remaining() / item_bytes) {
    fail(what, " has ", items, " items, but only ", remaining(),
         " bytes remain. The file is cut short or damaged. Copy or write it again.");
  }
  if (items > limits::kListItems) {
    fail(what, " has ", items, " items, and the limit is ", limits::kListItems, ".");
  }
  return items;
}

std::string BinaryReader::name(const char* what) {
  const auto bytes = number(what);
  if (bytes > limits::kNameBytes) {
    fail(what, " is ", bytes, " bytes long, and the limit is ", limits::kNameBytes,
         ". The file may be damaged.");
  }
  std::string text(bytes, '\0');
  read(text.data(), bytes, what);
  return text;
}

std::vector<std::string> BinaryReader::names(const char* what) {
  std::vector<std::string> list;
  for (std::size_t left = count(sizeof(std::uint64_t), what); left != 0; --left) {
    list.push_back(name(what));
  }
  return list;
}

Source BinaryReader::skip(std::uint64_t bytes, const char* what) {
  advance(bytes, what);
  return source_.slice(field_, bytes);
}

void BinaryReader::expect_end() const {
  if (remaining() == 0) return;
  refuse(source_.name(), ": at byte ", source_.start() + position_, ": the data ends here, but ",
         remaining(), " more bytes follow. The file is damaged. Copy or write it again.");
}

void BinaryWriter::string(std::string_view text) {
  number(text.size());
  copy(text);
}

void BinaryWriter::copy(std::string_view bytes) {
  if (pieces_.empty() || !pieces_.back().borrowed.empty()) pieces_.emplace_back();
  pieces_.back().owned += bytes;
}

void BinaryWriter::borrow(std::string_view bytes) { pieces_.push_back({{}, bytes}); }

std::vector<std::string_view> BinaryWriter::pieces() const {
  std::vector<std::string_view> views;
  views.reserve(pieces_.size());
  for (const Piece& piece : pieces_) {
    views.push_back(piece.borrowed.empty() ? piece.owned : piece.borrowed);
  }
  return views;
}

std::string BinaryWriter::joined() const {
  std::string bytes;
  for (const std::string_view piece : pieces()) bytes += piece;
  return bytes;
}

}  // namespace opbridge
