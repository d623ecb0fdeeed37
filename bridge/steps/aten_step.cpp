#include "bridge/steps/aten_step.h"

#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "bridge/host/convert.h"
#include "bridge/host/torch_host.h"
#include "bridge/ops/registry.h"
#include "bridge/steps/boxed_call.h"
#include "bridge/steps/default_dtype.h"
#include "bridge/steps/tensors.h"
#include "kernels/base/error.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {
namespace {

/// If an op has kept a tensor that it was lent, gives that tensor a copy of the memory.
void take_back(const at::Tensor& lent) {
  if (lent.use_count() == 1 && lent.storage().use_count() == 1) return;
  const at::Tensor copy = copy_with_strides(lent, lent.strides());
  lent.storage().set_data_ptr_noswap(copy.storage().set_data_ptr({}));
}

class AtenStep final : public BackendStep {
 public:
  AtenStep(const Call& call, const Extents& extents)
      : name_(call.op),
        boxed_(call, extents),
        picks_(call.picks),
        default_dtype_(to_torch(call.default_float)),
        may_keep_tensors_(!call.is_aten() && find_definition(call.op) == nullptr),
        no_capture_(boxed_.op().hasTag(at::Tag::cudagraph_unsafe)),
        // It divides by the query's length. Eager attention never calls it with none.
        crashes_on_nothing_(call.traits->root == OpTraits::Root::kAttention) {
    for (const auto& [name, argument] : call.arguments) {
      const auto* tensor = argument.as<Attribute::Tensor>();
      if (tensor != nullptr && tensor->whole)
        written_.insert(written_.end(), {tensor->position, *tensor->whole});
    }
  }

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> returned) const override {
    const KernelCall* run = no_capture_ ? KernelCall::current() : nullptr;
    if (run != nullptr && run->device().device_type != kDLCPU) {
      refuse_if_capturing(name_, torch_host(), run->device());
    }
    const BelowAutograd below;
    c10::SmallVector<at::Tensor, 4> tensors = call(operands, results);
    for (std::size_t at = 0; at < picks_.size(); ++at) {
      at::Tensor result =
          picks_[at] < tensors.size() ? std::move(tensors[picks_[at]]) : at::Tensor();
      returned[at] = take_memory(std::move(result), *results[at], name_);
    }
  }

 private:
  /// Leaves no other reference to the results.
  [[nodiscard]] c10::SmallVector<at::Tensor, 4> call(
      std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results) const {
    c10::SmallVector<at::Tensor, 4> given;
    for (const DLTensor* operand : operands) {
      // Another library's op might keep a tensor, which would then point into the arena.
      const bool is_copied = may_keep_tensors_ && std::ranges::count(written_, given.size()) == 0;
      given.push_back(is_copied ? borrow_tensor(*operand).clone() : borrow_tensor(*operand));
    }
    torch::jit::Stack stack = boxed_.stack_for(given);
    if (c10::get_default_dtype_as_scalartype() != default_dtype_ && !picks_.empty()) {
      const c10::ScalarType result = to_torch(from_dlpack(results[0]->dtype).value());
      spell_out_default_dtype(boxed_.op(), stack, default_dtype_, result);
    }
    if (crashes_on_nothing_ && stack.front().toTensor().numel() == 0) {
      refuse(name_, ": its query is empty, and it was traced for one that is not. Compile the ",
             "graph again.");
    }
    const auto reclaim = c10::make_scope_exit([&] {
      for (const std::size_t at : may_keep_tensors_ ? written_ : std::vector<std::size_t>())
        take_back(given[at]);
    });
    boxed_.op().callBoxed(stack);
    c10::SmallVector<at::Tensor, 4> tensors;
    const auto add = [&](const c10::IValue& value) {
      tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    };
    for (const c10::IValue& value : stack) {
      if (value.isList() && stack.size() == 1) {
        std::ranges::for_each(value.toListRef(), add);
      } else {
        add(value);
      }
    }
    return tensors;
  }

  std::string name_;
  BoxedCall boxed_;
  std::vector<std::size_t> picks_;
  /// Positions among the operands.
  std::vector<std::size_t> written_;
  c10::ScalarType default_dtype_;
  bool may_keep_tensors_;
  bool no_capture_;
  bool crashes_on_nothing_;
};

}  // namespace

std::shared_ptr<const BackendStep> make_aten_step(const Call& call, const Extents& extents) {
  return std::make_shared<const AtenStep>(call, extents);
}

}  // namespace opbridge
