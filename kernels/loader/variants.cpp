#include "kernels/loader/variants.h"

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
  if (!serves(key.cuda)) return std::nullopt;
  std::vector<std::size_t> ranks{key.leading_rank, 1};
  for (std::size_t rank = key.leading_rank + 1; rank <= kMaxPaddedRank; ++rank) {
    ranks.push_back(rank);
  }
  for (const std::size_t rank : ranks) {
    if (const auto kernel = module_->find(mangle(signature_, key.cuda, key.dtypes, rank))) {
      return Variant{*kernel, rank};
    }
  }
  if (const auto kernel = module_->find(bare_name(signature_, key.cuda))) {
    return Variant{*kernel, 1, true};
  }
  return std::nullopt;
}

const Variant* Variants::search_and_remember(const VariantKey& key) const {
  // Two threads may both add the same key, which does no harm.
  auto* entry = new Entry{key, search(key), entries_.load()};
  while (!entries_.compare_exchange_weak(entry->next, entry)) {
  }
  return entry->found();
}

std::vector<Variants::Listed> Variants::list() const {
  std::vector<Listed> all;
  for (const bool cuda : {false, true}) {
    if (!serves(cuda)) continue;
    for (const std::string& symbol : module_->kernel_names(bare_name(signature_, cuda))) {
      if (auto tensors = demangle(signature_, cuda, symbol))
        all.push_back({cuda, *std::move(tensors)});
    }
  }
  return all;
}

std::string Variants::explain_miss(const VariantKey& key) const {
  if (module_ == nullptr) {
    return concat("no ", device_name(key.cuda), " kernel. Move the inputs, add a kernel for that ",
                  "device, or give the op a formula.");
  }
  const std::string symbol = mangle(signature_, key.cuda, key.dtypes, key.leading_rank);
  std::string text =
      concat("no ", device_name(key.cuda), " kernel for ",
             describe(demangle(signature_, key.cuda, symbol).value()), ".\n  The module has:");
  for (const auto& [cuda, tensors] : list())
    text += concat("\n    ", device_name(cuda), " ", describe(tensors));
  return concat(text, "\n  Convert the inputs, or add the variant (", symbol, ") and rebuild.");
}

}  // namespace opbridge
