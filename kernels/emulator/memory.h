// The memory that device code may use, and the checks on each access to it.
#pragma once

#include <array>
#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/emulator/races.h"

namespace opbridge::emulator {

/// The byte that fills memory which nobody has written. In every float it makes NaN, and then,
/// since a maximum would ignore that, a huge number of each sign.
constexpr int poison_for(std::uint64_t earlier_uses) {
  return std::array{0xFF, 0x7B, 0xFB}[earlier_uses % 3];
}

inline std::size_t offset_from(const void* begin, const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(begin);
}

inline bool is_within(const void* address, std::size_t bytes, const void* begin, std::size_t size) {
  const std::size_t offset = offset_from(begin, address);
  return offset < size && bytes <= size - offset;
}

struct Region {
  enum class Kind { kInput, kGlobal, kVariable, kConstant, kShared };

  Region(Kind kind, std::string name, const void* data, std::size_t bytes);

  [[nodiscard]] std::size_t offset_of(const void* address) const {
    return offset_from(begin, address);
  }
  [[nodiscard]] bool holds(const void* address, std::size_t count) const {
    return is_within(address, count, begin, bytes);
  }
  [[nodiscard]] bool allows(const void* address, std::size_t count, bool is_written) const {
    return holds(address, count) && !(is_written && kind == Kind::kInput);
  }
  [[nodiscard]] bool is_symbol() const {
    return kind == Kind::kVariable || kind == Kind::kConstant;
  }

  Kind kind;
  std::string name;
  const void* begin;
  std::size_t bytes;
  History history;
  /// The launch and the block that last used it, if it is shared.
  std::uint64_t launch = 0;
  std::uint64_t block = 0;
  std::shared_ptr<void> owner;
};

class Memory {
 public:
  Memory();

  /// Until `end_call`.
  void lend(Region::Kind kind, std::string name, const void* data, std::size_t bytes);
  void end_call();

  /// Poisoned, until `release`, which gives false for any other address.
  void* allocate(Region::Kind kind, std::string name, std::size_t bytes, std::size_t alignment);
  bool release(void* data);

  [[nodiscard]] void* dynamic_shared() const { return dynamic_.owner.get(); }

  /// Static shared memory is counted as it is first used, since nvcc drops what is not.
  void start_launch(std::size_t dynamic_bytes, std::size_t most_shared_bytes, int poison);
  void end_block();
  void end_launch(int next_poison);

  /// With both a fence and a signal, which is a volatile or atomic access, a kernel orders its own
  /// accesses in a way that the clock cannot follow.
  void note_fence() { has_fence_ = true; }
  void note_signal() { has_signal_ = true; }

  /// Throws Fault unless the running thread may make this access.
  void check(const Clock& clock, Access access, const void* address, std::size_t bytes);
  /// Threads may all write one value to a place, so a write races only if it changes something.
  /// This throws if the last one did. Call it before the next write, and before a switch of
  /// threads.
  void settle(const Clock& clock);

  /// A tensor, a workspace or an allocation, or else null.
  [[nodiscard]] Region* find_global(const void* address, std::size_t bytes, bool is_written);
  /// Why an access that no region allows is wrong, as "4 bytes at ...".
  [[nodiscard]] std::string explain_stray(const void* address, std::size_t bytes);

 private:
  struct Race {
    const Region* region;
    const void* address;
    Rival rival;
  };

  Region* find(const void* address, std::size_t bytes, bool is_written);
  Region* search(const void* address, std::size_t bytes, bool is_written);
  void use_shared(const Clock& clock, Region& region);
  [[noreturn]] static void refuse_race(const Clock& clock, Access access, const Race& race);

  std::list<Region> lent_;
  std::map<const void*, Region> allocated_;
  Region dynamic_;
  std::array<Region*, 8> recent_{};
  unsigned replaced_ = 0;

  std::vector<Region*> used_in_block_;
  std::vector<Region*> used_in_launch_;
  int poison_ = 0;
  std::size_t shared_bytes_ = 0;
  std::size_t most_shared_bytes_ = 0;

  bool has_fence_ = false;
  bool has_signal_ = false;
  std::optional<Race> suspect_;
  std::string overwritten_;
};

[[nodiscard]] const char* verb_of(Access access);

}  // namespace opbridge::emulator
