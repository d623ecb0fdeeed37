// TVM's parallel launch and barrier, on the host's threads.
#pragma once

#include <cstdint>

namespace opbridge {

/// The layout is TVM's.
struct TvmTaskGroup {
  void* sync_handle;
  std::int32_t task_count;
};

using TvmTask = int (*)(int task, TvmTaskGroup* group, void* data);

/// A `task_count` of 0 lets us choose. Tasks may run one after another, so they must not wait.
int tvm_launch(TvmTask task, void* data, int task_count) noexcept;

/// For libraries that use the barrier: each task has a thread of its own.
int tvm_launch_together(TvmTask task, void* data, int task_count) noexcept;

int tvm_barrier(int task, TvmTaskGroup* group) noexcept;

}  // namespace opbridge
