#include "graph/passes/widen_products.h"

#include <map>
#include <utility>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/narrow.h"
#include "graph/offload/composite.h"

namespace opbridge {
namespace {

class Widener {
 public:
  Widener(Graph& graph, const Host& host) : graph_(graph), host_(host) {}

  void run() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      auto* call = std::get_if<Call>(&node.work);
      if (call != nullptr && narrow_dtype(*call)) widen(node, *call);
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  void widen(Node& node, Call& call) {
    const DType dtype = graph_.values[node.results[0]].dtype;
    const bool is_dense = call.traits->root == OpTraits::Root::kDense;
    const bool rounds = narrow_dtype(call) == DType::kBFloat16;
    const char* const data = call.has("mat1") ? "mat1" : "self";
    for (const char* name : {data, "mat2", "input", "weight", "query", "key", "value"}) {
      const Attribute::Tensor* tensor = call.tensor(name);
      if (tensor == nullptr) continue;
      ValueId id = node.operands[tensor->position];
      if (graph_.values[id].dtype != dtype) {
        id = cast(wide_weight(id, scales_of(node, call), is_dense), dtype);
      } else if (rounds) {
        id = cast(cast(id, DType::kBFloat16), dtype);
      }
      node.operands[tensor->position] = id;
    }
    std::erase_if(call.arguments, [](const auto& argument) {
      return argument.first == kPrecisionArgument || argument.first == kScalesArgument;
    });
    match_call(graph_, node);
  }

  [[nodiscard]] std::optional<ValueId> scales_of(const Node& node, const Call& call) const {
    const Attribute::Tensor* scales = call.tensor(kScalesArgument);
    return scales == nullptr ? std::nullopt : std::optional(node.operands[scales->position]);
  }

  ValueId wide_weight(ValueId id, std::optional<ValueId> scales, bool is_transposed) {
    const auto [known, is_new] = weights_.try_emplace({id, scales});
    if (!is_new) return known->second;
    const Value given = with_constant(graph_, graph_.values[id]);
    const Value weight = is_transposed ? transposed(given) : given;
    const NewFloats wide = add_floats(graph_, host_, weight.shape);
    copy_floats(weight, wide.data);
    if (scales) {
      const std::vector<float> factors = floats_of(with_constant(graph_, graph_.values[*scales]));
      const std::int64_t count = *product(weight.shape).constant();
      for (std::int64_t i = 0; i < count; ++i)
        wide.data[i] *= factors[i / (count / std::ssize(factors))];
    }
    return known->second =
               is_transposed ? add_view(graph_, transposed(graph_.values[wide.id])) : wide.id;
  }

  ValueId cast(ValueId from, DType dtype) {
    if (graph_.values[from].dtype == dtype) return from;
    const ValueId to = add_dense_like(graph_, from);
    graph_.values[to].dtype = dtype;
    const Attribute named{Attribute::Named{"dtype", std::string(name_of(dtype))}};
    graph_.nodes.push_back(
        make_call(graph_, "round", "aten::_to_copy", {{"self", from}}, {{"dtype", named}}, to));
    return to;
  }

  Graph& graph_;
  const Host& host_;
  /// By the narrow weight and its scales.
  std::map<std::pair<ValueId, std::optional<ValueId>>, ValueId> weights_;
};

}  // namespace

Graph widen_products(Graph graph, const Host& host) {
  Widener(graph, host).run();
  return graph;
}

}  // namespace opbridge
