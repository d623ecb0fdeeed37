#include "graph/runtime/capture_attempt.h"

#include <string_view>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

void destroy_instance(void* instance) {
  const OutsideCapture outside;
  cuda_driver().destroy_instance.attempt(instance);
}

void destroy_graph(void* graph) { cuda_driver().destroy_graph.attempt(graph); }

}  // namespace

GraphInstance CaptureAttempt::record(const Executor& executor,
                                     std::span<const void* const> arguments,
                                     std::span<Buffer> outputs) {
  const CudaDriver& driver = cuda_driver();
  void* graph = nullptr;
  driver.begin_capture(stream_.handle(), CudaDriver::kThreadLocalCapture);
  try {
    executor.run(arguments, outputs, this);
  } catch (...) {
    is_spoiled_ = driver.end_capture.attempt(stream_.handle(), &graph) != 0;
    if (!is_spoiled_) destroy_graph(graph);
    throw;
  }
  driver.end_capture(stream_.handle(), &graph);
  const std::unique_ptr<void, void (*)(void*)> recorded(graph, destroy_graph);
  void* instance = nullptr;
  driver.instantiate(&instance, graph, 0);
  return {instance, destroy_instance};
}

bool CaptureAttempt::is_worth_repeating(const std::exception& error) const {
  // Once it has passed through Python, only its text tells a want of memory from another error.
  return is_spoiled_ || dynamic_cast<const Error*>(&error) != nullptr ||
         std::string_view(error.what()).find("out of memory") != std::string_view::npos;
}

void CaptureAttempt::after(const Plan::Step& /*step*/, std::span<const DLTensor> /*results*/) {
  if (stream_.capture_status() != CudaDriver::kCapturing) {
    refuse("it waits for the device, or another thread keeps doing so");
  }
  step_ = nullptr;
}

}  // namespace opbridge
