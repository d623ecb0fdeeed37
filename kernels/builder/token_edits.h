// Changes to a text, given by its tokens. No line break is added or lost.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels/builder/tokens.h"

namespace opbridge {

class TokenEdits {
 public:
  void insert_before(At at, std::string text);
  void insert_after(At at, std::string text);
  void erase(At first, At last);

  /// `text` is what the tokens are parts of.
  [[nodiscard]] std::string applied_to(std::string_view text);

 private:
  struct Edit {
    const char* begin;
    const char* end;
    std::string text;
  };

  std::vector<Edit> edits_;
};

}  // namespace opbridge
