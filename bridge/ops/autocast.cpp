// The autocast kernel of every op.
#include <ATen/autocast_mode.h>

#include "bridge/host/convert.h"
#include "bridge/ops/operator.h"
#include "bridge/ops/storage.h"

namespace opbridge {
namespace {

/// 8-bit floats take no part in promotion, and float64 is never narrowed.
bool is_narrowable(c10::ScalarType type) {
  return type == c10::kFloat || type == c10::kHalf || type == c10::kBFloat16;
}

/// What the tensors that share a dtype variable become, if they are all floating point.
std::optional<c10::ScalarType> shared_type(const Invocation& call, std::size_t variable,
                                           c10::ScalarType lower) {
  const Autocast policy = call.signature().autocast;
  std::optional<c10::ScalarType> widest;
  bool written = false;
  bool all_floating = true;
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    const Parameter& parameter = call.signature().parameters[index];
    const c10::ScalarType type = tensor.scalar_type();
    const bool is_floating = is_narrowable(type) || type == c10::kDouble;
    const bool joins = policy == Autocast::kWidest && is_floating;
    if (parameter.dtype || (parameter.variable != variable && !joins)) return;
    all_floating &= is_floating;
    if (all_floating) widest = c10::promoteTypes(widest.value_or(type), type);
    written |= parameter.mut;
  });
  if (!all_floating) return std::nullopt;
  const bool promotes = policy == Autocast::kPromote || policy == Autocast::kWidest;
  if (written || widest == c10::kDouble || promotes) return widest;
  return policy == Autocast::kLower ? lower : c10::kFloat;
}

std::optional<c10::ScalarType> target_type(const Invocation& call, const Parameter& parameter,
                                           c10::ScalarType lower) {
  if (!parameter.dtype) return shared_type(call, parameter.variable, lower);
  const c10::ScalarType declared = to_torch(*parameter.dtype);
  const bool asked = call.signature().autocast == Autocast::kLower && is_narrowable(declared);
  return asked || declared == c10::kFloat ? std::optional(declared) : std::nullopt;
}

bool is_autocast(const at::Tensor& tensor) {
  return (tensor.is_cpu() || tensor.is_cuda()) && is_narrowable(tensor.scalar_type()) &&
         at::autocast::is_autocast_enabled(tensor.device().type());
}

at::Tensor cast_input(const Invocation& call, const Parameter& parameter,
                      const at::Tensor& tensor) {
  if (parameter.mut || !is_autocast(tensor)) return tensor;
  const c10::DeviceType device = tensor.device().type();
  const auto type = target_type(call, parameter, at::autocast::get_autocast_dtype(device));
  if (!type) return tensor;
  if (const at::Tensor& held = innermost(tensor); has_own_memory(held))
    check_storage(call.definition.name, parameter, held);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  return at::autocast::cached_cast(*type, tensor, device);
}

}  // namespace

void autocast_inputs(const Invocation& call) {
  if (c10::impl::tls_local_dispatch_key_set().excluded_.isSupersetOf(c10::autocast_dispatch_keyset))
    return;
  std::vector<c10::IValue> cast(call.inputs().begin(), call.inputs().end());
  for (std::size_t index = 0; index < cast.size(); ++index) {
    cast[index] = map_tensors(cast[index], [&](const at::Tensor& tensor) {
      return cast_input(call, call.signature().parameters[index], tensor);
    });
  }
  std::move(cast.begin(), cast.end(), call.inputs().begin());
}

void run_autocast(const Invocation& call) {
  autocast_inputs(call);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  call.handle.callBoxed(call.stack);
}

}  // namespace opbridge
