// The vmap rule of every op: one call where `@rowwise` allows it, and otherwise a loop.
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "bridge/ops/bound_call.h"

namespace opbridge {
namespace {

class BatchedCall {
 public:
  // Binding the tensors as the caller sees them keeps the batch axis from passing for another.
  BatchedCall(const Invocation& call, std::int64_t level)
      : call_(call), parameters_(call.signature().parameters), bound_(call) {
    for (const c10::IValue& input : call.inputs()) {
      const at::Tensor* tensor = tensor_in(input);
      const bool batched = tensor != nullptr && at::functorch::isBatchedAtLevel(*tensor, level);
      batched_.push_back(batched);
      inputs_.push_back(input);
      if (!batched) continue;
      const auto [value, axis] = at::functorch::unwrapTensorAtLevel(*tensor, level);
      inputs_.back() = value.movedim(axis.value_or(0), 0);
      size_ = value.sym_size(axis.value_or(0));
    }
  }

  /// The returned outputs, with the batch axis first.
  [[nodiscard]] torch::jit::Stack run() const {
    bool one_call = call_.signature().rowwise && has_kernel_for_one_more_axis();
    for (std::size_t index = 0; index < inputs_.size(); ++index) {
      if (batched_[index] && !parameters_[index].leading) one_call = false;
      if (batched_[index] || !parameters_[index].mut || inputs_[index].isNone()) continue;
      refuse(call_.definition.name, ": under vmap, '", parameters_[index].name, "' is written in ",
             "place but is not batched, while another input is. Batch it too.");
    }
    if (one_call) return run_as_rows();
    const std::int64_t count = size_.guard_int(__FILE__, __LINE__);
    return count == 0 ? empty_results() : run_in_loop(count);
  }

 private:
  [[nodiscard]] bool has_kernel_for_one_more_axis() const {
    VariantKey key = bound_.variant_key();
    ++key.leading_rank;
    return call_.definition.variants.find(key) != nullptr;
  }

  [[nodiscard]] torch::jit::Stack run_as_rows() const {
    torch::jit::Stack stack = inputs_;
    for (std::size_t index = 0; index < stack.size(); ++index) {
      if (tensor_in(stack[index]) == nullptr || !parameters_[index].leading) continue;
      at::Tensor rows = stack[index].toTensor();
      if (!batched_[index]) rows = rows.unsqueeze(0);
      const std::size_t rank = 1 + bound_->leading().size() + parameters_[index].extents.size();
      while (rows.sym_sizes().size() < rank) rows = rows.unsqueeze(1);
      if (!batched_[index]) {
        std::vector<c10::SymInt> shape = rows.sym_sizes().vec();
        shape[0] = size_;
        rows = rows.expand_symint(shape);
      }
      stack[index] = std::move(rows);
    }
    call_.handle.callBoxed(stack);
    return stack;
  }

  [[nodiscard]] torch::jit::Stack run_in_loop(std::int64_t count) const {
    std::vector<std::vector<at::Tensor>> pieces(call_.handle.schema().returns().size());
    for (std::int64_t item = 0; item < count; ++item) {
      torch::jit::Stack stack = inputs_;
      for (std::size_t index = 0; index < stack.size(); ++index) {
        if (batched_[index]) stack[index] = stack[index].toTensor().select(0, item);
      }
      call_.handle.callBoxed(stack);
      for (std::size_t index = 0; index < stack.size(); ++index) {
        if (const at::Tensor* piece = tensor_in(stack[index])) pieces[index].push_back(*piece);
      }
    }
    torch::jit::Stack results;
    for (const auto& list : pieces)
      results.emplace_back(list.empty() ? at::Tensor() : at::stack(list));
    return results;
  }

  [[nodiscard]] torch::jit::Stack empty_results() const {
    torch::jit::Stack results;
    for (const Parameter& output : call_.outputs()) {
      if (!call_.returns(output)) continue;
      results.emplace_back(at::Tensor());
      if (!bound_->exists(output)) continue;
      auto shape = bound_.shape_of(output);
      shape.insert(shape.begin(), 0);
      results.back() = at::empty_symint(
          shape, at::TensorOptions(bound_.dtype_of(output)).device(bound_.device()));
    }
    return results;
  }

  const Invocation& call_;
  const std::vector<Parameter>& parameters_;
  BoundCall<SymbolicSizes> bound_;
  /// Unwrapped, with the batch axis first.
  torch::jit::Stack inputs_;
  std::vector<bool> batched_;
  c10::SymInt size_;
};

}  // namespace

void run_batched(const Invocation& call) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer) refuse(call.definition.name, ": an input has escaped from the vmap that batched it.");
  const std::int64_t level = layer->layerId();
  const auto is_batched = [level](const c10::IValue& input) {
    return tensor_in(input) != nullptr && at::functorch::isBatchedAtLevel(input.toTensor(), level);
  };
  if (std::none_of(call.inputs().begin(), call.inputs().end(), is_batched)) {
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
