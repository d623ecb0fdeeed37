// The Negative and Conjugate kernel of every op. Such a view's memory holds other values than the
// view does, so the op runs on a copy.
//
// PyTorch's own kernel for these keys takes an op's first result to be the tensor that it wrote.
#include "bridge/ops/slot.h"

namespace opbridge {

void run_resolved(const Invocation& call) {
  inspect_memory(call);
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (std::size_t index = 0; index < call.inputs().size(); ++index) {
    call.inputs()[index] = map_tensors(call.inputs()[index], [&](const at::Tensor& tensor) {
      if (!tensor.is_neg() && !tensor.is_conj()) return tensor;
      at::Tensor copy = tensor.clone();
      if (call.signature().parameters[index].mut) written.emplace_back(tensor, copy);
      return copy;
    });
  }
  const c10::DispatchKeySet bits{c10::DispatchKey::Negative, c10::DispatchKey::Conjugate};
  call.handle.redispatchBoxed(call.keys - bits, &call.stack);
  for (const auto& [view, copy] : written) view.copy_(copy);
}

}  // namespace opbridge
