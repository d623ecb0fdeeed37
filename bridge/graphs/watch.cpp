#include "bridge/graphs/watch.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>
#include <optional>
#include <utility>

#include "bridge/host/convert.h"

namespace opbridge {
namespace {

/// Measures on the clock of the device that the work is queued on.
class Stopwatch {
 public:
  explicit Stopwatch(bool on_gpu) : on_gpu_(on_gpu) {}

  void start() {
    if (on_gpu_) begin_->record(stream());
    start_ = Clock::now();
  }

  double seconds() {
    if (!on_gpu_) return std::chrono::duration<double>(Clock::now() - start_).count();
    end_->record(stream());
    end_->synchronize();
    return begin_->elapsedTime(*end_) / 1000;
  }

 private:
  using Clock = std::chrono::steady_clock;

  static c10::Stream stream() {
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    return cuda.getStream(cuda.getDevice());
  }

  static std::optional<c10::Event> event_if(bool wanted) {
    if (!wanted) return std::nullopt;
    return c10::Event(c10::kCUDA, c10::EventFlag::BACKEND_DEFAULT);
  }

  bool on_gpu_;
  Clock::time_point start_;
  std::optional<c10::Event> begin_ = event_if(on_gpu_);
  std::optional<c10::Event> end_ = event_if(on_gpu_);
};

class Watcher final : public StepObserver {
 public:
  Watcher(bool on_gpu, bool copy_results, const StepWatcher& watch)
      : stopwatch_(on_gpu), copy_results_(copy_results), watch_(watch) {}

  void before(const Plan::Step& /*step*/) override { stopwatch_.start(); }

  void after(const Plan::Step& step, std::span<const DLTensor> results) override {
    const double seconds = stopwatch_.seconds();
    std::vector<at::Tensor> copies;
    for (const DLTensor& result : results.first(copy_results_ ? results.size() : 0)) {
      const auto rank = static_cast<std::size_t>(result.ndim);
      const auto options = at::TensorOptions(to_torch(from_dlpack(result.dtype).value()))
                               .device(to_torch(result.device));
      copies.push_back(at::for_blob(result.data, {result.shape, rank})
                           .strides(c10::IntArrayRef(result.strides, rank))
                           .options(options)
                           .target_device(options.device())
                           .make_tensor()
                           .clone());
    }
    watch_({step.name, step.op.empty() ? step.name : step.op, step.modules}, seconds,
           std::move(copies));
  }

 private:
  Stopwatch stopwatch_;
  bool copy_results_;
  const StepWatcher& watch_;
};

}  // namespace

void watch_program(const Program& program, at::TensorList arguments, bool copy_results,
                   const StepWatcher& watch) {
  std::vector<at::Tensor> resolved;
  for (const at::Tensor& tensor : arguments)
    resolved.push_back(tensor.resolve_conj().resolve_neg());
  for (const std::size_t at : program.interface().writes)
    resolved.at(at) = resolved[at].detach().clone();
  Watcher watcher(program.interface().device.device_type != kDLCPU, copy_results, watch);
  run_observed(program, borrow(resolved), watcher);
}

}  // namespace opbridge
