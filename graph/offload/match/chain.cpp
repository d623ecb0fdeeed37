#include "graph/offload/match/chain.h"

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/offload/match/activations.h"
#include "graph/offload/match/roots.h"

namespace opbridge {
namespace {

/// `tensor` has the shape of `view`, which covers `result`. Gives it the shape of `result`.
std::optional<Value> in_axes_of(const Value& result, const Value& view, const Value& tensor) {
  if (are_alike(view, result) && tensor.shape == view.shape) return tensor;
  if (!are_alike(tensor, view)) return std::nullopt;
  return Value{tensor.dtype, result.shape, result.strides, tensor.base, tensor.offset};
}

/// A bias or a residual.
bool add_sum(const Graph& graph, const Uses& uses, Chain& chain) {
  Composite& composite = chain.composite;
  Value& result = composite.results[0];
  const std::optional<std::size_t> reader = uses.sole_reader(result.base);
  if (!reader || composite.find(Role::kResidual) != nullptr) return false;
  const Node& node = graph.nodes[*reader];
  if (node.match() == nullptr || !node.match()->is_binary(Primitive::kAdd) ||
      node.operands.size() != 2) {
    return false;
  }
  const std::size_t own = matched_tensor(graph, node, 0)->base == result.base ? 0 : 1;
  const Value& view = *matched_tensor(graph, node, own);
  const Value& sum = graph.values[node.results[0]];
  std::optional<Value> placed = in_axes_of(result, view, sum);
  if (!covers_base(graph, view) || !placed || sum.dtype != result.dtype) return false;

  const bool takes_bias = is_layer(composite) && composite.find(Role::kBias) == nullptr;
  const std::optional<Value> bias =
      takes_bias ? per_channel(graph, node, 1 - own, view, result) : std::nullopt;
  const std::optional<Value> addend =
      bias ? bias : in_axes_of(result, view, *matched_tensor(graph, node, 1 - own));
  if (!addend) return false;
  composite.add(graph, bias ? Role::kBias : Role::kResidual, *addend);
  result = std::move(*placed);
  chain.nodes.push_back(*reader);
  return true;
}

bool add_activation(const Graph& graph, const Uses& uses, Chain& chain) {
  Composite& composite = chain.composite;
  const std::optional<FoundActivation> found =
      find_activation(graph, uses, composite.results[0].base);
  if (!found) return false;
  composite.activation = found->activation;
  chain.nodes.insert(chain.nodes.end(), found->nodes.begin(), found->nodes.end());
  composite.results[0].base = graph.nodes[chain.nodes.back()].results[0];
  return true;
}

}  // namespace

std::vector<Chain> chains_from(const Graph& graph, const Uses& uses, std::size_t node) {
  std::optional<Composite> root = find_root(graph, uses, graph.nodes[node]);
  if (!root) return {};
  Chain chain{std::move(*root), {node}};
  std::vector<Chain> chains{chain};
  if (chain.composite.results.size() != 1) return chains;
  while (add_sum(graph, uses, chain)) chains.push_back(chain);
  if (add_activation(graph, uses, chain)) chains.push_back(chain);
  return chains;
}

}  // namespace opbridge
