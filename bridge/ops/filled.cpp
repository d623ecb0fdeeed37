// The kernel of `_<op>_filled`, which hooks/optional_outputs.py gives to AOTInductor.
#include "bridge/ops/operator.h"
#include "bridge/ops/storage.h"

namespace opbridge {

void run_filled(const Invocation& call) {
  c10::Device device = c10::kCPU;
  for_each_tensor(call.inputs(), [&](std::size_t /*index*/, const at::Tensor& tensor) {
    device = tensor.device();
  });
  call.definition.op->handle->callBoxed(call.stack);
  for (c10::IValue& result : std::span(call.stack).last(call.handle.schema().returns().size())) {
    if (tensor_in(result) == nullptr) result = allocate_tensor({0}, {}, c10::kByte, device);
  }
}

}  // namespace opbridge
