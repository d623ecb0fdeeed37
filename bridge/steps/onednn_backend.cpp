// The backend that runs convolutions and dense layers on the oneDNN inside PyTorch.
//
// The residual and the activation take one pass of opbridge's own over oneDNN's result, because
// oneDNN's fused activations turn NaN into numbers.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>

#include "bridge/steps/tensors.h"
#include "graph/ir/edit.h"
#include "graph/offload/backend.h"
#include "graph/offload/native/epilogue_source.h"
#include "graph/offload/native/matmul.h"

namespace opbridge {
namespace {

using StepTensors = std::span<const DLTensor* const>;

std::optional<c10::OperatorHandle> find_onednn_op(const char* name) {
  const auto op = c10::Dispatcher::singleton().findSchema({std::string("mkldnn::") + name, ""});
  return op && op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ? op : std::nullopt;
}

at::Tensor call_onednn(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  const BelowAutograd below;
  op.callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

at::Tensor borrow_floats(const float* data, std::vector<std::int64_t> shape,
                         std::vector<std::int64_t> strides) {
  return borrow_tensor({const_cast<float*>(data), kCpu, static_cast<std::int32_t>(shape.size()),
                        to_dlpack(DType::kFloat32), shape.data(), strides.data()});
}

/// A convolution if `IsConvolution`, or else a dense layer.
template <bool IsConvolution>
class OnednnLayer final : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    if (!(composite.is_cpu_float32() || suits_onednn_bfloat16(composite)) ||
        !EpilogueSource::can_read(composite) || !find_onednn_op(kRun) || !find_onednn_op(kPack)) {
      return false;
    }
    const bool is_frozen = composite.find(Role::kWeight)->constant.has_value();
    // A training step would have to transform each saved value back for the backward pass.
    if (IsConvolution)
      return composite.results[0].shape.size() == 4 && (is_frozen || !composite.data_is_saved);
    const Value& result = composite.results[0];
    return is_frozen && has_strides(result, contiguous_strides(result.shape)) &&
           has_contiguous_rows(composite.find(Role::kResidual));
  }

  OnednnLayer(const Composite& composite, const Host& host)
      : machine_(host),
        op_(*find_onednn_op(kRun)),
        name_(composite.name()),
        dtype_(composite.precision == DType::kFloat32 ? at::kFloat : at::kBFloat16),
        epilogue_(composite) {
    if (IsConvolution) {
      const auto& root = composite.as<Convolution>();
      settings_ = {root.padding, root.strides, root.dilation, root.groups};
    }
    const Value& weight = *composite.find(Role::kWeight);
    if (weight.constant) {
      const std::vector<float> floats = floats_of(weight);
      const std::vector<std::int64_t> shape = evaluate(weight.shape, {});
      torch::jit::Stack stack{
          borrow_floats(floats.data(), shape, compact_strides(shape)).to(dtype_)};
      stack.insert(stack.end(), settings_.begin(), settings_.end());
      stack.emplace_back();
      if (IsConvolution) stack.back() = typical_shape(*composite.find(Role::kData));
      packed_ = call_onednn(*find_onednn_op(kPack), std::move(stack));
    }
    settings_.insert(settings_.end(), {"none", c10::List<std::optional<c10::Scalar>>(), ""});
  }

  void run(StepTensors operands, StepTensors results, std::span<Buffer> returned) const override {
    const BelowAutograd below;
    std::vector<float> spare;
    cpu::Epilogue epilogue = epilogue_(operands, spare);
    const std::int64_t channels = results[0]->shape[1];
    torch::jit::Stack stack{borrow_tensor(*operands[0]).to(dtype_),
                            packed_.defined() ? packed_ : borrow_tensor(*operands[1]),
                            c10::IValue()};
    const bool widens = results[0]->dtype.bits != 8 * c10::elementSize(dtype_);
    if (epilogue.bias != nullptr && !widens)
      stack[2] = borrow_floats(std::exchange(epilogue.bias, nullptr), {channels}, {1}).to(dtype_);
    stack.insert(stack.end(), settings_.begin(), settings_.end());
    at::Tensor result = call_onednn(op_, std::move(stack));
    const std::int64_t rows = result.numel() / channels;
    at::Tensor narrow;
    if (widens) {
      narrow = result.contiguous(IsConvolution ? at::MemoryFormat::ChannelsLast
                                               : at::MemoryFormat::Contiguous);
      result = at::empty_like(narrow, at::kFloat);
    }
    returned[0] = take_memory(std::move(result), *results[0], name_);
    const cpu::Pointer output(returned[0].data, values_in(results[0]).type);
    if (widens || epilogue.residual || epilogue.activation.kind != cpu::Activation::Kind::kNone) {
      const cpu::ConstPointer sums =
          widens ? cpu::ConstPointer(narrow.const_data_ptr(), cpu::Precision::kBFloat16)
                 : cpu::ConstPointer(output);
      cpu::apply_epilogue(machine_, sums, output, rows, channels, epilogue);
    }
  }

 private:
  static constexpr const char* kRun =
      IsConvolution ? "_convolution_pointwise" : "_linear_pointwise";
  static constexpr const char* kPack =
      IsConvolution ? "_reorder_convolution_weight" : "_reorder_linear_weight";

  /// oneDNN chooses the weights' order for this shape, and reorders them in any run that needs
  /// another.
  static std::vector<std::int64_t> typical_shape(const Value& data) {
    std::vector<std::int64_t> shape{data.shape[0].constant().value_or(1)};
    for (const Size& extent : std::span(data.shape).subspan(1)) {
      shape.push_back(static_cast<std::int64_t>(extent.typical()));
    }
    return shape;
  }

  cpu::Machine machine_;
  c10::OperatorHandle op_;
  std::string name_;
  /// Of oneDNN's operands and result.
  at::ScalarType dtype_;
  EpilogueSource epilogue_;
  /// The op's arguments after its tensors.
  torch::jit::Stack settings_;
  at::Tensor packed_;
};

const bool kOnednnIsRegistered = register_backend({
    .name = "onednn",
    .priority = 10,
    .returns_results = true,
    .patterns = {pattern_of<Convolution, OnednnLayer<true>>(Pattern::Layout::kChannelsLast,
                                                            Pattern::Epilogue::kAny),
                 pattern_of<Dense, OnednnLayer<false>>(Pattern::Layout::kAsGiven,
                                                       Pattern::Epilogue::kAny)},
});

}  // namespace
}  // namespace opbridge
