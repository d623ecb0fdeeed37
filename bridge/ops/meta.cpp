// The Meta kernel of every op. Its outputs have the strides of real ones.
//
// Only Python can make the symbol for a `dyn` extent, so such ops have a private twin that takes
// those symbols before its other arguments.
#include <ATen/EmptyTensor.h>

#include "bridge/ops/bound_call.h"

namespace opbridge {

void run_meta(const Invocation& call) {
  BoundCall<SymbolicSizes> bound(call);
  const std::vector<std::size_t>& dynamic = call.signature().dynamic_variables;
  const std::size_t first = call.stack.size() - call.inputs().size() - dynamic.size();
  for (std::size_t index = 0; index < dynamic.size(); ++index) {
    bound->choose(dynamic[index], call.stack[first + index].toSymInt());
  }
  std::vector<at::Tensor> results;
  for (const Parameter& output : call.outputs()) {
    at::Tensor& result = results.emplace_back();
    if (!bound->exists(output)) continue;
    if (output.like) {
      const auto strides = bound.strides_like(call.inputs()[*output.like].toTensor());
      result = at::detail::empty_strided_symint_meta(bound.shape_of(output), strides,
                                                     bound.dtype_of(output));
    } else {
      result = at::detail::empty_symint_meta(bound.shape_of(output), bound.dtype_of(output),
                                             std::nullopt, c10::kMeta, std::nullopt, std::nullopt);
    }
  }
  call.finish(results);
  const auto symbols = call.stack.begin() + static_cast<std::ptrdiff_t>(first);
  call.stack.erase(symbols, symbols + std::ssize(dynamic));
}

}  // namespace opbridge
