#include "graph/runtime/cuda_graphs.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "graph/runtime/capture_attempt.h"
#include "graph/runtime/capture_lane.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {

namespace {

/// A capture may fail for want of memory that is only cached, or because another thread happened
/// to synchronise the device. One that fails this often in a row has a node to blame.
constexpr int kCaptureAttempts = 3;
/// No library chooses its kernel by a wider alignment than this.
constexpr std::size_t kTellingAlignment = 256;

[[noreturn]] void refuse_capture(const Plan& plan, const Plan::Step* step,
                                 std::string_view reason) {
  refuse(plan.name, ": ", step == nullptr ? "it" : "node " + in_quotes(step->name),
         " cannot be captured in a CUDA graph. Leave out cuda_graph. The cause: ",
         reason.substr(0, reason.find('\n')));
}

}  // namespace

class CudaGraphs::Capture {
 public:
  Capture(const CudaGraphs& owner, std::shared_ptr<const Executor> executor,
          const CudaStream& stream, std::span<const void* const> arguments)
      : owner_(owner),
        executor_(std::move(executor)),
        stream_(stream),
        lane_(CaptureLane::of(stream)),
        weights_(arguments.begin() + owner.input_count_, arguments.end()),
        inputs_(arguments.begin(), arguments.begin() + owner.input_count_),
        is_copied_(inputs_.size()) {}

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
    const std::scoped_lock lock(lane_.mutex);
    if (!fits(arguments)) return false;
    for (std::size_t at = 0; at < outputs.size(); ++at) outputs[at] = allocate(plan().outputs[at]);
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (!is_copied_[at]) continue;
      stream_.copy(const_cast<void*>(inputs_[at]), arguments[at], bytes_of(plan().arguments[at]));
    }
    cuda_driver().launch_graph(instance_.get(), stream_.handle());
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      stream_.copy(outputs[at].data, outputs_[at], bytes_of(plan().outputs[at]));
    }
    cuda_driver().record_event(pool_->last_use, stream_.handle());
    return true;
  }

  /// Follows a plain run on this thread, which has loaded the code and set up the libraries.
  void learn(std::span<const void* const> arguments) {
    const std::scoped_lock lock(lane_.mutex);
    if (!std::exchange(seen_, true) || fits(arguments)) return;
    instance_.reset();
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (has_moved(at, arguments)) is_copied_[at] = true;
    }
    pool_ = lane_.pool_for(bytes_needed(), stream_.device(), owner_.open_pool_);
    try {
      capture_with_retries(arguments);
    } catch (...) {
      pool_.reset();
      throw;
    }
  }

 private:
  [[nodiscard]] const Plan& plan() const { return executor_->plan(); }
  [[nodiscard]] std::size_t bytes_of(Plan::ValueId id) const { return spanned_bytes(plan()[id]); }

  [[nodiscard]] Buffer allocate(Plan::ValueId id) const {
    return allocate_aligned(owner_.host_, bytes_of(id), plan().alignment, plan().device);
  }

  [[nodiscard]] bool has_moved(std::size_t input, std::span<const void* const> arguments) const {
    return !is_copied_[input] && inputs_[input] != arguments[input];
  }

  [[nodiscard]] bool fits(std::span<const void* const> arguments) const {
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (has_moved(at, arguments)) return false;
    }
    return instance_ != nullptr;
  }

  [[nodiscard]] std::size_t bytes_needed() const {
    using enum Plan::Storage::Kind;
    std::size_t bytes = plan().arena_bytes;
    for (const Plan::Storage& storage : plan().storages) {
      if (storage.kind == kOutput || storage.kind == kReturned) bytes += storage.bytes;
    }
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (is_copied_[at]) bytes += bytes_of(plan().arguments[at]);
    }
    return bytes;
  }

  void capture_with_retries(std::span<const void* const> arguments) {
    for (int count = 1;; ++count) {
      CaptureAttempt attempt({stream_.device(), pool_->capture_stream});
      try {
        return pool_->memory->serve([&] { capture(arguments, attempt); });
      } catch (const std::exception& error) {
        const bool may_pass = attempt.is_worth_repeating(error);
        if (!may_pass && attempt.failed_step() == nullptr) throw;
        if (!may_pass || count == kCaptureAttempts) {
          refuse_capture(plan(), attempt.failed_step(), error.what());
        }
      }
      const OutsideCapture outside;
      pool_->memory->release_cached_memory();
    }
  }

  /// Aligned just as the plain run found the input. On meeting another alignment, cuDNN would time
  /// its kernels again, and so wait for the device.
  [[nodiscard]] Buffer place_for_a_copy(std::size_t input, const void* original) const {
    Buffer copy =
        owner_.host_.allocate(bytes_of(plan().arguments[input]) + kTellingAlignment, plan().device);
    const std::uintptr_t distance =
        reinterpret_cast<std::uintptr_t>(original) - reinterpret_cast<std::uintptr_t>(copy.data);
    copy.data = static_cast<char*>(copy.data) + distance % kTellingAlignment;
    return copy;
  }

  /// The copies and the outputs go back to the pool at once. Each replay fills the first and
  /// empties the second before another can start.
  void capture(std::span<const void* const> original, CaptureAttempt& attempt) {
    std::vector<Buffer> copies;
    for (std::size_t at = 0; at < inputs_.size(); ++at) {
      if (is_copied_[at])
        inputs_[at] = copies.emplace_back(place_for_a_copy(at, original[at])).data;
    }
    std::vector<const void*> arguments = inputs_;
    arguments.insert(arguments.end(), weights_.begin(), weights_.end());
    std::vector<Buffer> outputs(plan().outputs.size());
    outputs_.resize(outputs.size());
    instance_ = attempt.record(*executor_, arguments, outputs);
    std::ranges::transform(outputs, outputs_.begin(), &Buffer::data);
  }

  const CudaGraphs& owner_;
  std::shared_ptr<const Executor> executor_;
  CudaStream stream_;
  CaptureLane& lane_;
  std::vector<const void*> weights_;

  /// The lane's mutex guards the rest.
  bool seen_ = false;
  /// Where the capture reads each input: the caller's memory, or a copy in the pool.
  std::vector<const void*> inputs_;
  std::vector<bool> is_copied_;
  std::vector<const void*> outputs_;
  std::shared_ptr<CaptureLane::Pool> pool_;
  GraphInstance instance_{nullptr, nullptr};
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
