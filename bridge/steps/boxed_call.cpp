#include "bridge/steps/boxed_call.h"

#include <ATen/ScalarOps.h>

#include <algorithm>

#include "bridge/host/convert.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

c10::IValue named_value(const Attribute::Named& named) {
  using enum c10::MemoryFormat;
  if (named.kind == "device") return c10::Device(named.name);
  if (named.kind == "layout" && named.name == "strided") return c10::kStrided;
  if (const auto dtype = dtype_named(named.name)) return to_torch(*dtype);
  for (const auto& [name, format] : {std::pair{"contiguous_format", Contiguous},
                                     {"preserve_format", Preserve},
                                     {"channels_last", ChannelsLast},
                                     {"channels_last_3d", ChannelsLast3d}}) {
    if (named.name == name) return format;
  }
  refuse("the ", named.kind, " ", in_quotes(named.name), " is unknown. Upgrade opbridge.");
}

bool holds_tensor(const Attribute& attribute) {
  const auto* items = attribute.as<Attribute::List>();
  return items == nullptr ? attribute.as<Attribute::Tensor>() != nullptr
                          : std::ranges::any_of(*items, holds_tensor);
}

/// Makes the dispatcher's values for one run.
struct Boxer {
  const Extents& extents;
  std::span<const at::Tensor> operands;

  c10::IValue box(const Attribute& attribute, c10::TypePtr type) {
    if (attribute.as<std::monostate>() != nullptr) {
      return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
    }
    if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
    if (const auto* tensor = attribute.as<Attribute::Tensor>()) return operands[tensor->position];
    if (const auto* text = attribute.as<std::string>()) return *text;
    if (const auto* named = attribute.as<Attribute::Named>()) return named_value(*named);
    if (const auto* items = attribute.as<Attribute::List>()) {
      c10::impl::GenericList list(type->containedType(0));
      for (const Attribute& item : *items) list.push_back(box(item, type->containedType(0)));
      return list;
    }
    const c10::Scalar scalar = number(attribute);
    switch (type->kind()) {
      case c10::TypeKind::TensorType:
        return at::native::wrapped_scalar_tensor(scalar);
      case c10::TypeKind::FloatType:
        return scalar.toDouble();
      case c10::TypeKind::BoolType:
        return scalar.toBool();
      case c10::TypeKind::IntType:
        return scalar.toLong();
      default:
        return scalar;
    }
  }

  [[nodiscard]] c10::Scalar number(const Attribute& attribute) const {
    if (const auto* flag = attribute.as<bool>()) return *flag;
    if (const auto* size = attribute.as<Size>()) return size->evaluate(extents);
    if (const auto* real = attribute.as<double>()) return *real;
    return c10::complex<double>(*attribute.as<std::complex<double>>());
  }
};

}  // namespace

c10::OperatorHandle find_op(const std::string& name) {
  if (name.starts_with("_c10d_functional")) {
    refuse("the graph calls ", in_quotes(name),
           ", whose result it would read too soon. Compile the model again.");
  }
  const std::size_t dot = std::min(name.find('.'), name.size());
  const auto op = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, dot), name.substr(std::min(dot + 1, name.size()))});
  if (op) return *op;
  refuse("the graph calls ", in_quotes(name),
         ", which is not registered in this process. Import or load what defines it first.");
}

BoxedCall::BoxedCall(const Call& call, const Extents& extents)
    : op_(find_op(call.op)), extents_(extents) {
  for (const c10::Argument& argument : op_.schema().arguments()) {
    const Attribute* given = call.find(argument.name());
    if (given == nullptr && !argument.default_value()) {
      refuse(call.op, ": it needs the argument ", in_quotes(argument.name()),
             ", which the graph does not give. Compile the graph again.");
    }
    if (given != nullptr && holds_tensor(*given)) with_tensors_.emplace_back(stack_.size(), *given);
    stack_.push_back(given == nullptr       ? *argument.default_value()
                     : holds_tensor(*given) ? c10::IValue()
                                            : Boxer{extents}.box(*given, argument.type()));
  }
}

torch::jit::Stack BoxedCall::stack_for(std::span<const at::Tensor> operands) const {
  Boxer boxer{extents_, operands};
  torch::jit::Stack stack = stack_;
  for (const auto& [position, attribute] : with_tensors_) {
    stack[position] = boxer.box(attribute, op_.schema().arguments()[position].type());
  }
  return stack;
}

}  // namespace opbridge
