#include "graph/runtime/cuda_graphs.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {

/// What all the captures that replay on one stream share. They never overlap in time, so they can
/// use the same memory, cuBLAS's workspace included, which PyTorch keeps by the capturing stream.
struct CaptureLane {
  /// Held from copying a replay's inputs until its outputs are copied, and during a capture.
  std::mutex mutex;
  /// Never destroyed, since the framework may still know it.
  void* capture_stream = nullptr;
  std::unique_ptr<CapturePool> pool;
};

namespace {

std::shared_ptr<CaptureLane> lane_of(const CudaStream& stream) {
  static std::mutex mutex;
  static auto& lanes = *new std::map<std::pair<int, void*>, std::weak_ptr<CaptureLane>>;
  const std::scoped_lock lock(mutex);
  std::weak_ptr<CaptureLane>& known = lanes[{stream.device(), stream.handle()}];
  std::shared_ptr<CaptureLane> lane = known.lock();
  if (!lane) known = lane = std::make_shared<CaptureLane>();
  return lane;
}

[[noreturn]] void refuse_capture(const Plan& plan, const Plan::Step* step,
                                 std::string_view reason) {
  refuse(plan.name, ": ", step == nullptr ? "it" : "node " + in_quotes(step->name),
         " cannot be captured in a CUDA graph. Leave out cuda_graph. The cause: ",
         reason.substr(0, reason.find('\n')));
}

/// Knows which step is at fault, even one that spoils the capture without an error of its own.
class CaptureWatch final : public StepObserver {
 public:
  explicit CaptureWatch(const CudaStream& stream) : stream_(stream) {}

  void before(const Plan::Step& next) override { step = &next; }
  void after(const Plan::Step& /*step*/, std::span<const DLTensor> /*results*/) override {
    if (stream_.capture_status() != CudaDriver::kCapturing) refuse("it waits for the device");
    step = nullptr;
  }

  const Plan::Step* step = nullptr;

 private:
  const CudaStream& stream_;
};

void destroy_instance(void* instance) {
  const OutsideCapture outside;
  cuda_driver().destroy_instance.attempt(instance);
}

void destroy_graph(void* graph) { cuda_driver().destroy_graph.attempt(graph); }

using Owned = std::unique_ptr<void, void (*)(void*)>;

/// What `work` queues on the stream, as a graph that can be launched.
Owned record(const CudaStream& stream, const std::function<void()>& work) {
  const CudaDriver& driver = cuda_driver();
  void* graph = nullptr;
  driver.begin_capture(stream.handle(), CudaDriver::kThreadLocalCapture);
  try {
    work();
  } catch (...) {
    if (driver.end_capture.attempt(stream.handle(), &graph) == 0) destroy_graph(graph);
    throw;
  }
  driver.end_capture(stream.handle(), &graph);
  const Owned recorded(graph, destroy_graph);
  void* instance = nullptr;
  driver.instantiate(&instance, graph, 0);
  return {instance, destroy_instance};
}

Owned record_run(const Executor& executor, const CudaStream& stream,
                 std::span<const void* const> arguments, std::span<Buffer> outputs) {
  CaptureWatch watch(stream);
  try {
    return record(stream, [&] { executor.run(arguments, outputs, &watch); });
  } catch (const std::exception& error) {
    refuse_capture(executor.plan(), watch.step, error.what());
  }
}

}  // namespace

class CudaGraphs::Capture {
 public:
  Capture(const CudaGraphs& owner, std::shared_ptr<const Executor> executor,
          const CudaStream& stream, std::span<const void* const> arguments)
      : owner_(owner),
        executor_(std::move(executor)),
        stream_(stream),
        lane_(lane_of(stream)),
        weights_(arguments.begin() + owner.input_count_, arguments.end()),
        inputs_(arguments.begin(), arguments.begin() + owner.input_count_),
        copies_(inputs_.size()) {}

