// A private pool of PyTorch's caching allocator. This is the only code that links PyTorch's CUDA
// libraries, so it is a library of its own, opened when a graph is first captured.
#include "graph/runtime/capture_pool.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include <atomic>

namespace at::cuda {
/// Null before PyTorch 2.12, where the workspace of a stream that has been given up stays behind.
[[gnu::weak, gnu::visibility("default")]] void clearCublasWorkspacesForStream(  // NOLINT(*-naming)
    cudaStream_t stream);
}  // namespace at::cuda

namespace opbridge {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

/// Later releases want to be told, besides, that the pool serves a capture.
template <class Allocator>
void mark_capture(Allocator& self, c10::DeviceIndex device, bool begins) {
  if constexpr (requires { self.markCaptureBegin(device); }) {
    begins ? self.markCaptureBegin(device) : self.markCaptureEnd(device);
  }
}

c10::MempoolId_t unused_pool_id() {
  static std::atomic<c10::CaptureId_t> next = 1ULL << 62;  // PyTorch counts its own up from 1.
  return {0, next++};
}

class TorchPool final : public CapturePool {
 public:
  TorchPool(c10::DeviceIndex device, cudaStream_t stream) : device_(device), stream_(stream) {}

  ~TorchPool() override {
    if (!stays_tied_to_its_stream()) at::cuda::clearCublasWorkspacesForStream(stream_);
    for (; references_ != 0; --references_) allocator::releasePool(device_, id_);
  }

  void serve(const std::function<void()>& work) override {
    const c10::cuda::CUDAStream previous = c10::cuda::getCurrentCUDAStream(device_);
    allocator::beginAllocateToPool(device_, id_, [this](cudaStream_t on) { return on == stream_; });
    ++references_;
    mark_capture(*allocator::get(), device_, true);
    const auto restore = c10::make_scope_exit([&] {
      c10::cuda::setCurrentCUDAStream(previous);
      mark_capture(*allocator::get(), device_, false);
      allocator::endAllocateToPool(device_, id_);
    });
    c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal(stream_, device_));
    work();
  }

  void release_cached_memory() override { allocator::emptyCache(); }

  [[nodiscard]] bool stays_tied_to_its_stream() const override {
    return &at::cuda::clearCublasWorkspacesForStream == nullptr;
  }

 private:
  c10::DeviceIndex device_;
  cudaStream_t stream_;
  c10::MempoolId_t id_ = unused_pool_id();
  /// The allocator counts one for each capture.
  int references_ = 0;
};

}  // namespace
}  // namespace opbridge

extern "C" [[gnu::visibility("default")]] opbridge::CapturePool* opbridge_open_capture_pool(
    int device, void* stream) {
  const std::string name = opbridge::allocator::name();
  TORCH_CHECK(name == "native", "cuda_graph needs PyTorch's native allocator, not ", name,
              ". Leave out one of them.");
  return new opbridge::TorchPool(static_cast<c10::DeviceIndex>(device),
                                 static_cast<cudaStream_t>(stream));
}
