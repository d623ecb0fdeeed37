// The first run goes through the checks and layout rules of an eager call. If the kernel could take
// every tensor as it was, later runs only put new addresses into that call's arguments.
#include "bridge/steps/op_step.h"

#include <algorithm>
#include <atomic>
#include <forward_list>
#include <utility>

#include "bridge/ops/audit.h"
#include "bridge/ops/recorded_call.h"
#include "bridge/ops/registry.h"
#include "bridge/steps/boxed_call.h"
#include "bridge/steps/tensors.h"
#include "kernels/base/brief_lock.h"

namespace opbridge {
namespace {

class OpStep final : public BackendStep {
 public:
  OpStep(const Call& call, const Extents& extents, const Operator& op)
      : boxed_(call, extents), op_(op), picks_(call.picks) {}

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> /*returned*/) const override {
    const Definition* definition = op_.definition.load(std::memory_order_acquire);
    const Replay* replay = latest_.load(std::memory_order_acquire);
    if (replay != nullptr && replay->definition == definition && !Audit::is_on() &&
        run_again(*replay, operands, results)) {
      return;
    }
    run_as_eager(definition, operands, results);
  }

 private:
  using Tensors = std::span<const DLTensor* const>;

  struct Replay {
    const Definition* definition;
    RecordedCall call;
    /// For each of its tensors, a position among the operands and then the results. One past those
    /// stands for an output that the graph does not read.
    std::vector<std::size_t> sources;
  };

  /// False if an address is less aligned than the kernel needs.
  static bool run_again(const Replay& replay, Tensors operands, Tensors results) {
    const RecordedCall& recorded = replay.call;
    KernelCall& call = *KernelCall::current();
    c10::SmallVector<OpbridgeValue, 16> values(recorded.values.begin(), recorded.values.end());
    c10::SmallVector<DLTensor, 8> views;
    views.reserve(recorded.tensors.size());
    for (const RecordedCall::Tensor& tensor : recorded.tensors) {
      const std::size_t source = replay.sources[views.size()];
      const std::size_t result = source - operands.size();
      DLTensor& view = views.emplace_back(tensor.view);
      view.data = source < operands.size()  ? operands[source]->data
                  : result < results.size() ? results[result]->data
                                            : call.workspace(tensor.bytes);
      if ((reinterpret_cast<std::uintptr_t>(view.data) & (tensor.alignment - 1)) != 0) return false;
      if (view.data == nullptr && tensor.bytes != 0)
        refuse(replay.definition->name, ": ", call.take_error());
      values[tensor.argument].pointer = &view;
    }
    if (call.run(recorded.kernel, values.data(), const_cast<int*>(recorded.codes.data()),
                 static_cast<int>(values.size())))
      return true;
    refuse(replay.definition->name, ": the kernel failed: ", call.take_error());
  }

  void run_as_eager(const Definition* definition, Tensors operands, Tensors results) const {
    if (definition == nullptr) {
      refuse(op_.name, ": the module that was loaded last has no such op. Load one that has.");
    }
    const BelowAutograd below;
    std::vector<at::Tensor> tensors;
    for (const DLTensor* tensor : operands) tensors.push_back(borrow_tensor(*tensor));
    torch::jit::Stack stack = boxed_.stack_for(tensors);
    const Invocation call{*definition, boxed_.op(), {}, stack, boxed_.op() == op_.with_saved};
    for (const DLTensor* tensor : results.first(picks_.size()))
      tensors.push_back(borrow_tensor(*tensor));

    std::vector<at::Tensor> outputs;
    std::size_t returned = 0;
    for (const Parameter& output : call.outputs()) {
      const auto pick = call.returns(output) ? std::ranges::find(picks_, returned++) : picks_.end();
      outputs.push_back(pick == picks_.end() ? at::Tensor()
                                             : tensors[operands.size() + (pick - picks_.begin())]);
    }
    if (std::optional<RecordedCall> recorded = run_kernel_into(call, outputs)) {
      remember({definition, std::move(*recorded)}, tensors, operands.size() + results.size());
    }
  }

  void remember(Replay replay, const std::vector<at::Tensor>& tensors, std::size_t unread) const {
    for (const RecordedCall::Tensor& tensor : replay.call.tensors) {
      const auto found = std::ranges::find(tensors, tensor.given, &at::Tensor::unsafeGetTensorImpl);
      replay.sources.push_back(found == tensors.end() ? unread : found - tensors.begin());
    }
    const auto lock = lock_briefly(this);
    if (!replays_.empty() && replays_.front().definition == replay.definition) return;
    latest_.store(&replays_.emplace_front(std::move(replay)), std::memory_order_release);
  }

  BoxedCall boxed_;
  const Operator& op_;
  std::vector<std::size_t> picks_;
  /// One for each load of the module. Another thread may still be using an old one.
  mutable std::forward_list<Replay> replays_;
  mutable std::atomic<const Replay*> latest_ = nullptr;
};

}  // namespace

bool is_plain_op(const std::string& op) {
  const Definition* definition = find_definition(op);
  if (definition == nullptr) return false;
  const c10::OperatorHandle handle = find_op(op);
  return handle == definition->op->handle || handle == definition->op->with_saved;
}

std::shared_ptr<const BackendStep> make_op_step(const Call& call, const Extents& extents) {
  const Definition* definition = find_definition(call.op);
  if (definition == nullptr) {
    refuse(call.op, ": the module that was loaded last has no such op. Load one that has.");
  }
  return std::make_shared<const OpStep>(call, extents, *definition->op);
}

}  // namespace opbridge
