// Watches what a kernel does to memory, while opbridge.testing asks for it.
//
// The kernel gets a replica of each tensor, between two guard bands. Afterwards every byte that it
// had no right to must be as it was, and no element of an output may be.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "bridge/ops/slot.h"

namespace opbridge {

class Audit final : public WorkspaceAllocator {
 public:
  /// For the whole process, since a backward may run on another thread.
  [[nodiscard]] static bool is_on() { return requests.load(std::memory_order_relaxed) != 0; }
  static inline std::atomic<std::int64_t> requests = 0;

  /// Points the view of a slot that was just presented at a replica.
  void watch(Slot& slot, bool is_output);

  /// Between guard bands too. It starts as NaN.
  void* allocate_workspace(std::size_t bytes, DLDevice device) override;

  /// The tensor whose storage holds the slot's replica.
  [[nodiscard]] const at::Tensor& memory_of(const Slot& slot) const {
    return replicas_.at(&slot).bytes;
  }

  /// Throws Error, starting with `op`, for a fault. Otherwise copies the writes back.
  void finish(const std::string& op) const;

 private:
  struct Replica {
    const Parameter* parameter;
    bool written;
    bool poisoned;
    /// The kernel's tensor and its replica, with a last axis of bytes.
    at::Tensor original;
    at::Tensor elements;
    /// All of the replica's memory, and a copy of it from before the call.
    at::Tensor bytes;
    at::Tensor before;
  };

  struct Workspace {
    at::Tensor memory;
    /// The part of it that the kernel may write.
    at::Tensor given;
  };

  static void check(const std::string& op, const Replica& replica);
  static void check(const std::string& op, const Workspace& workspace);

  std::map<const Slot*, Replica> replicas_;
  std::mutex mutex_;
  std::vector<Workspace> workspaces_;
};

}  // namespace opbridge
