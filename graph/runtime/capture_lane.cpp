#include "graph/runtime/capture_lane.h"

#include <algorithm>
#include <map>
#include <utility>

namespace opbridge {
namespace {

/// PyTorch serves smaller needs from segments of a fixed size, which any later one can use again.
constexpr std::size_t kSmallestPool = std::size_t{8} << 20;

}  // namespace

CaptureLane& CaptureLane::of(const CudaStream& stream) {
  static std::mutex mutex;
  static auto& lanes = *new std::map<std::pair<int, void*>, CaptureLane>;
  const std::scoped_lock lock(mutex);
  return lanes[{stream.device(), stream.handle()}];
}

void CaptureLane::vacate(Slot* slot) {
  // Before the allocator unmaps memory, it waits only for the stream that allocated it.
  const OutsideCapture outside;
  cuda_driver().wait_for_event.attempt(slot->capture_stream, slot->last_use, 0);
  if (slot->memory->stays_tied_to_its_stream()) slot->capture_stream = nullptr;
  slot->memory.reset();
  slot->is_taken = false;
}

CaptureLane::Slot& CaptureLane::idle_slot() {
  const auto idle = std::ranges::find_if(slots_, [](const Slot& slot) { return !slot.is_taken; });
  Slot& slot = idle == slots_.end() ? slots_.emplace_back() : *idle;
  const OutsideCapture outside;
  if (slot.capture_stream == nullptr) {
    cuda_driver().create_stream(&slot.capture_stream, CudaDriver::kNonBlockingStream);
  }
  if (slot.last_use == nullptr)
    cuda_driver().create_event(&slot.last_use, CudaDriver::kUntimedEvent);
  return slot;
}

std::shared_ptr<CaptureLane::Pool> CaptureLane::pool_for(std::size_t bytes, int device,
                                                         OpenCapturePool open) {
  std::shared_ptr<Pool> best;
  for (const Slot& slot : slots_) {
    if (slot.bytes < bytes || (best && best->bytes <= slot.bytes)) continue;
    if (std::shared_ptr<Pool> live = slot.shared.lock()) best = std::move(live);
  }
  if (best) return best;
  Slot& slot = idle_slot();
  slot.memory.reset(open(device, slot.capture_stream));
  slot.bytes = std::max(bytes, kSmallestPool);
  slot.is_taken = true;
  slot.shared = best = {&slot, vacate};
  return best;
}

}  // namespace opbridge
