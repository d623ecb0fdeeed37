#include "bridge/formulas/formula.h"

#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>

#include <bit>
#include <cmath>

#include "bridge/graphs/handle.h"
#include "bridge/ops/storage.h"
#include "bridge/steps/tensors.h"

namespace opbridge {
namespace {

/// The numbers that arithmetic in float64 would lose. `_formulas/symbols.py` agrees.
std::optional<std::int64_t> fixed_value(const c10::IValue& scalar) {
  constexpr std::int64_t kExact = std::int64_t{1} << 53;
  if (scalar.isBool()) return scalar.toBool();
  if (scalar.isInt() && (scalar.toInt() >= kExact || scalar.toInt() <= -kExact))
    return scalar.toInt();
  if (!scalar.isDouble()) return std::nullopt;
  const double value = scalar.toDouble();
  const bool is_plain = std::isfinite(value) && (value != 0 || !std::signbit(value));
  return is_plain ? std::nullopt : std::optional(std::bit_cast<std::int64_t>(value));
}

bool serves(const Formula::Trace& trace, const Operands& operands) {
  return std::ranges::all_of(trace.conditions, [&](const Arithmetic& condition) {
    return condition.evaluate(operands) == 1;
  });
}

at::Tensor as_tensor(Formula::Trace::Argument::Kind kind, double value, c10::Device device) {
  if (kind == Formula::Trace::Argument::Kind::kInt) {
    const auto number = static_cast<std::int64_t>(value);
    return allocate_tensor({std::max(number, 0L), std::max(-number, 0L), 0}, {}, c10::kByte,
                           c10::kCPU);
  }
  const bool is_wide = kind == Formula::Trace::Argument::Kind::kFloat64;
  at::Tensor tensor = allocate_tensor({}, {}, is_wide ? c10::kDouble : c10::kFloat, device);
  if (!device.is_cpu()) {
    const BelowAutograd below;
    tensor.fill_(is_wide ? value : static_cast<float>(value));
  } else if (is_wide) {
    *tensor.mutable_data_ptr<double>() = value;
  } else {
    *tensor.mutable_data_ptr<float>() = static_cast<float>(value);
  }
  return tensor;
}

/// Empty if Python would have met a number that is not finite.
std::optional<Results> run_trace(const Formula::Trace& trace, const Operands& operands) {
  c10::Device device = c10::kCPU;
  for (const at::Tensor& tensor : operands.tensors) {
    if (tensor.defined() && tensor.is_cuda()) device = tensor.device();
  }
  c10::SmallVector<at::Tensor, 8> numbers;
  numbers.reserve(trace.arguments.size());
  c10::SmallVector<const at::Tensor*, 16> arguments;
  for (const auto& [kind, arithmetic] : trace.arguments) {
    const double value = arithmetic.evaluate(operands);
    if (std::isnan(value)) return std::nullopt;
    arguments.push_back(kind == Formula::Trace::Argument::Kind::kTensor
                            ? &operands.tensors[static_cast<std::size_t>(value)]
                            : &numbers.emplace_back(as_tensor(kind, value, device)));
  }
  GraphOutputs outputs = trace.graph->run(arguments);
  Results results;
  for (const std::optional<std::size_t> at : trace.results)
    results.push_back(at ? std::move(outputs[*at]) : at::Tensor());
  return results;
}

}  // namespace

// A trace takes each size of 2 or more for a symbol.
Formula::Key Formula::key_of(const Operands& operands) {
  Key key{static_cast<std::int64_t>(c10::get_default_dtype_as_scalartype()),
          std::ssize(operands.tensors)};
  for (const at::Tensor& tensor : operands.tensors) {
    key.push_back(tensor.defined() ? tensor.dim() : -1);
    if (!tensor.defined()) continue;
    key.push_back(static_cast<std::int64_t>(tensor.scalar_type()) + 256 * tensor.get_device());
    for (const std::int64_t size : tensor.sizes()) key.push_back(std::min<std::int64_t>(size, 2));
  }
  for (const c10::IValue& scalar : operands.scalars) {
    const std::optional<std::int64_t> fixed = fixed_value(scalar);
    key.append({scalar.isNone() ? 2 : fixed ? 1 : 0, fixed.value_or(0)});
  }
  return key;
}

const Formula::Trace* Formula::find_trace(const Operands& operands) const {
  Key key = key_of(operands);
  std::size_t tried = 0;
  const auto fits = [&](const Variant& variant) {
    return variant.key == key && (++tried, serves(variant.trace, operands));
  };
  if (const Variant* found = variants_.find(fits)) return &found->trace;
  if (tried >= kMaxTraces) return nullptr;
  Trace traced = trace(operands);
  if (const Variant* found = variants_.find(fits)) return &found->trace;  // Another thread's.
  return &variants_.add({std::move(key), std::move(traced)}).trace;
}

Results Formula::run(const Operands& operands) const {
  if (const Trace* trace = find_trace(operands); trace != nullptr && trace->graph) {
    if (std::optional<Results> results = run_trace(*trace, operands)) return *std::move(results);
  }
  // A derivative needs autograd, wherever in the dispatcher this call has come to.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::AutoGradMode no_grad(false);
  const c10::impl::ForceDispatchKeyGuard keys(c10::default_included_set, c10::default_excluded_set);
  Operands detached = operands;
  for (at::Tensor& tensor : detached.tensors) {
    if (tensor.defined()) tensor = tensor.detach();
  }
  return run_in_python(detached);
}

const FormulaPointer& Formula::derived(Derivation how, const Mask& mask) const {
  const Derived* found =
      derived_.find([&](const Derived& each) { return each.how == how && each.mask == mask; });
  return (found != nullptr ? *found : derived_.add({how, mask, derive(how, mask)})).formula;
}

}  // namespace opbridge
