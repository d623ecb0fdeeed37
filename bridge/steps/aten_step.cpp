#include "bridge/steps/aten_step.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <utility>

#include "bridge/host/convert.h"
#include "bridge/ops/registry.h"
#include "bridge/steps/default_dtype.h"
#include "bridge/steps/tensors.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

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
  std::span<const DLTensor* const> operands;
  bool copies = false;
  std::vector<at::Tensor> written;

  c10::IValue box(const Attribute& attribute, c10::TypePtr type) {
    if (attribute.as<std::monostate>() != nullptr) {
      return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
    }
    if (type->kind() == c10::TypeKind::OptionalType) type = type->containedType(0);
    if (const auto* tensor = attribute.as<Attribute::Tensor>()) return box(*tensor);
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

  at::Tensor box(const Attribute::Tensor& argument) {
    const at::Tensor tensor = borrow_tensor(*operands[argument.position]);
    if (argument.written) return written.emplace_back(tensor.clone());
    return copies ? tensor.clone() : tensor;
  }

  [[nodiscard]] c10::Scalar number(const Attribute& attribute) const {
    if (const auto* flag = attribute.as<bool>()) return *flag;
    if (const auto* size = attribute.as<Size>()) return size->evaluate(extents);
    if (const auto* real = attribute.as<double>()) return *real;
    return c10::complex<double>(*attribute.as<std::complex<double>>());
  }
};

class AtenStep final : public BackendStep {
 public:
  AtenStep(const Call& call, const Extents& extents)
      : name_(call.op),
        op_(find_op(call.op)),
        picks_(call.picks),
        extents_(extents),
        default_dtype_(to_torch(call.default_float)),
        // Another library's op might keep a tensor, which would then point into the arena.
        copies_(!call.op.starts_with("aten::") && find_definition(call.op) == nullptr) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      const Attribute* given = call.find(argument.name());
      if (given == nullptr && !argument.default_value()) {
        refuse(name_, ": it needs the argument ", in_quotes(argument.name()),
               ", which the graph does not give. Compile the graph again.");
      }
      if (given != nullptr && holds_tensor(*given))
        with_tensors_.emplace_back(stack_.size(), *given);
      stack_.push_back(given == nullptr       ? *argument.default_value()
                       : holds_tensor(*given) ? c10::IValue()
                                              : Boxer{extents}.box(*given, argument.type()));
    }
  }

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> returned) const override {
    const BelowAutograd below;
    c10::SmallVector<at::Tensor, 4> tensors = call(operands, results);
    for (std::size_t at = 0; at < results.size(); ++at) {
      at::Tensor result =
          picks_[at] < tensors.size() ? std::move(tensors[picks_[at]]) : at::Tensor();
      returned[at] = take_memory(std::move(result), *results[at], name_);
    }
  }

 private:
  /// Leaves no other reference to the results.
  [[nodiscard]] c10::SmallVector<at::Tensor, 4> call(
      std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results) const {
    Boxer boxer{extents_, operands, copies_};
    torch::jit::Stack stack = stack_;
    for (const auto& [position, attribute] : with_tensors_) {
      stack[position] = boxer.box(attribute, op_.schema().arguments()[position].type());
    }
    if (c10::get_default_dtype_as_scalartype() != default_dtype_ && !results.empty()) {
      const c10::ScalarType result = to_torch(from_dlpack(results[0]->dtype).value());
      spell_out_default_dtype(op_, stack, default_dtype_, result);
    }
    if (crashes_on_nothing_ && stack.front().toTensor().numel() == 0) {
      refuse(name_, ": its query is empty, and it was traced for one that is not. Compile the ",
             "graph again.");
    }
    op_.callBoxed(stack);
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
    tensors.append(boxer.written.begin(), boxer.written.end());
    return tensors;
  }

  std::string name_;
  c10::OperatorHandle op_;
  std::vector<std::size_t> picks_;
  Extents extents_;
  c10::ScalarType default_dtype_;
  bool copies_;
  /// It divides by the query's length. Eager attention never calls it with none.
  bool crashes_on_nothing_ = name_ == "aten::_scaled_dot_product_flash_attention_for_cpu";
  /// The arguments that are the same in every run, and the others with their positions.
  torch::jit::Stack stack_;
  std::vector<std::pair<std::size_t, Attribute>> with_tensors_;
};

}  // namespace

std::shared_ptr<const BackendStep> make_aten_step(const Call& call, const Extents& extents) {
  return std::make_shared<const AtenStep>(call, extents);
}

}  // namespace opbridge
