// Picks an op's kernel for a device, dtypes and rank, and remembers the choice.
#pragma once

#include <atomic>
#include <optional>
#include <string>

#include "kernels/loader/module.h"
#include "kernels/signature/mangle.h"

namespace opbridge {

struct VariantKey {
  DTypeChoice dtypes{};
  /// The number of axes that the caller's `...` has.
  std::size_t leading_rank = 0;
  bool cuda = false;

  bool operator==(const VariantKey&) const = default;
};

struct Variant {
  Kernel kernel;
  /// The number of axes that the kernel takes for `...`: the caller's, or 1 to flatten them, or
  /// more than the caller's to put unit axes in front.
  std::size_t leading_rank = 0;
  /// Whether its name states no ranks. It then sees `[*]` with the caller's axes, not flattened.
  bool bare = false;
};

/// Safe from any thread.
class Variants {
 public:
  /// Keeps both. An op that Python defines has no module, and so no variants.
  Variants(const Module* module, const Signature& signature)
      : module_(module), signature_(signature) {}
  Variants(const Variants&) = delete;
  Variants& operator=(const Variants&) = delete;
  ~Variants();

  /// Null if the module has no such kernel. A repeated question builds no string and takes no lock.
  [[nodiscard]] const Variant* find(const VariantKey& key) const {
    for (const Entry* at = entries_.load(std::memory_order_acquire); at != nullptr; at = at->next) {
      if (at->key == key) return at->found();
    }
    return search_and_remember(key);
  }

  struct Listed {
    bool cuda;
    std::vector<MangledTensor> tensors;
  };

  /// All the module's kernels for this op.
  [[nodiscard]] std::vector<Listed> list() const;

  /// Says what `find` looked for, and what the module has.
  [[nodiscard]] std::string explain_miss(const VariantKey& key) const;

 private:
  struct Entry {
    VariantKey key;
    std::optional<Variant> variant;
    const Entry* next;

    [[nodiscard]] const Variant* found() const { return variant ? &*variant : nullptr; }
  };

  [[nodiscard]] bool serves(bool cuda) const {
    return module_ != nullptr && (!signature_.devices || (*signature_.devices)[cuda ? 1 : 0]);
  }
  [[nodiscard]] std::optional<Variant> search(const VariantKey& key) const;
  [[nodiscard]] const Variant* search_and_remember(const VariantKey& key) const;

  const Module* module_;
  const Signature& signature_;
  mutable std::atomic<const Entry*> entries_ = nullptr;
};

}  // namespace opbridge
