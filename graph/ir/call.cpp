#include "graph/ir/call.h"

namespace opbridge {

std::optional<double> Attribute::number() const {
  if (const auto* flag = as<bool>()) return *flag ? 1 : 0;
  if (const auto* real = as<double>()) return *real;
  const auto* size = as<Size>();
  if (size != nullptr && size->constant()) return static_cast<double>(*size->constant());
  return std::nullopt;
}

bool Match::is_binary(Primitive primitive) const {
  const std::span<const Expr> inputs = row->formula.inputs();
  return is_pointwise() && row->formula.primitive() == primitive && inputs.size() == 2 &&
         inputs[0].is_operand(0) && inputs[1].is_operand(1);
}

bool Match::is_copy() const { return is_pointwise() && row->formula.is_operand(0); }

bool Call::has(std::string_view name) const {
  const Attribute* given = find(name);
  return given != nullptr && given->as<std::monostate>() == nullptr;
}

const Attribute::Tensor* Call::tensor(std::string_view name) const {
  const Attribute* given = find(name);
  return given == nullptr ? nullptr : given->as<Attribute::Tensor>();
}

const Attribute* Call::find(std::string_view name) const {
  for (const auto& [key, attribute] : arguments) {
    if (key == name) return &attribute;
  }
  return nullptr;
}

}  // namespace opbridge
