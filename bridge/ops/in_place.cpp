// The ADInplaceOrView kernel of ops with `mut` parameters. Nothing else would bump their version
// counters, and autograd would then use overwritten values in silence.
#include <ATen/core/LegacyTypeDispatch.h>

#include "bridge/ops/operator.h"

namespace opbridge {

void run_in_place(const Invocation& call) {
  // Before the kernel, which may write and then fail.
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    if (call.signature().parameters[index].mut) tensor.unsafeGetTensorImpl()->bump_version();
  });
  const at::AutoDispatchBelowADInplaceOrView guard;
  call.handle.redispatchBoxed(call.keys & c10::after_ADInplaceOrView_keyset, &call.stack);
}

}  // namespace opbridge
