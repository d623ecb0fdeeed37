// The ADInplaceOrView kernel of ops with `mut` parameters. Nothing else would bump their version
// counters, and autograd would then use overwritten values in silence.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/functorch/TensorWrapper.h>

#include "bridge/ops/operator.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// torch.func wraps a captured tensor anew for each op. Its history and its version would be lost
/// with that wrapper.
bool is_captured(const at::Tensor& tensor) {
  const at::functorch::TensorWrapper* wrapper = at::functorch::maybeGetTensorWrapper(tensor);
  return wrapper != nullptr && wrapper->is_alive() && wrapper->is_immutable();
}

}  // namespace

void run_in_place(const Invocation& call) {
  // Before the kernel, which may write and then fail.
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    const Parameter& parameter = call.signature().parameters[index];
    if (!parameter.mut) return;
    if (is_captured(tensor)) {
      refuse(call.definition.name, ": '", parameter.name, "' is written in place, but comes from ",
             "outside the function that torch.func differentiates. Pass it to that function as an ",
             "argument.");
    }
    tensor.unsafeGetTensorImpl()->bump_version();
  });
  const at::AutoDispatchBelowADInplaceOrView guard;
  call.handle.redispatchBoxed(call.keys & c10::after_ADInplaceOrView_keyset, &call.stack);
}

}  // namespace opbridge
