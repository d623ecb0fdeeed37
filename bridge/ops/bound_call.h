// A call's inputs, checked against its signature, with real or with symbolic sizes.
#pragma once

#include <c10/core/SymInt.h>
#include <c10/util/SmallVector.h>

#include <forward_list>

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
  static bool is_known_below(const Int& a, const Int& b) {
    return a.sym_le(b).guard_or_false(__FILE__, __LINE__) &&
           !a.sym_ge(b).guard_or_false(__FILE__, __LINE__);
  }
  static Int at_least_one(const Int& a) { return a.max(1); }
  static std::int64_t known_or_one(const Int& a) { return a.maybe_as_int().value_or(1); }

  static std::optional<Int> apply(Extent::Op op, const Int& a, const Int& b) {
    using enum Extent::Op;
    const auto [left, right] = std::pair(a.maybe_as_int(), b.maybe_as_int());
    if (left && right) return ConcreteSizes::apply(op, *left, *right);
    if (op == kAdd) return a + b;
    if (op == kSubtract) return a - b;
    if (op == kMultiply) return a * b;
    if (op == kMin || op == kMax) return op == kMin ? a.min(b) : a.max(b);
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
  Binding<Sizes>* operator->() { return &binding_; }

  /// Of an int, or the index of a choice.
  [[nodiscard]] const Int& integer(std::size_t input) const { return operands_[input].integer; }

  /// The one that all the tensors are on.
  [[nodiscard]] c10::Device device() const { return device_; }

  [[nodiscard]] Shape shape_of(const Parameter& output) const {
    return binding_.template shape_of<Shape>(output);
  }

  /// Dense strides for `model`'s shape, with its axes in the order that they have in memory.
  [[nodiscard]] static Shape strides_like(const at::Tensor& model) {
    const c10::ArrayRef<Int> sizes = at::symint::sizes<Int>(model);
    const c10::ArrayRef<Int> strides = at::symint::strides<Int>(model);
    c10::SmallVector<std::size_t, 6> order;   // Innermost first.
    c10::SmallVector<std::size_t, 6> places;  // Of the axes whose stride means something.
    for (std::size_t axis = sizes.size(); axis-- > 0;) {
      order.push_back(axis);
      if (Sizes::is_known_as(sizes[axis], 1) || Sizes::is_known_as(strides[axis], 0)) continue;
      places.push_back(order.size() - 1);
      for (std::size_t at = places.size() - 1; at > 0; --at) {
        if (!Sizes::is_known_below(strides[axis], strides[order[places[at - 1]]])) break;
        std::swap(order[places[at]], order[places[at - 1]]);
      }
    }
    Shape dense(sizes.size());
    Int stride = 1;
    for (const std::size_t axis : order) {
      dense[axis] = stride;
      stride *= Sizes::at_least_one(sizes[axis]);
    }
    return dense;
  }

  [[nodiscard]] c10::ScalarType dtype_of(const Parameter& tensor) const {
    return to_torch(opbridge::dtype_of(tensor, binding_.dtypes()));
  }

  [[nodiscard]] VariantKey variant_key() const {
    return {binding_.dtypes(), binding_.leading().size(), device_.is_cuda()};
  }

 private:
  using Operands = c10::SmallVector<Operand<Int>, 12>;

  Operands gather(const Invocation& call) {
    const std::span<c10::IValue> inputs = call.inputs();
    Operands operands(inputs.size());
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const Parameter& parameter = call.signature().parameters[index];
      const c10::IValue& input = inputs[index];
      if (const at::Tensor* tensor = tensor_in(input)) {
        operands[index] = describe(call, parameter, *tensor);
      } else if (parameter.list) {
        operands[index] = describe_list(call, parameter, input.toListRef());
      } else if (!parameter.items.empty()) {
        operands[index].shape = read_items(call, parameter, input.toListRef());
      } else if (parameter.kind == Parameter::Kind::kChoice) {
        operands[index].integer = index_of_choice(call, parameter, input.toStringRef());
      } else if (parameter.kind == Parameter::Kind::kInt && !input.isNone()) {
        operands[index].integer = input.to<Int>();
      }
    }
    return operands;
  }

  std::span<const Int> read_items(const Invocation& call, const Parameter& list,
                                  c10::ArrayRef<c10::IValue> items) {
    if (items.size() != list.items.size()) {
      refuse(call.definition.name, ": '", list.name, "' has ", items.size(), " items, but takes ",
             list.items.size(), ".");
    }
    if (list.kind != Parameter::Kind::kInt) return {};
    std::vector<Int>& integers = items_.emplace_front();
    for (const c10::IValue& item : items) integers.push_back(item.to<Int>());
    return integers;
  }

  static std::int64_t index_of_choice(const Invocation& call, const Parameter& parameter,
                                      const std::string& choice) {
    const auto found = std::ranges::find(parameter.choices, choice);
    if (found != parameter.choices.end()) return found - parameter.choices.begin();
    refuse(call.definition.name, ": '", parameter.name, "' is \"", choice,
           "\", but must be one of ", join(parameter.choices), ".");
  }

  Operand<Int> describe_list(const Invocation& call, const Parameter& list,
                             c10::ArrayRef<c10::IValue> items) {
    const auto fail = [&](const auto&... parts) {
      refuse(call.definition.name, ": the list '", list.name, "' ", parts...);
    };
    if (items.empty()) fail("is empty. Skip the call.");
    Operand<Int> first;
    for (const c10::IValue& item : items) {
      if (tensor_in(item) == nullptr) fail("holds None. Leave that out.");
      const Operand<Int> operand = describe(call, list, item.toTensor());
      if (!first.present) first = operand;
      if (operand.dtype == first.dtype) continue;
      fail("mixes ", name_of(first.dtype), " and ", name_of(operand.dtype),
           ". Make one call for each dtype.");
    }
    return first;
  }

  Operand<Int> describe(const Invocation& call, const Parameter& parameter,
                        const at::Tensor& tensor) {
    if (first_ == nullptr) std::tie(first_, device_) = std::pair(&parameter, tensor.device());
    if (tensor.device() != device_) {
      refuse(call.definition.name, ": '", parameter.name, "' is on ", tensor.device(), ", but '",
             first_->name, "' is on ", device_, ". Move them to one device.");
    }
    const std::optional<DType> dtype = from_torch(tensor.scalar_type());
    if (!dtype) {
      refuse(call.definition.name, ": '", parameter.name, "' is ", tensor.scalar_type(),
             ", which kernels cannot take. View it as an integer type.");
    }
    const c10::ArrayRef<Int> sizes = at::symint::sizes<Int>(tensor);
    return {true, *dtype, {sizes.data(), sizes.size()}};
  }

  const Parameter* first_ = nullptr;
  c10::Device device_ = c10::kCPU;
  std::forward_list<std::vector<Int>> items_;
  Operands operands_;
  Binding<Sizes> binding_;
};

}  // namespace opbridge
