#include "kernels/builder/token_edits.h"

#include <algorithm>
#include <utility>

namespace opbridge {

void TokenEdits::insert_before(At at, std::string text) {
  edits_.push_back({at->text.data(), at->text.data(), std::move(text)});
}

void TokenEdits::insert_after(At at, std::string text) {
  edits_.push_back({at->end(), at->end(), std::move(text)});
}

void TokenEdits::erase(At first, At last) {
  for (At at = first; at <= last; ++at) edits_.push_back({at->text.data(), at->end(), " "});
}

std::string TokenEdits::applied_to(std::string_view text) {
  std::ranges::stable_sort(edits_, {},
                           [](const Edit& edit) { return std::pair(edit.begin, edit.end); });
  std::string result;
  const char* done = text.data();
  for (const Edit& edit : edits_) {
    if (edit.begin < done) continue;  // Erased twice.
    result.append(done, edit.begin).append(edit.text);
    done = edit.end;
  }
  return result.append(done, text.data() + text.size());
}

}  // namespace opbridge
