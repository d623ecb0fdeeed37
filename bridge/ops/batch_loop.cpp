#include "bridge/ops/batch_loop.h"

#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/stack.h>

#include "bridge/ops/slot.h"

namespace opbridge {
namespace {

bool requires_grad_at_any_level(const at::Tensor& tensor) {
  const at::Tensor* inner = wrapped_by(tensor);
  return tensor.requires_grad() || (inner != nullptr && requires_grad_at_any_level(*inner));
}

bool may_be_recorded(const Invocation& call) {
  bool tracked = false;
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    tracked |= !call.signature().parameters[index].nograd && requires_grad_at_any_level(tensor);
  });
  return tracked && at::GradMode::is_enabled();
}

class BatchLoop {
 public:
  BatchLoop(const Invocation& call, std::int64_t level, std::int64_t count)
      : call_(call), level_(level), count_(count), recorded_(may_be_recorded(call)) {
    const std::vector<bool> overwritten = inspect_memory(call);
    for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
      inputs_.push_back(call.signature().parameters[index].mut
                            ? split_written(call.signature().parameters[index], tensor)
                            : split_read(tensor, overwritten[inputs_.size()]));
    });
  }

  [[nodiscard]] torch::jit::Stack run() const {
    std::vector<std::vector<at::Tensor>> pieces(call_.handle.schema().returns().size());
    for (std::int64_t item = 0; item < count_; ++item) {
      const torch::jit::Stack results = run_item(item);
      for (std::size_t index = 0; index < results.size(); ++index) {
        if (const at::Tensor* piece = tensor_in(results[index])) pieces[index].push_back(*piece);
      }
    }
    for (const Split& input : inputs_) {
      if (input.destination.defined()) input.destination.copy_(at::stack(input.items));
    }
    torch::jit::Stack results;
    for (const auto& list : pieces)
      results.emplace_back(list.empty() ? at::Tensor() : at::stack(list));
    return results;
  }

 private:
  struct Split {
    std::vector<at::Tensor> items;
    /// Defined if the items are copies, which go here once they are written.
    at::Tensor destination;
  };

  /// One unbind, since the backward of each select would fill a whole batch with zeros.
  [[nodiscard]] Split split_read(const at::Tensor& tensor, bool is_overwritten) const {
    const bool is_batched = at::functorch::isBatchedAtLevel(tensor, level_);
    at::Tensor whole = is_batched ? batch_first(tensor, level_) : tensor;
    if (is_overwritten) whole = whole.clone();
    return {is_batched ? whole.unbind() : std::vector(count_, whole)};
  }

  /// A recorded write to one view would make all the others require grad, and they could then not
  /// be written. Such items are written in copies.
  [[nodiscard]] Split split_written(const Parameter& parameter, const at::Tensor& tensor) const {
    const at::Tensor whole = batch_first(tensor, level_);
    const bool in_copies = recorded_ && !parameter.nograd && is_inexact(tensor);
    Split split{{}, in_copies ? whole : at::Tensor()};
    for (std::int64_t item = 0; item < count_; ++item) {
      const at::Tensor view = whole.select(0, item);
      split.items.push_back(in_copies ? view.clone() : view);
    }
    return split;
  }

  [[nodiscard]] torch::jit::Stack run_item(std::int64_t item) const {
    torch::jit::Stack stack;
    auto split = inputs_.begin();
    for (const c10::IValue& input : call_.inputs()) {
      stack.push_back(
          map_tensors(input, [&](const at::Tensor& /*tensor*/) { return split++->items[item]; }));
    }
    call_.handle.callBoxed(stack);
    return stack;
  }

  const Invocation& call_;
  std::int64_t level_;
  std::int64_t count_;
  bool recorded_;
  /// One for each tensor, those in lists included.
  std::vector<Split> inputs_;
};

}  // namespace

at::Tensor batch_first(const at::Tensor& batched, std::int64_t level) {
  const auto [value, axis] = at::functorch::unwrapTensorAtLevel(batched, level);
  return value.movedim(axis.value_or(0), 0);
}

torch::jit::Stack run_in_loop(const Invocation& call, std::int64_t level, std::int64_t count) {
  return BatchLoop(call, level, count).run();
}

}  // namespace opbridge
