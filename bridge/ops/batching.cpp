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
    const std::int64_t count = size_.guard_int(__FILE__, __LINE__);
    return count == 0 ? empty_results() : run_in_loop(count);
  }

 private:
  [[nodiscard]] bool is_batched(const at::Tensor& tensor) const {
    return at::functorch::isBatchedAtLevel(tensor, level_);
  }

  /// With the batch axis first.
  [[nodiscard]] at::Tensor unwrap(const at::Tensor& batched) const {
    const auto [value, axis] = at::functorch::unwrapTensorAtLevel(batched, level_);
    return value.movedim(axis.value_or(0), 0);
  }

  [[nodiscard]] bool has_kernel_for_one_more_axis() const {
    VariantKey key = bound_.variant_key();
    ++key.leading_rank;
    return call_.definition.variants.find(key) != nullptr;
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

  [[nodiscard]] torch::jit::Stack run_in_loop(std::int64_t count) const {
    std::vector<std::vector<at::Tensor>> pieces(call_.handle.schema().returns().size());
    for (std::int64_t item = 0; item < count; ++item) {
      torch::jit::Stack stack;
      for (const c10::IValue& input : call_.inputs()) {
        stack.push_back(map_tensors(input, [&](const at::Tensor& tensor) {
          return is_batched(tensor) ? unwrap(tensor).select(0, item) : tensor;
        }));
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
  std::int64_t level_;
  c10::SymInt size_;
};

}  // namespace

void run_batched(const Invocation& call) {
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