  /// An input that is written counts as a weight does. Copying it back would overwrite whatever
  /// lies in its gaps.
  [[nodiscard]] bool serves(const Executor& executor, const CudaStream& stream,
                            std::span<const void* const> arguments) const {
    if (&executor != executor_.get() || stream.handle() != stream_.handle()) return false;
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      const bool is_written = plan()[plan()[plan().arguments[at]].storage].is_written;
      if (is_written && inputs_[at] != arguments[at]) return false;
    }
    return std::ranges::equal(weights_, arguments.last(weights_.size()));
  }

  /// False if there is no capture that fits.
  bool replay(std::span<const void* const> arguments, std::span<Buffer> outputs) {
    const std::scoped_lock lock(lane_->mutex);
    if (!fits(arguments)) return false;
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (copies_[at].data == nullptr) continue;
      stream_.copy(copies_[at].data, arguments[at], bytes_of(plan().arguments[at]));
    }
    cuda_driver().launch_graph(instance_.get(), stream_.handle());
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      outputs[at] = allocate(plan().outputs[at]);
      stream_.copy(outputs[at].data, outputs_[at], bytes_of(plan().outputs[at]));
    }
    return true;
  }

  /// Follows a plain run on this thread, which has loaded the code and set up the libraries.
  void learn(std::span<const void* const> arguments) {
    const std::scoped_lock lock(lane_->mutex);
    if (!std::exchange(seen_, true) || fits(arguments)) return;
    instance_.reset();
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (!has_moved(at, arguments)) continue;
      copies_[at] = allocate(plan().arguments[at]);
      inputs_[at] = copies_[at].data;
    }
    if (!lane_->pool) {
      const OutsideCapture outside;
      cuda_driver().create_stream(&lane_->capture_stream, CudaDriver::kNonBlockingStream);
      lane_->pool.reset(owner_.open_pool_(stream_.device(), lane_->capture_stream));
    }
    lane_->pool->serve([&] { capture({stream_.device(), lane_->capture_stream}); });
  }

 private:
  [[nodiscard]] const Plan& plan() const { return executor_->plan(); }
  [[nodiscard]] std::size_t bytes_of(Plan::ValueId id) const { return spanned_bytes(plan()[id]); }

  [[nodiscard]] Buffer allocate(Plan::ValueId id) const {
    return allocate_aligned(owner_.host_, bytes_of(id), plan().alignment, plan().device);
  }

  [[nodiscard]] bool has_moved(std::size_t input, std::span<const void* const> arguments) const {
    return copies_[input].data == nullptr && inputs_[input] != arguments[input];
  }

  [[nodiscard]] bool fits(std::span<const void* const> arguments) const {
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (has_moved(at, arguments)) return false;
    }
    return instance_ != nullptr;
  }

  void capture(const CudaStream& stream) {
    std::vector<const void*> arguments = inputs_;
    arguments.insert(arguments.end(), weights_.begin(), weights_.end());
    // These go back to the pool at once. Each replay copies them out before another can start.
    std::vector<Buffer> outputs(plan().outputs.size());
    outputs_.resize(outputs.size());
    instance_ = record_run(*executor_, stream, arguments, outputs);
    std::ranges::transform(outputs, outputs_.begin(), &Buffer::data);
  }

  const CudaGraphs& owner_;
  std::shared_ptr<const Executor> executor_;
  CudaStream stream_;
  std::shared_ptr<CaptureLane> lane_;
  std::vector<const void*> weights_;

  /// The lane's mutex guards the rest.
  bool seen_ = false;
  /// Where the capture reads each input: the caller's memory, or the copy if there is one.
  std::vector<const void*> inputs_;
  std::vector<Buffer> copies_;
  std::vector<const void*> outputs_;
  Owned instance_{nullptr, nullptr};
};

std::shared_ptr<CudaGraphs::Capture> CudaGraphs::find(
    const std::shared_ptr<const Executor>& executor, const CudaStream& stream,
    std::span<const void* const> arguments) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(captures_, [&](const auto& capture) {
    return capture->serves(*executor, stream, arguments);
  });
  if (found != captures_.end()) {
    captures_.splice(captures_.begin(), captures_, found);
  } else {
    captures_.push_front(std::make_shared<Capture>(*this, executor, stream, arguments));
    if (captures_.size() > kMostCaptures) captures_.pop_back();
  }
  return captures_.front();
}

void CudaGraphs::run(const std::shared_ptr<const Executor>& executor,
                     std::span<const void* const> arguments, std::span<Buffer> outputs) {
  const Plan& plan = executor->plan();
  if (const Plan::Step* step = executor->first_cpu_step()) {
    refuse_capture(plan, step, "it uses memory on the CPU.");
  }
  const KernelCall on_device(host_, plan.device);
  const CudaStream stream(plan.device.device_id, on_device.stream);
  if (stream.capture_status() != CudaDriver::kNotCapturing) {
    return executor->run(arguments, outputs);
  }
  const std::shared_ptr<Capture> capture = find(executor, stream, arguments);
  if (capture->replay(arguments, outputs)) return;
  executor->run(arguments, outputs);
  capture->learn(arguments);
}

}  // namespace opbridge
