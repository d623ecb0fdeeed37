#include "graph/offload/backend.h"

#include <algorithm>

#include "graph/offload/native/native_backend.h"

namespace opbridge {
namespace {

/// The linker would drop a file of this static library that only registered itself.
std::vector<Backend>& registry() {
  static auto* const all = new std::vector<Backend>{native_backend()};
  return *all;
}

}  // namespace

bool register_backend(Backend backend) {
  std::vector<Backend>& all = registry();
  const auto place =
      std::ranges::upper_bound(all, backend.priority, std::greater<>(), &Backend::priority);
  all.insert(place, std::move(backend));
  return true;
}

std::span<const Backend> backends() { return registry(); }

}  // namespace opbridge
