// A call's inputs, checked against its signature, with real or with symbolic sizes.
#pragma once

#include <c10/core/SymInt.h>
#include <c10/util/SmallVector.h>

#include "bridge/host/convert.h"
#include "bridge/ops/operator.h"
#include "kernels/signature/bind.h"

namespace opbridge {

/// Checks become run-time assertions for sizes that depend on data, instead of failing to trace.
struct SymbolicSizes {
  using Int = c10::SymInt;

  static bool holds_equal(const Int& a, const Int& b) {
    return a.sym_eq(b).expect_true(__FILE__, __LINE__);
  }
  static bool holds_nonnegative(const Int& a) {
    return a.sym_ge(0).expect_true(__FILE__, __LINE__);
  }
  static bool is_known_as(const Int& a, std::int64_t value) {
    return a.sym_eq(value).guard_or_false(__FILE__, __LINE__);
  }

  static std::optional<Int> apply(Extent::Op op, const Int& a, const Int& b) {
    using enum Extent::Op;
    const auto [left, right] = std::pair(a.maybe_as_int(), b.maybe_as_int());
    if (left && right) return ConcreteSizes::apply(op, *left, *right);
    if (op == kAdd) return a + b;
    if (op == kSubtract) return a - b;
    if (op == kMultiply) return a * b;
    if (is_known_as(b, 0)) return std::nullopt;
    return op == kDivide ? a / b : a % b;
  }
};

template <class Sizes>
class BoundCall {
 public:
  using Int = typename Sizes::Int;
  using Shape = c10::SmallVector<Int, 6>;

  /// The inputs must stay on the stack for as long as this is used.
  explicit BoundCall(const Invocation& call)
      : operands_(gather(call)), binding_(call.signature(), call.definition.name, operands_) {}
  BoundCall(const BoundCall&) = delete;
  BoundCall& operator=(const BoundCall&) = delete;

  const Binding<Sizes>* operator->() const { return &binding_; }

  /// The one that all the tensors are on.
  [[nodiscard]] c10::Device device() const { return device_; }

  [[nodiscard]] Shape shape_of(const Parameter& output) const {
    return binding_.template shape_of<Shape>(output);
  }

  [[nodiscard]] c10::ScalarType dtype_of(const Parameter& tensor) const {
    return to_torch(opbridge::dtype_of(tensor, binding_.dtypes()));
  }

  [[nodiscard]] VariantKey variant_key() const {
    return {binding_.dtypes(), binding_.leading().size(), device_.is_cuda()};
  }

 private:
  using Operands = c10::SmallVector<Operand<Int>, 12>;
  static constexpr bool kSymbolic = std::is_same_v<Int, c10::SymInt>;

  Operands gather(const Invocation& call) {
    const std::span<c10::IValue> inputs = call.inputs();
    Operands operands(inputs.size());
    const Parameter* first = nullptr;
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const Parameter& parameter = call.signature().parameters[index];
      if (const at::Tensor* tensor = tensor_in(inputs[index])) {
        if (first == nullptr) std::tie(first, device_) = std::pair(&parameter, tensor->device());
        if (tensor->device() != device_) {
          refuse(call.definition.name, ": '", parameter.name, "' is on ", tensor->device(),
                 ", but '", first->name, "' is on ", device_, ". Move them to one device.");
        }
        operands[index] = describe(call, parameter, *tensor);
      } else if (parameter.kind == Parameter::Kind::kInt) {
        if constexpr (kSymbolic) {
          operands[index].integer = inputs[index].toSymInt();
        } else {
          operands[index].integer = inputs[index].toInt();
        }
      }
    }
    return operands;
  }

  static Operand<Int> describe(const Invocation& call, const Parameter& parameter,
                               const at::Tensor& tensor) {
    const std::optional<DType> dtype = from_torch(tensor.scalar_type());
    if (!dtype) {
      refuse(call.definition.name, ": '", parameter.name, "' is ", tensor.scalar_type(),
             ", which kernels cannot take. View it as an integer type.");
    }
    const c10::ArrayRef<Int> sizes = at::symint::sizes<Int>(tensor);
    return {true, *dtype, {sizes.data(), sizes.size()}};
  }

  c10::Device device_ = c10::kCPU;
  Operands operands_;
  Binding<Sizes> binding_;
};

}  // namespace opbridge
