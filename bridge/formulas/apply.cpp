#include "bridge/formulas/apply.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <torch/library.h>

#include "bridge/formulas/formula_node.h"
#include "bridge/graphs/run.h"
#include "bridge/ops/batch_loop.h"
#include "bridge/ops/storage.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using enum Formula::Derivation;
using Tensors = std::vector<at::Tensor>;

/// What `opbridge::_apply` is applying. The op itself takes only the tensors, for torch.func to
/// wrap and unwrap: the operands, and then the known results.
class Application {
 public:
  Application(const FormulaPointer& formula, const Operands& operands)
      : formula(formula), operands_(operands), outer_(std::exchange(innermost, this)) {}
  Application(const Application&) = delete;
  Application& operator=(const Application&) = delete;
  ~Application() { innermost = outer_; }

  static const Application& current() {
    if (innermost == nullptr) refuse("opbridge::_apply is private. Call the op or the module.");
    return *innermost;
  }

  [[nodiscard]] Operands operands_in(at::TensorList all) const {
    return {{all.begin(), all.begin() + operands_.tensors.size()}, operands_.scalars};
  }
  [[nodiscard]] at::TensorList known_in(at::TensorList all) const {
    return all.slice(operands_.tensors.size());
  }

  const FormulaPointer& formula;

 private:
  static inline thread_local const Application* innermost = nullptr;

  const Operands& operands_;
  const Application* outer_;
};

const c10::TypedOperatorHandle<Tensors(at::TensorList)>& apply_op() {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("opbridge::_apply", "")
                             .typed<Tensors(at::TensorList)>();
  return op;
}

Results compute(const Formula& formula, const Operands& operands, at::TensorList known) {
  return known.empty() ? formula.run(operands) : Results(known.begin(), known.end());
}

template <class Compute>
Results with_derivatives(const FormulaPointer& formula, const Operands& operands,
                         const Compute& compute_results) {
  Results results = compute_results();
  record_formula(formula, operands, results);
  push_forward(*formula, operands, results);
  return results;
}

Tensors apply_at_bottom(at::TensorList all) {
  const Application& call = Application::current();
  const Results results = compute(*call.formula, call.operands_in(all), call.known_in(all));
  return {results.begin(), results.end()};
}

Tensors apply_with_autograd(c10::DispatchKeySet keys, at::TensorList all) {
  const Application& call = Application::current();
  const Results results = with_derivatives(call.formula, call.operands_in(all), [&] {
    const at::AutoDispatchBelowAutograd guard;
    const Tensors below = apply_op().redispatch(keys & c10::after_autograd_keyset, all);
    return Results(below.begin(), below.end());
  });
  return {results.begin(), results.end()};
}

Tensors apply_batched(at::TensorList all) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer) refuse("opbridge: a tensor has escaped from the vmap that batched it.");
  const auto is_batched = [&](const at::Tensor& tensor) {
    return tensor.defined() && at::functorch::isBatchedAtLevel(tensor, layer->layerId());
  };
  if (std::ranges::none_of(all, is_batched)) return apply_op().call(all);
  const Application& call = Application::current();
  const Results results = apply_to_batch(*call.formula, call.operands_in(all), layer->layerId(),
                                         layer->batchSize(), call.known_in(all));
  Tensors batched;
  for (const at::Tensor& result : results)
    batched.push_back(result.defined() ? at::functorch::makeBatched(result, 0, layer->layerId())
                                       : result);
  return batched;
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  library.def("_apply(Tensor[] tensors) -> Tensor[]");
  library.impl("_apply", c10::DispatchKey::CompositeExplicitAutograd, apply_at_bottom);
  library.impl("_apply", c10::DispatchKey::Autograd, apply_with_autograd);
  library.impl("_apply", c10::DispatchKey::FuncTorchBatched, apply_batched);
}

/// Whether a tracer, a mode or a subclass needs to see the formula's own ops.
bool is_observed(const Operands& operands) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kObservers{Python, PreDispatch, Functionalize, Tracer};
  const auto is_special = [](const at::Tensor& x) {
    return x.defined() && !is_plain(innermost(x));
  };
  return c10::impl::tls_local_dispatch_key_set().included_.has_any(kObservers) ||
         std::ranges::any_of(operands.tensors, is_special);
}

}  // namespace

Results apply_formula(const FormulaPointer& formula, const Operands& operands,
                      at::TensorList known) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  if (is_observed(operands)) return formula->open(operands, known);
  const auto is_wrapped = [](const at::Tensor& x) {
    return x.defined() && wrapped_by(x) != nullptr;
  };
  if (!at::functorch::maybeCurrentDynamicLayer() &&
      std::ranges::none_of(operands.tensors, is_wrapped))
    return with_derivatives(formula, operands, [&] { return compute(*formula, operands, known); });
  Tensors all(operands.tensors.begin(), operands.tensors.end());
  all.insert(all.end(), known.begin(), known.end());
  const Application application(formula, operands);
  const Tensors results = apply_op().call(all);
  return {results.begin(), results.end()};
}

Results apply_to_batch(const Formula& formula, Operands operands, std::int64_t level,
                       const c10::SymInt& size, at::TensorList known) {
  Mask batched;
  for (at::Tensor& tensor : operands.tensors) {
    batched.push_back(tensor.defined() && at::functorch::isBatchedAtLevel(tensor, level));
    if (batched.back()) tensor = batch_first(tensor, level);
  }
  Results values;
  for (const at::Tensor& value : known) {
    if (!value.defined()) {
      values.emplace_back();
    } else if (at::functorch::isBatchedAtLevel(value, level)) {
      values.push_back(batch_first(value, level).contiguous().detach());
    } else {
      c10::SymDimVector shape{size};
      shape.append(value.sym_sizes().begin(), value.sym_sizes().end());
      values.push_back(value.expand_symint(shape).contiguous().detach());
    }
  }
  return apply_formula(formula.derived(kBatched, batched), operands, values);
}

Results pull_back(const Formula& formula, Operands operands, const Mask& wanted,
                  at::TensorList grads, at::TensorList known) {
  operands.tensors.append(grads.begin(), grads.end());
  return apply_formula(formula.derived(kReverse, wanted), operands, known);
}

void push_forward(const Formula& formula, const Operands& operands, at::TensorList results) {
  if (std::ranges::none_of(operands.tensors, has_tangent)) return;
  Operands primals = operands;
  Mask moving;
  for (const at::Tensor& tensor : operands.tensors) {
    moving.push_back(has_tangent(tensor));
    if (!moving.back()) continue;
    primals.tensors[moving.size() - 1] = tensor._fw_primal(/*level=*/0);
    primals.tensors.push_back(tensor._fw_grad(/*level=*/0));
  }
  const Results tangents = apply_formula(formula.derived(kForward, moving), primals);
  for (std::size_t at = 0; at < results.size(); ++at) {
    if (results[at].defined() && tangents[at].defined())
      results[at]._set_fw_grad(tangents[at], /*level=*/0, /*is_inplace_op=*/false);
  }
}

}  // namespace opbridge
