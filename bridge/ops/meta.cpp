// The Meta kernel of every op. Its outputs are compact, as real ones always are.
#include <ATen/EmptyTensor.h>

#include "bridge/ops/bound_call.h"

namespace opbridge {

void run_meta(const Invocation& call) {
  const BoundCall<SymbolicSizes> bound(call);
  std::vector<at::Tensor> results;
  for (const Parameter& output : call.outputs()) {
    at::Tensor& result = results.emplace_back();
    if (!bound->exists(output)) continue;
    result = at::detail::empty_symint_meta(bound.shape_of(output), bound.dtype_of(output),
                                           std::nullopt, c10::kMeta, std::nullopt, std::nullopt);
  }
  call.finish(results);
}

}  // namespace opbridge
