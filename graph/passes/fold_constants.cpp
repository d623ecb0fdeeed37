#include "graph/passes/fold_constants.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "graph/ir/match.h"
#include "graph/ir/narrow.h"

namespace opbridge {
namespace {

/// How much larger than its operands a call's results may be.
constexpr std::size_t kMostGrowth = std::size_t{16} << 20;

bool is_static(const Sizes& sizes) {
  return std::ranges::all_of(sizes, [](const Size& size) { return size.constant().has_value(); });
}

bool is_static(const Value& value) {
  return is_static(value.shape) && is_static(value.strides) && value.offset.constant();
}

bool is_static(const Attribute& attribute) {
  if (const auto* items = attribute.as<Attribute::List>()) {
    return std::ranges::all_of(*items, [](const Attribute& item) { return is_static(item); });
  }
  return attribute.as<Size>() == nullptr || attribute.as<Size>()->constant();
}

/// Tensors as a backend step takes them.
class Tensors {
 public:
  void add(const Value& value, const void* base, DLDevice device) {
    const char* start = static_cast<const char*>(base);
    const auto offset = static_cast<std::size_t>(*value.offset.constant()) * size_of(value.dtype);
    pointers.push_back(&tensors_.emplace_back(DLTensor{
        .data = const_cast<char*>(start == nullptr ? nullptr : start + offset),
        .device = device,
        .ndim = static_cast<std::int32_t>(value.shape.size()),
        .dtype = to_dlpack(value.dtype),
        .shape = numbers_.emplace_back(evaluate(value.shape, {})).data(),
        .strides = numbers_.emplace_back(evaluate(value.strides, {})).data(),
    }));
  }

  std::vector<const DLTensor*> pointers;

 private:
  std::deque<DLTensor> tensors_;
  std::deque<std::vector<std::int64_t>> numbers_;
};

class Folder {
 public:
  Folder(Graph& graph, const Framework& framework) : graph_(graph), framework_(framework) {}

  /// Whether the node is no longer needed.
  bool fold(const Node& node) {
    if (!can_fold(node)) return false;
    if (is_generated(node) && node.match()->is_pointwise()) {
      fills_.emplace(node.results.front(), node);
      return false;
    }
    std::vector<Constant> results = run(node);
    for (std::size_t at = 0; at < results.size(); ++at) {
      graph_.values[node.results[at]].constant = std::move(results[at]);
    }
    return true;
  }

 private:
  [[nodiscard]] bool can_fold(const Node& node) const {
    const auto* call = std::get_if<Call>(&node.work);
    // The kernels behind other ops can be replaced.
    if (call == nullptr || !call->pure || !call->is_aten() || narrow_dtype(*call)) return false;
    std::size_t allowed = kMostGrowth;
    for (const ValueId id : node.operands) {
      const Value& value = graph_.values[id];
      if (!is_static(value) || !(graph_.base_of(id).constant || fills_.contains(value.base))) {
        return false;
      }
      if (graph_.base_of(id).constant) allowed += 2 * spanned_bytes(value, {});
    }
    std::size_t bytes = 0;
    for (const ValueId id : node.results) {
      if (!is_static(graph_.values[id])) return false;
      bytes += spanned_bytes(graph_.values[id], {});
    }
    return bytes <= allowed && std::ranges::all_of(call->arguments, [](const auto& argument) {
             return is_static(argument.second);
           });
  }

  std::vector<Constant> run(const Node& node) {
    std::vector<Constant> held;
    Tensors operands;
    for (const ValueId id : node.operands) {
      const Value& value = graph_.values[id];
      const std::optional<Constant>& known = graph_.base_of(id).constant;
      held.push_back(known ? *known : run(fills_.at(value.base)).front());
      operands.add(value, held.back().data, graph_.device);
    }
    Tensors results;
    for (const ValueId id : node.results) results.add(graph_.values[id], nullptr, graph_.device);
    std::vector<Buffer> buffers(node.results.size());
    framework_.step_for(std::get<Call>(node.work), {})
        ->run(operands.pointers, results.pointers, buffers);
    std::vector<Constant> constants;
    for (Buffer& buffer : buffers) {
      const auto owner = std::make_shared<const Buffer>(std::move(buffer));
      constants.push_back({owner->data, owner});
    }
    return constants;
  }

  Graph& graph_;
  const Framework& framework_;
  std::unordered_map<ValueId, Node> fills_;
};

}  // namespace

Graph fold_constants(Graph graph, const Framework& framework) {
  Folder folder(graph, framework);
  std::vector<Node> kept;
  for (Node& node : graph.nodes) {
    if (!folder.fold(node)) kept.push_back(std::move(node));
  }
  graph.nodes = std::move(kept);
  return graph;
}

}  // namespace opbridge
