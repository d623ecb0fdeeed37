// Runs a Plan. Arguments are laid out once, so a run only binds pointers and calls kernels.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "graph/runtime/idle_list.h"
#include "graph/runtime/plan.h"
#include "kernels/loader/workspaces.h"

namespace opbridge {

/// The scratch memory of one run. It grows to fit the largest plan that has used it.
struct Arena {
  Buffer memory;
  std::size_t bytes = 0;
  Workspaces workspaces;
  std::unique_ptr<Arena> next_idle;
};

/// Holds as many CPU arenas as there have been runs at once. The plans of one graph share a pool,
/// so that its memory does not grow with the number of shapes seen.
using ArenaPool = IdleList<Arena>;

/// Watches one run, on the thread that makes it.
class StepObserver {
 public:
  virtual ~StepObserver() = default;
  virtual void before(const Plan::Step& step) = 0;
  /// Not called for a step that fails. `results` have strides, and last until this returns.
  virtual void after(const Plan::Step& step, std::span<const DLTensor> results) = 0;
};

/// Any number of threads may run one executor at once.
class Executor {
 public:
  /// Allocates nothing from `host`, which must outlive it. Throws Error if the plan is invalid.
  Executor(Plan plan, const Host& host,
           std::shared_ptr<ArenaPool> arenas = std::make_shared<ArenaPool>());
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;
  ~Executor();

  [[nodiscard]] const Plan& plan() const { return plan_; }

  /// In a plan for a GPU, the first step that uses memory on the CPU, or null. A CUDA graph could
  /// not replay it.
  [[nodiscard]] const Plan::Step* first_cpu_step() const;

  /// `arguments` points at the data of each of the plan's arguments, in that value's layout.
  /// Those that the plan writes are changed there, and must overlap no other.
  /// `outputs` receives fresh memory for each of its outputs. On the CPU, a warm run on aligned
  /// arguments allocates nothing else. Throws Error, naming the step, if a kernel fails.
  void run(std::span<const void* const> arguments, std::span<Buffer> outputs,
           StepObserver* observer = nullptr) const;

 private:
  struct Layout;
  struct Frame;
  class Run;

  Plan plan_;
  const Host& host_;
  std::unique_ptr<const Layout> layout_;
  std::shared_ptr<ArenaPool> arenas_;
  mutable IdleList<Frame> frames_;
};

}  // namespace opbridge
