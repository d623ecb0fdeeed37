// The kernels of an op with `rng` parameters, which draw them and call the private op that takes
// them.
//
// The draw is PyTorch's own op, so seeding, checkpointing, vmap's randomness and CUDA graphs all
// treat it as such. A compiler would merge two calls of a random op that it does not know.
#include <ATen/ops/randint.h>

#include "bridge/ops/bound_call.h"

namespace opbridge {
namespace {

/// Puts None where each `rng` belongs among the arguments, which are then the signature's inputs.
void make_room_for_draws(const Invocation& call) {
  const auto inputs = std::span(call.signature().parameters).first(call.signature().input_count);
  for (std::size_t back = 0; back < inputs.size(); ++back) {
    if (inputs.rbegin()[back].random) call.stack.emplace(call.stack.end() - back);
  }
}

}  // namespace

// A tracer may stop at the public op, and decompose it later with autocast off.
void run_random_autocast(const Invocation& call) {
  make_room_for_draws(call);
  autocast_inputs(call);
  const std::size_t count = call.signature().input_count;
  for (std::size_t index = 0; index < count; ++index) {
    if (call.signature().parameters[index].random)
      call.stack.erase(call.stack.end() - static_cast<std::ptrdiff_t>(count - index));
  }
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  call.handle.callBoxed(call.stack);
}

void draw_random_inputs(const Invocation& call) {
  // A kernel may add a count of elements to a value without overflow. hooks/checkpointing.py knows
  // the draw by this number.
  constexpr std::int64_t kEnd = std::int64_t{1} << 62;
  const auto inputs = std::span(call.signature().parameters).first(call.signature().input_count);
  const BoundCall<SymbolicSizes> bound(call);
  const auto options = at::TensorOptions(c10::kLong).device(bound.device());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].random || !call.inputs()[index].isNone()) continue;
    call.inputs()[index] = at::randint_symint(0, kEnd, bound.shape_of(inputs[index]), options);
  }
}

void run_random(const Invocation& call) {
  make_room_for_draws(call);
  autocast_inputs(call);
  draw_random_inputs(call);
  call.definition.op->handle->callBoxed(call.stack);
}

}  // namespace opbridge
