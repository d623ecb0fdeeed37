#include "graph/ir/narrow.h"

#include <algorithm>

#include "graph/ir/match.h"

namespace opbridge {

std::optional<DType> narrow_dtype(const Call& call) {
  const Attribute* given =
      call.traits->root == OpTraits::Root::kOther ? nullptr : call.find(kPrecisionArgument);
  const auto* named = given == nullptr ? nullptr : given->as<Attribute::Named>();
  return named == nullptr ? std::nullopt : dtype_named(named->name);
}

void make_narrow(const Graph& graph, Node& node, DType precision, std::optional<ValueId> scales) {
  auto& arguments = std::get<Call>(node.work).arguments;
  arguments.emplace_back(kPrecisionArgument,
                         Attribute{Attribute::Named{"dtype", std::string(name_of(precision))}});
  if (scales) {
    arguments.emplace_back(kScalesArgument,
                           Attribute{Attribute::Tensor{node.add_operand(*scales)}});
  }
  std::ranges::sort(arguments, {}, &std::pair<std::string, Attribute>::first);
  match_call(graph, node);
}

}  // namespace opbridge
