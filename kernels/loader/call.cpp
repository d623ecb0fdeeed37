#include "kernels/loader/call.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

thread_local KernelCall* current_call = nullptr;

}  // namespace

KernelCall::KernelCall(const Host& host, DLDevice device, Workspaces* workspaces)
    : OpbridgeContext{
          .size = sizeof(OpbridgeContext),
          .stream = device.device_type == kDLCPU ? nullptr : host.current_stream(device),
          .thread_count = [](OpbridgeContext* self) { return of(self).host_.thread_count(); },
          .parallel_for =
              [](OpbridgeContext* self, std::int64_t count, std::int64_t grain,
                 OpbridgeRangeBody body,
                 void* closure) { return of(self).run_ranges(count, grain, body, closure); },
          .allocate_workspace = [](OpbridgeContext* self,
                                   std::size_t bytes) { return of(self).workspace(bytes); },
          .set_error =
              [](OpbridgeContext* self, const char* message) {
                of(self).report(message == nullptr ? "" : message);
              },
          .allocate_output = [](OpbridgeContext* self, DLTensor* output, const std::int64_t* sizes,
                                int count) { return of(self).size_output(output, sizes, count); },
      },
      host_(host),
      device_(device),
      previous_device_(device.device_type == kDLCPU ? device : host.exchange_device(device)),
      outer_(std::exchange(current_call, this)),
      workspaces_(workspaces == nullptr ? own_workspaces_ : *workspaces) {}

KernelCall::~KernelCall() {
  current_call = outer_;
  if (previous_device_.device_id != device_.device_id) host_.restore_device(previous_device_);
}

KernelCall* KernelCall::current() { return current_call; }

std::string KernelCall::take_error() {
  if (error_.empty()) return concat("it returned ", status_, " and gave no reason");
  return std::exchange(error_, {});
}

void KernelCall::report(std::string_view message) noexcept {
  const std::scoped_lock lock(mutex_);
  if (error_.empty()) error_ = message;
}

void* KernelCall::workspace(std::size_t bytes, DLDevice device) noexcept {
  try {
    if (workspace_allocator_ != nullptr)
      return workspace_allocator_->allocate_workspace(bytes, device);
    return workspaces_.take(host_, bytes, device);
  } catch (const std::exception& error) {
    report(concat("cannot allocate a workspace of ", bytes, " bytes: ", error.what()));
    return nullptr;
  }
}

int KernelCall::size_output(DLTensor* output, const std::int64_t* sizes, int count) noexcept {
  try {
    if (output_allocator_ == nullptr) refuse("it sizes an output, which only an op can do");
    output_allocator_->allocate_output(output, {sizes, static_cast<std::size_t>(count)});
    return 0;
  } catch (const std::exception& error) {
    report(error.what());
    return -1;
  }
}

int KernelCall::run_ranges(std::int64_t count, std::int64_t grain, OpbridgeRangeBody body,
                           void* closure) noexcept {
  struct Job {
    KernelCall* call;
    OpbridgeRangeBody body;
    void* closure;
    std::atomic<int> status = 0;
  } job{this, body, closure};
  const Host::RangeBody run_one = [](void* erased, std::int64_t begin, std::int64_t end) {
    Job& self = *static_cast<Job*>(erased);
    KernelCall* const outer = std::exchange(current_call, self.call);
    if (const int status = self.body(self.closure, begin, end); status != 0) self.status = status;
    current_call = outer;
  };
  if (count > 0) host_.parallel_for(count, std::max<std::int64_t>(grain, 1), run_one, &job);
  return job.status;
}

}  // namespace opbridge
