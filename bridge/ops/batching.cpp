// The vmap rule of every op: one call where `@rowwise` or a formula allows it, and otherwise a
// loop.
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/real.h>

#include "bridge/formulas/apply.h"
#include "bridge/ops/batch_loop.h"
#include "bridge/ops/formula_call.h"

namespace opbridge {
namespace {

class BatchedCall {
 public:
  // Binding the tensors as the caller sees them keeps the batch axis from passing for another.
  BatchedCall(const Invocation& call, std::int64_t level)
      : call_(call), parameters_(call.signature().parameters), bound_(call), level_(level) {
    for_each_tensor(call.inputs(), [&](std::size_t /*index*/, const at::Tensor& tensor) {
      if (is_batched(tensor)) size_ = unwrap(tensor).sym_size(0);
    });
  }

  /// The returned outputs, with the batch axis first.
  [[nodiscard]] torch::jit::Stack run() const {
    if (!call_.signature().dynamic_variables.empty()) {
      refuse(call_.definition.name,
             ": under vmap, its dyn extents could differ between the items. ",
             "Call it in a loop.");
    }
    bool one_call = call_.signature().rowwise && has_kernel_for_one_more_axis();
    for_each_tensor(call_.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
      if (is_batched(tensor) && !parameters_[index].leading) one_call = false;
      if (is_batched(tensor) || !parameters_[index].mut) return;
      refuse(call_.definition.name, ": under vmap, '", parameters_[index].name, "' is written in ",
             "place but is not batched, while another input is. Batch it too.");
    });
    if (one_call) return run_as_rows();
    if (is_only_a_formula()) return run_as_formula();
    const std::int64_t count = size_.guard_int(__FILE__, __LINE__);
    return count == 0 ? empty_results() : run_in_loop(call_, level_, count);
  }

 private:
  [[nodiscard]] bool is_batched(const at::Tensor& tensor) const {
    return at::functorch::isBatchedAtLevel(tensor, level_);
  }

  [[nodiscard]] at::Tensor unwrap(const at::Tensor& batched) const {
    return batch_first(batched, level_);
  }

  [[nodiscard]] bool has_kernel_for_one_more_axis() const {
    VariantKey key = bound_.variant_key();
    ++key.leading_rank;
    return call_.definition.server_of(key) != Server::kFormula || has_no_kernel();
  }

  [[nodiscard]] bool has_no_kernel() const {
    return call_.definition.server_of(bound_.variant_key()) == Server::kFormula;
  }

  [[nodiscard]] bool is_only_a_formula() const {
    return has_no_kernel() && call_.definition.op->has_formula() &&
           call_.definition.backward == nullptr && !call_.signature().has_mut;
  }

  [[nodiscard]] torch::jit::Stack run_as_formula() const {
    const Results results =
        apply_to_batch(*call_.definition.op->formula(), operands_to_keep(call_), level_, size_);
    torch::jit::Stack returned;
    for (const Parameter& output : call_.outputs()) {
      if (output.saved) continue;
      const at::Tensor& result = results[returned.size()];
      returned.emplace_back(output.nograd && result.defined() ? result.detach() : result);
    }
    return returned;
  }

  [[nodiscard]] torch::jit::Stack run_as_rows() const {
    torch::jit::Stack stack(call_.inputs().begin(), call_.inputs().end());
    for (std::size_t index = 0; index < stack.size(); ++index) {
      if (tensor_in(stack[index]) == nullptr || !parameters_[index].leading) continue;
      const at::Tensor& given = stack[index].toTensor();
      at::Tensor rows = is_batched(given) ? unwrap(given) : given.unsqueeze(0);
      const std::size_t rank = 1 + bound_->leading().size() + parameters_[index].extents.size();
      while (rows.sym_sizes().size() < rank) rows = rows.unsqueeze(1);
      if (!is_batched(given)) {
        std::vector<c10::SymInt> shape = rows.sym_sizes().vec();
        shape[0] = size_;
        rows = rows.expand_symint(shape);
      }
      stack[index] = std::move(rows);
    }
    call_.handle.callBoxed(stack);
    return stack;
  }

  [[nodiscard]] torch::jit::Stack empty_results() const {
    torch::jit::Stack results;
    for (const Parameter& output : call_.outputs()) {
      if (!call_.returns(output)) continue;
      results.emplace_back(bound_->exists(output) ? empty_result(output) : at::Tensor());
    }
    return results;
  }

  /// No kernel runs. It is made of no elements of each input, whose gradients are then zeros.
  [[nodiscard]] at::Tensor empty_result(const Parameter& output) const {
    const c10::ScalarType dtype = bound_.dtype_of(output);
    std::vector<at::Tensor> parts{at::empty({0}, at::TensorOptions(dtype).device(bound_.device()))};
    for_each_tensor(call_.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
      if (output.nograd || parameters_[index].nograd) return;
      if (!is_inexact(parts[0]) || !is_inexact(tensor)) return;
      const at::Tensor whole = is_batched(tensor) ? unwrap(tensor) : tensor;
      const at::Tensor none = whole.unsqueeze(0).slice(0, 0, 0).flatten();
      parts.push_back((c10::isComplexType(dtype) ? none : at::real(none)).to(dtype));
    });
    auto shape = bound_.shape_of(output);
    shape.insert(shape.begin(), 0);
    return at::cat(parts).reshape_symint(shape);
  }

  const Invocation& call_;
  const std::vector<Parameter>& parameters_;
  BoundCall<SymbolicSizes> bound_;
  std::int64_t level_;
  c10::SymInt size_;
};

}  // namespace

void run_batched(const Invocation& call) {
  autocast_inputs(call);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer) refuse(call.definition.name, ": an input has escaped from the vmap that batched it.");
  const std::int64_t level = layer->layerId();
  bool any_batched = false;
  for_each_tensor(call.inputs(), [&](std::size_t /*index*/, const at::Tensor& tensor) {
    any_batched |= at::functorch::isBatchedAtLevel(tensor, level);
  });
  if (!any_batched) {
    call.handle.callBoxed(call.stack);
    return;
  }
  const torch::jit::Stack results = BatchedCall(call, level).run();
  torch::jit::drop(call.stack, call.signature().input_count);
  for (const c10::IValue& result : results) {
    const at::Tensor* tensor = tensor_in(result);
    call.stack.emplace_back(tensor == nullptr ? at::Tensor()
                                              : at::functorch::makeBatched(*tensor, 0, level));
  }
}

}  // namespace opbridge
