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

/// The tensors that stand for one run's numbers. Each thread keeps the CPU's floats for its next
/// run, since allocating one takes a tenth of a small call.
class Numbers {
 public:
  using Kind = Formula::Trace::Argument::Kind;

  Numbers(std::size_t most, c10::Device device) : device_(device) { made_.reserve(most); }
  Numbers(const Numbers&) = delete;
  Numbers& operator=(const Numbers&) = delete;
  ~Numbers() {
    for (at::Tensor& tensor : made_) {
      if (tensor.dim() == 0 && tensor.is_cpu())
        spare(tensor.scalar_type()).push_back(std::move(tensor));
    }
  }

  const at::Tensor& add(Kind kind, double value) {
    if (kind == Kind::kFloat32) return add_float(static_cast<float>(value), c10::kFloat);
    if (kind == Kind::kFloat64) return add_float(value, c10::kDouble);
    const auto number = static_cast<std::int64_t>(value);
    return made_.emplace_back(allocate_tensor({std::max(number, 0L), std::max(-number, 0L), 0}, {},
                                              c10::kByte, c10::kCPU));
  }

 private:
  using Spare = c10::SmallVector<at::Tensor, 8>;

  static Spare& spare(c10::ScalarType dtype) {
    thread_local std::array<Spare, 2> kept;
    return kept[dtype == c10::kDouble ? 1 : 0];
  }

  template <class Real>
  const at::Tensor& add_float(Real value, c10::ScalarType dtype) {
    const bool is_spare = device_.is_cpu() && !spare(dtype).empty();
    const at::Tensor& tensor = made_.emplace_back(
        is_spare ? spare(dtype).pop_back_val() : allocate_tensor({}, {}, dtype, device_));
    if (device_.is_cpu()) {
      *static_cast<Real*>(tensor.mutable_data_ptr()) = value;
      return tensor;
    }
    const BelowAutograd below;
    return tensor.fill_(value);
  }

  c10::Device device_;
  c10::SmallVector<at::Tensor, 8> made_;
};

/// Empty if Python would have met a number that is not finite.
std::optional<Results> run_trace(const Formula::Trace& trace, const Operands& operands) {
  c10::Device device = c10::kCPU;
  for (const at::Tensor& tensor : operands.tensors) {
    if (tensor.defined() && tensor.is_cuda()) device = tensor.device();
  }
  Numbers numbers(trace.arguments.size(), device);
  c10::SmallVector<const at::Tensor*, 16> arguments;
  for (const auto& [kind, arithmetic] : trace.arguments) {
    const double value = arithmetic.evaluate(operands);
    if (std::isnan(value)) return std::nullopt;
    arguments.push_back(kind == Formula::Trace::Argument::Kind::kTensor
                            ? &operands.tensors[static_cast<std::size_t>(value)]
                            : &numbers.add(kind, value));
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
