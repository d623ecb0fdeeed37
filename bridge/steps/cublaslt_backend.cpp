// The backend that hands a dense layer's GELU to cuBLASLt, which then writes its result once.
//
// It takes only the tanh form, and only in 16 bits, where the library's approximation is within the
// rounding. It never takes ReLU, since the library does not promise to keep a NaN.
#include <ATen/ops/_addmm_activation.h>

#include "bridge/steps/tensors.h"
#include "graph/offload/backend.h"

namespace opbridge {
namespace {

class CublasltDense final : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    return composite.device.device_type == kDLCUDA &&
           (composite.is_all(DType::kFloat16) || composite.is_all(DType::kBFloat16)) &&
           composite.find(Role::kBias) != nullptr && composite.find(Role::kResidual) == nullptr &&
           composite.activation.kind == cpu::Activation::Kind::kGeluTanh;
  }

  CublasltDense(const Composite& composite, const Host& /*host*/)
      : name_(composite.name()), weight_(composite, Role::kWeight), bias_(composite, Role::kBias) {}

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> returned) const override {
    const BelowAutograd below;
    at::Tensor result =
        at::_addmm_activation(bias_(operands), borrow_tensor(*operands[0]), weight_(operands).t(),
                              /*beta=*/1, /*alpha=*/1, /*use_gelu=*/true);
    returned[0] = take_memory(std::move(result), *results[0], name_);
  }

 private:
  /// A constant, or else one of each run's operands.
  class Parameter {
   public:
    Parameter(const Composite& composite, Role role)
        : position_(composite.position(role)),
          value_(*composite.find(role)),
          device_(composite.device) {}

    at::Tensor operator()(std::span<const DLTensor* const> operands) const {
      if (position_) return borrow_tensor(*operands[*position_]);
      std::vector<std::int64_t> shape = evaluate(value_.shape, {});
      std::vector<std::int64_t> strides = evaluate(value_.strides, {});
      return borrow_tensor({const_cast<void*>(value_.constant->data), device_,
                            static_cast<std::int32_t>(shape.size()), to_dlpack(value_.dtype),
                            shape.data(), strides.data()});
    }

   private:
    std::optional<std::size_t> position_;
    Value value_;
    DLDevice device_;
  };

  std::string name_;
  Parameter weight_;
  Parameter bias_;
};

const bool kCublasltIsRegistered = register_backend({
    .name = "cublaslt",
    .priority = 10,
    .returns_results = true,
    .patterns = {pattern_of<Dense, CublasltDense>(Pattern::Layout::kAsGiven,
                                                  Pattern::Epilogue::kAny)},
});

}  // namespace
}  // namespace opbridge
