#include "graph/ir/rewrite.h"

#include "graph/ir/match.h"
#include "kernels/base/error.h"

namespace opbridge {

TracedCall::TracedCall(const Graph& graph, const Node& node)
    : graph_(graph),
      node_(node),
      call_(std::get<Call>(node.work)),
      result_(computed_value(graph, node)) {}

void TracedCall::require(bool condition, std::string_view reason) {
  if (!condition) throw Unfit{std::string(reason)};
}

void TracedCall::require_shape(const Sizes& shape) const {
  require(shape == result_.shape, "its shape is not the one that the op table gives");
}

void TracedCall::need(const Size& size) {
  if (size.is_nonnegative()) return;
  require(!size.constant(), "it reaches outside a tensor");
  needs_.push_back(size);
}

const Attribute& TracedCall::argument(std::string_view name) const {
  require(has(name));
  return *call_.find(name);
}

TracedCall::Tensor TracedCall::tensor(const Attribute& attribute) const {
  const auto* given = attribute.as<Attribute::Tensor>();
  require(given != nullptr);
  const Value& value = graph_.values[node_.operands[given->position]];
  if (!has_code_for(value.dtype)) throw Unfit{concat("no code for ", name_of(value.dtype))};
  return {given->position, value.dtype, value.shape};
}

TracedCall::Tensor TracedCall::tensor(std::string_view name) const {
  Tensor found = tensor(argument(name));
  require(product(found.shape) != 0, "an operand is empty");
  return found;
}

std::vector<std::optional<TracedCall::Tensor>> TracedCall::tensors(std::string_view name) const {
  std::vector<std::optional<Tensor>> found;
  for (const Attribute& item : items(name)) {
    found.push_back(item.as<std::monostate>() != nullptr ? std::nullopt
                                                         : std::optional(tensor(item)));
  }
  return found;
}

TracedCall::Tensor TracedCall::as_indices(Tensor tensor) {
  require(tensor.dtype == DType::kInt32 || tensor.dtype == DType::kInt64, "an index is a mask");
  index_operands_.push_back(tensor.position);
  return tensor;
}

Attribute TracedCall::number(std::string_view name) const {
  const Attribute& given = argument(name);
  require(given.number() ? can_hold(result_.dtype, *given.number()) : given.as<Size>() != nullptr,
          "a number does not fit its dtype");
  return given;
}

Sizes TracedCall::sizes(std::string_view name) const {
  Sizes found;
  for (const Attribute& item : items(name)) {
    require(item.as<Size>() != nullptr);
    found.push_back(*item.as<Size>());
  }
  return found;
}

Size TracedCall::size(std::string_view name) const {
  require(argument(name).as<Size>() != nullptr);
  return *argument(name).as<Size>();
}

std::vector<std::size_t> TracedCall::axes(std::string_view name, std::size_t rank) const {
  std::vector<std::size_t> found;
  for (const Size& size : sizes(name)) {
    require(size.constant().has_value());
    const auto axis = static_cast<std::size_t>(*size.constant());
    found.push_back(*size.constant() < 0 ? axis + rank : axis);
    require(found.back() < rank, "an operand has no such axis");
  }
  return found;
}

Rewrite TracedCall::complete(Rewrite rewrite) const {
  if (!rewrite.destination) rewrite.space = result_.shape;
  rewrite.index_operands = index_operands_;
  rewrite.needs = needs_;
  return rewrite;
}

}  // namespace opbridge
