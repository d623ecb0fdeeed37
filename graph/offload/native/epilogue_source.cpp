#include "graph/offload/native/epilogue_source.h"

#include <opbridge/half.h>

#include <algorithm>

namespace opbridge {
namespace {

/// oneDNN has kernels for AMX, which multiplies many times as fast as vectors do. ATen calls those
/// for bfloat16 tensors, and the `onednn` backend for the layers of a float32 model.
bool is_better_on_amx(const Composite& composite) {
  constexpr double kMostVectorRows = 8;
  if (!cpu_extensions().amx || composite.precision != DType::kBFloat16) return false;
  const Value& data = composite.operands[0].value;
  const bool is_layer = composite.is<Convolution>() || composite.is<Dense>();
  if (is_layer && !suits_onednn_bfloat16(composite)) return false;
  if (composite.is<Convolution>()) return data.dtype == DType::kBFloat16 || data.shape.size() == 4;
  return (data.dtype == DType::kBFloat16 || composite.is<Dense>()) &&
         data.shape.end()[-2].typical() > kMostVectorRows;
}

}  // namespace

cpu::Precision precision_of(DType dtype) {
  if (dtype == DType::kInt8) return cpu::Precision::kInt8;
  return dtype == DType::kBFloat16 ? cpu::Precision::kBFloat16 : cpu::Precision::kFloat32;
}

cpu::Pointer values_in(const DLTensor* tensor) {
  return {tensor->data,
          tensor->dtype.bits == 16 ? cpu::Precision::kBFloat16 : cpu::Precision::kFloat32};
}

bool EpilogueSource::can_read(const Composite& composite) {
  const Value* bias = composite.find(Role::kBias);
  return bias == nullptr || bias->constant || bias->strides[0] == 1 || bias->shape[0] == 1;
}

EpilogueSource::EpilogueSource(const Composite& composite)
    : live_bias_(composite.position(Role::kBias)),
      residual_(composite.position(Role::kResidual)),
      activation_(composite.activation) {
  const Value* bias = composite.find(Role::kBias);
  if (bias != nullptr && bias->constant) bias_ = floats_of(*bias);
  if (const Value* scale = composite.find(Role::kScale)) scale_ = floats_of(*scale);
}

cpu::Epilogue EpilogueSource::operator()(std::span<const DLTensor* const> operands,
                                         std::vector<float>& spare) const {
  cpu::Epilogue epilogue{.bias = bias_.empty() ? nullptr : bias_.data(),
                         .activation = activation_,
                         .scale = scale_.empty() ? nullptr : scale_.data()};
  if (live_bias_) {
    const cpu::Pointer bias = values_in(operands[*live_bias_]);
    if (!bias.is_float())
      spare.assign(bias.as<BFloat16>(), bias.as<BFloat16>() + operands[*live_bias_]->shape[0]);
    epilogue.bias = bias.is_float() ? bias.as() : spare.data();
  }
  if (residual_) {
    const DLTensor* residual = operands[*residual_];
    epilogue.residual = values_in(residual);
    epilogue.residual_stride = residual->ndim == 2 ? residual->strides[0] : residual->shape[1];
  }
  return epilogue;
}

bool is_cpu_narrow(const Composite& composite) {
  const auto is_float = [](const Value& value) {
    return value.dtype == DType::kFloat32 || value.dtype == DType::kBFloat16;
  };
  const auto suits = [&](const Composite::Operand& operand) {
    const bool holds_bytes = operand.role == Role::kWeight && composite.precision == DType::kInt8;
    return holds_bytes ? operand.value.dtype == DType::kInt8 && operand.value.constant
                       : is_float(operand.value);
  };
  return composite.precision != DType::kFloat32 &&
         std::ranges::all_of(composite.results, is_float) &&
         std::ranges::all_of(composite.operands, suits);
}

bool suits_onednn_bfloat16(const Composite& composite) {
  // With no AVX-512, oneDNN has no bfloat16.
  return composite.precision == DType::kBFloat16 && is_cpu_narrow(composite) && cpu_level() == 4 &&
         composite.find(Role::kWeight)->shape[1].constant().value_or(1) % 2 == 0;
}

bool can_run_natively(const Composite& composite) {
  // Without fused multiply-adds, the libraries are faster in float32.
  const bool suits = composite.is_cpu_float32()
                         ? cpu_level() >= 3
                         : is_cpu_narrow(composite) && !is_better_on_amx(composite);
  return suits && EpilogueSource::can_read(composite);
}

}  // namespace opbridge
