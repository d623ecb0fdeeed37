#include "kernels/loader/variants.h"

#include <algorithm>
#include <utility>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// Padding stops when `...` has this many axes.
constexpr std::size_t kMaxPaddedRank = 8;

const char* device_name(bool cuda) { return cuda ? "CUDA" : "CPU"; }

}  // namespace

Variants::~Variants() {
  for (const Entry* at = entries_; at != nullptr;) delete std::exchange(at, at->next);
}

std::optional<Variant> Variants::search(const VariantKey& key) const {
  std::vector<std::size_t> ranks{key.leading_rank, 1};
  for (std::size_t rank = key.leading_rank + 1; rank <= kMaxPaddedRank; ++rank) {
    ranks.push_back(rank);
  }
  for (const std::size_t rank : ranks) {
    if (const auto kernel = module_.find(mangle(signature_, key.cuda, key.dtypes, rank))) {
      return Variant{*kernel, rank};
    }
  }
  if (const auto kernel = module_.find(bare_name(signature_, key.cuda))) return Variant{*kernel, 1};
  return std::nullopt;
}

const Variant* Variants::search_and_remember(const VariantKey& key) const {
  const std::optional<Variant> variant = search(key);
  if (!variant) return nullptr;
  // Two threads may both add the same key, which does no harm.
  auto* entry = new Entry{key, *variant, entries_.load()};
  while (!entries_.compare_exchange_weak(entry->next, entry)) {
  }
  return &entry->variant;
}

std::vector<std::string> Variants::descriptions() const {
  std::vector<std::string> lines;
  for (const bool cuda : {false, true}) {
    const std::string bare = bare_name(signature_, cuda);
    for (const std::string& symbol : module_.kernel_names(bare)) {
      const std::string text = symbol == bare ? "any" : describe_symbol(signature_, cuda, symbol);
      if (!text.empty()) lines.push_back(concat(device_name(cuda), " ", text));
    }
  }
  return lines;
}

bool Variants::any() const { return !descriptions().empty(); }

std::string Variants::explain_miss(const VariantKey& key) const {
  const std::string symbol = mangle(signature_, key.cuda, key.dtypes, key.leading_rank);
  return concat("no ", device_name(key.cuda), " kernel for ",
                describe_symbol(signature_, key.cuda, symbol), ".\n  The module has:\n    ",
                join(descriptions(), "\n    "), "\n  Convert the inputs, or add the variant (",
                symbol, ") and rebuild.");
}

}  // namespace opbridge
