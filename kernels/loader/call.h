// The state around running kernels: device, stream, workspaces and error text.
#pragma once

#include <opbridge/abi.h>

#include <mutex>
#include <span>
#include <string>
#include <string_view>

#include "kernels/loader/host.h"
#include "kernels/loader/workspaces.h"

namespace opbridge {

/// Valid for as long as the Module that it came from.
struct Kernel {
  OpbridgeKernel function = nullptr;
  bool takes_context = false;
  /// What any other kernel gets in the context's place. Only an adapter for another ABI has one.
  void* closure = nullptr;
};

/// Whoever calls a kernel that has `dyn` outputs.
class OutputAllocator {
 public:
  /// As the context's `allocate_output`, but it throws on failure.
  virtual void allocate_output(DLTensor* output, std::span<const std::int64_t> sizes) = 0;

 protected:
  ~OutputAllocator() = default;
};

/// Stands in for the workspaces of a call that is being tested.
class WorkspaceAllocator {
 public:
  /// May be called from any thread. The memory outlives the call.
  virtual void* allocate_workspace(std::size_t bytes, DLDevice device) = 0;

 protected:
  ~WorkspaceAllocator() = default;
};

/// Selects a device for its lifetime, and runs any number of kernels there, one after another.
class KernelCall : private OpbridgeContext {
 public:
  /// Workspaces are freed with the call, unless the caller lends a set that outlives it.
  KernelCall(const Host& host, DLDevice device, Workspaces* workspaces = nullptr);
  KernelCall(const KernelCall&) = delete;
  KernelCall& operator=(const KernelCall&) = delete;
  ~KernelCall();

  /// False if the kernel failed; `take_error` then says why. Workspaces end either way.
  [[nodiscard]] bool run(const Kernel& kernel, OpbridgeValue* arguments, int* codes, int count) {
    OpbridgeValue result{};
    int result_code = kOpbridgeNull;
    void* context = kernel.takes_context ? static_cast<OpbridgeContext*>(this) : kernel.closure;
    status_ = kernel.function(arguments, codes, count, &result, &result_code, context);
    workspaces_.give_back_all();
    if (status_ == 0) error_.clear();
    return status_ == 0;
  }

  [[nodiscard]] std::string take_error();
  /// What the last kernel returned.
  [[nodiscard]] int status() const { return status_; }

  /// Without one, a kernel that sizes an output fails.
  void set_output_allocator(OutputAllocator* allocator) { output_allocator_ = allocator; }
  void set_workspace_allocator(WorkspaceAllocator* allocator) { workspace_allocator_ = allocator; }

  /// The innermost call that this thread is working for, or null. It is how services reach the call
  /// when the kernel's ABI has no context.
  [[nodiscard]] static KernelCall* current();

  /// The rest may be called from any thread that works for the kernel. The first error is kept.
  void report(std::string_view message) noexcept;

  /// Null, with the error reported, on failure.
  [[nodiscard]] void* workspace(std::size_t bytes) noexcept { return workspace(bytes, device_); }
  /// `device` is the call's own, or the CPU.
  [[nodiscard]] void* workspace(std::size_t bytes, DLDevice device) noexcept;

  /// Ends a workspace before the kernel does. False if `data` is not one.
  bool free_workspace(void* data) noexcept {
    return workspace_allocator_ != nullptr || workspaces_.give_back(data);
  }

  /// As the context's `parallel_for`.
  int run_ranges(std::int64_t count, std::int64_t grain, OpbridgeRangeBody body,
                 void* closure) noexcept;

  [[nodiscard]] const Host& host() const { return host_; }
  [[nodiscard]] DLDevice device() const { return device_; }
  using OpbridgeContext::stream;

  /// For a TVM kernel that leaves the number of its tasks to the host.
  bool prefers_one_task = false;

 private:
  static KernelCall& of(OpbridgeContext* context) { return *static_cast<KernelCall*>(context); }
  int size_output(DLTensor* output, const std::int64_t* sizes, int count) noexcept;

  const Host& host_;
  DLDevice device_;
  DLDevice previous_device_;
  KernelCall* outer_ = nullptr;
  OutputAllocator* output_allocator_ = nullptr;
  WorkspaceAllocator* workspace_allocator_ = nullptr;
  int status_ = 0;
  std::mutex mutex_;
  Workspaces own_workspaces_;
  Workspaces& workspaces_;
  std::string error_;
};

}  // namespace opbridge
