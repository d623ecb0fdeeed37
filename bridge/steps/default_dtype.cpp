#include "bridge/steps/default_dtype.h"

#include <algorithm>

namespace opbridge {
namespace {

bool holds_fractions(c10::ScalarType dtype) { return !c10::isIntegralType(dtype, true); }

bool is_real_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
}

bool is_python_float(const c10::IValue& value) {
  return value.isDouble() || (value.isTensor() && !is_real_tensor(value) &&
                              value.toTensor().defined() && value.toTensor().is_floating_point());
}

/// As in `sin(counts)`, `counts * 0.5` and `counts > 0.5`.
bool promotes_integers(const c10::OperatorHandle& op, const torch::jit::Stack& stack,
                       c10::ScalarType result) {
  const auto is_inexact_tensor = [](const c10::IValue& value) {
    return is_real_tensor(value) && holds_fractions(value.toTensor().scalar_type());
  };
  if (!op.hasTag(at::Tag::pointwise) || std::ranges::any_of(stack, is_inexact_tensor)) return false;
  return holds_fractions(result) || (op.schema().argumentIndexWithName("other") &&
                                     std::ranges::any_of(stack, is_python_float));
}

}  // namespace

void spell_out_default_dtype(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                             c10::ScalarType traced, c10::ScalarType result) {
  const std::optional<int> dtype = op.schema().argumentIndexWithName("dtype");
  if (const bool is_factory = dtype && op.schema().argumentIndexWithName("pin_memory");
      is_factory) {
    stack[*dtype] = result;
  } else if (promotes_integers(op, stack, result)) {
    for (c10::IValue& value : stack) {
      if (is_real_tensor(value)) value = value.toTensor().to(traced);
    }
  }
}

}  // namespace opbridge
