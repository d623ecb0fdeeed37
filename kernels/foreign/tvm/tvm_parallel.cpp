#include "kernels/foreign/tvm/tvm_parallel.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "kernels/base/error.h"
#include "kernels/loader/call.h"

namespace opbridge {
namespace {

/// The threads that came in time to run one launch together. A host does not promise to run its
/// ranges at once, so the number of tasks is settled by counting the threads that turn up.
class Team {
 public:
  Team(int invited, std::chrono::microseconds patience) : invited_(invited), patience_(patience) {}

  /// The caller's task, or nothing if the team set off without it.
  std::optional<int> join() {
    std::unique_lock lock(mutex_);
    if (closed_) return std::nullopt;
    const int task = group.task_count++;
    if (group.task_count < invited_) changed_.wait_for(lock, patience_, [&] { return closed_; });
    if (!closed_) working_ = group.task_count;
    closed_ = true;
    changed_.notify_all();
    return task;
  }

  void wait_for_all() {
    std::unique_lock lock(mutex_);
    const std::uint64_t round = round_;
    ++waiting_;
    release_if_complete();
    changed_.wait(lock, [&] { return round_ != round; });
  }

  /// A task that fails skips its barriers, and the others must not wait for it.
  void leave() {
    const std::scoped_lock lock(mutex_);
    --working_;
    release_if_complete();
  }

  TvmTaskGroup group{this, 0};

 private:
  void release_if_complete() {
    if (waiting_ < working_) return;
    waiting_ = 0;
    ++round_;
    changed_.notify_all();
  }

  int invited_;
  std::chrono::microseconds patience_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool closed_ = false;
  int working_ = 0;
  int waiting_ = 0;
  std::uint64_t round_ = 0;
};

template <class Body>
int run_each(KernelCall& call, int count, Body body) {
  const OpbridgeRangeBody run = [](void* erased, std::int64_t begin, std::int64_t end) {
    int status = 0;
    for (auto at = begin; at < end && status == 0; ++at) {
      status = (*static_cast<Body*>(erased))(static_cast<int>(at));
    }
    return status;
  };
  return count == 1 ? body(0) : call.run_ranges(count, 1, run, &body);
}

}  // namespace

int tvm_launch(TvmTask task, void* data, int task_count) noexcept {
  KernelCall* call = KernelCall::current();
  if (call == nullptr) return -1;
  if (task_count <= 0) task_count = call->prefers_one_task ? 1 : call->host().thread_count();
  TvmTaskGroup group{nullptr, task_count};
  return run_each(*call, group.task_count, [&](int at) { return task(at, &group, data); });
}

int tvm_launch_together(TvmTask task, void* data, int task_count) noexcept {
  using std::chrono_literals::operator""ms;
  KernelCall* call = KernelCall::current();
  if (call == nullptr) return -1;
  const bool exact = task_count > 0;
  const auto too_few = [&](int threads) {
    call->report(concat("it needs ", task_count, " threads at once for its barrier, but got ",
                        threads, ". Raise torch.set_num_threads."));
    return -1;
  };
  const int threads = call->host().thread_count();
  if (task_count > threads) return too_few(threads);
  const int invited = exact ? task_count : threads;
  Team team(invited, exact ? 5000ms : 1ms);
  return run_each(*call, invited, [&](int /*range*/) {
    const std::optional<int> mine = team.join();
    if (!mine) return 0;
    const bool short_handed = exact && team.group.task_count != task_count;
    const int status =
        short_handed ? too_few(team.group.task_count) : task(*mine, &team.group, data);
    team.leave();
    return status;
  });
}

int tvm_barrier(int /*task*/, TvmTaskGroup* group) noexcept {
  static_cast<Team*>(group->sync_handle)->wait_for_all();
  return 0;
}

}  // namespace opbridge
