#include "graph/offload/backend.h"

#include <algorithm>

#include "graph/offload/match/activations.h"
#include "graph/offload/native/native_backend.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// The linker would drop a file of this static library that only registered itself.
std::vector<Backend>& registry() {
  static auto* const all = new std::vector<Backend>{native_backend()};
  return *all;
}

}  // namespace

std::vector<std::string> with_epilogues(const std::string& root) {
  std::vector<std::string> names;
  for (const char* sums : {"", "_bias", "_add", "_bias_add"}) {
    names.push_back(root + sums);
    for (const std::string_view activation : activation_names()) {
      names.push_back(concat(root, sums, "_", activation));
    }
  }
  return names;
}

bool register_backend(Backend backend) {
  std::vector<Backend>& all = registry();
  const auto place =
      std::ranges::upper_bound(all, backend.priority, std::greater<>(), &Backend::priority);
  all.insert(place, std::move(backend));
  return true;
}

std::span<const Backend> backends() { return registry(); }

}  // namespace opbridge
