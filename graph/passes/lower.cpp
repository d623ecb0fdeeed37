#include "graph/passes/lower.h"

#include <algorithm>
#include <utility>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/rewrite.h"
#include "graph/ir/views.h"
#include "graph/passes/inlining.h"

namespace opbridge {
namespace {

std::string short_name(const Node& node) {
  if (node.name == kLayoutTransform) return node.name;
  const std::string& op = std::get<Call>(node.work).op;
  const std::size_t start = op.rfind(':') + 1;
  return op.substr(start, op.find('.') - start);
}

class Lowerer final : public Body {
 public:
  /// `inlined` is as choose_inlined gives it, or empty.
  Lowerer(const Graph& graph, const Node& root, std::span<const Node* const> inlined)
      : Body(space_of(graph, root)), graph_(graph), root_(root), inlined_(inlined) {}

  Node run() {
    const Point point = here();
    const TermId value = element(root_, point);
    Index address = root_.updates.empty() ? result_address(point) : update_address(point);
    address.strides.resize(point.size());
    if (!root_.updates.empty()) {
      node_.updates = {{node_.operands.size(), node_.operands.size(), 0}};
      node_.operands.push_back(root_.operands[root_.updates[0].whole]);
    }
    fused_.stores = {{value, {node_.operands.size(), std::move(address)}}};
    node_.results = root_.results;
    node_.name = "fused_" + fused_.ops.back();
    fused_.pattern = "elementwise";
    node_.work = std::move(fused_);
    return std::move(node_);
  }

  TermId read(std::size_t operand, const Point& at) override {
    const ValueId id = current_->operands[operand];
    const Value& view = graph_.values[id];
    const Value& base = graph_.base_of(id);
    const Node* producer = inlined_.empty() ? nullptr : inlined_[view.base];
    if (producer == nullptr || view.dtype != base.dtype) return load(access(id, at), view.dtype);
    if (is_generated(*producer) && producer->match()->is_pointwise()) return element(*producer, {});
    if (is_generated(*producer) || current_ != &root_ || !reads_in_place(graph_, root_, view)) {
      if (const auto place = Placement::of(view, base))
        return element(*producer, place->in_base(at));
    }
    return load(access(id, at), view.dtype);
  }

 private:
  using Kind = Fused::Term::Kind;

  /// A view that changes the dtype is an operand of its own.
  Fused::Access access(ValueId id, const Point& at) {
    const Value& view = graph_.values[id];
    const bool is_own = view.dtype != graph_.base_of(id).dtype;
    const std::size_t tensor = node_.add_operand(is_own ? id : view.base);
    return {tensor, is_own ? address_of(view, at) - view.offset : address_of(view, at)};
  }

  [[nodiscard]] Index result_address(Point at) const {
    const Value& result = graph_.values[root_.results[0]];
    for (std::size_t axis = at.size(); axis-- > 0 && at.size() > result.shape.size();) {
      if (root_.match()->reduced[axis]) at.erase(at.begin() + axis);
    }
    return address_of(result, at);
  }

  Index update_address(const Point& at) {
    const Rewrite* rewrite = root_.match()->rewrite.get();
    return address_of(changed_part(graph_, root_, root_.updates[0]),
                      rewrite == nullptr ? at : rewrite->destination(*this, at));
  }

  /// In the dtype of the node's result.
  TermId element(const Node& node, const Point& at) {
    const Node* const reader = std::exchange(current_, &node);
    const Match& match = *node.match();
    const DType dtype = graph_.values[node.results[0]].dtype;
    const TermId term =
        match.rewrite ? cast(match.rewrite->element(*this, at), dtype) : formula(match, at, dtype);
    const bool is_news = &node == &root_ || !is_generated(node);
    if (is_news && std::ranges::find(listed_, &node) == listed_.end()) {
      listed_.push_back(&node);
      fused_.ops.push_back(short_name(node));
      node_.modules.insert(node_.modules.end(), node.modules.begin(), node.modules.end());
    }
    current_ = reader;
    return term;
  }

  TermId formula(const Match& match, const Point& at, DType dtype) {
    const DType wide = register_type(match.compute);
    std::vector<TermId> inputs;
    if (is_factor(match, 0)) inputs.push_back(dot(at));
    for (std::size_t operand = 0; operand < match.operands.size(); ++operand) {
      if (!is_factor(match, operand)) inputs.push_back(converted(operand, at));
    }
    if (match.row->shape == OpDef::Shape::kReduction) inputs = reduce(match, inputs[0]);
    return fused_.add({Kind::kFormula, dtype, std::move(inputs), &match.row->formula, wide});
  }

  /// Gives the total, and how many elements are in it.
  std::vector<TermId> reduce(const Match& match, TermId term) {
    const DType wide = register_type(match.compute);
    Size count = 1;
    for (std::size_t axis = 0; axis < match.reduced.size(); ++axis) {
      fused_.reduced[axis] = match.reduced[axis] && fused_.domain[axis] != 1;
      if (match.reduced[axis]) count = count * fused_.domain[axis];
    }
    if (count != 1) {
      term =
          fused_.add({Kind::kReduce, wide, {term}, nullptr, match.compute, match.row->reduction});
    }
    return {term, cast(value_of(count), wide)};
  }

  [[nodiscard]] ValueId tensor_of(std::size_t operand) const {
    return current_
        ->operands[current_->match()->operands[operand].as<Attribute::Tensor>()->position];
  }

  TermId dot(const Point& at) {
    const Value& left = graph_.values[tensor_of(0)];
    const Value& right = graph_.values[tensor_of(1)];
    Point row = at;
    Point column = at;
    row.back() = column.end()[-2] = Index();
    return fused_.add({.kind = Kind::kDot,
                       .dtype = left.dtype,
                       .accesses = {access(tensor_of(0), row), access(tensor_of(1), column)},
                       .steps = {left.strides.back(), right.strides.end()[-2]},
                       .size = left.shape.back()});
  }

  /// Whether PyTorch's kernel for 16-bit floats takes the operand at float32's precision.
  [[nodiscard]] bool stays_wide(std::size_t operand) const {
    using enum OpDef::Operand::Rounding;
    const Match& match = *current_->match();
    if (!is_inexact(match.compute) || match.row->typing == Typing::kCompare) return false;
    const Value* tensor = matched_tensor(graph_, *current_, operand);
    const OpDef::Operand::Rounding rounding = match.row->operands[operand].rounding;
    if (graph_.device.device_type != kDLCPU) return tensor == nullptr && rounding != kAlways;
    return (tensor == nullptr || tensor->shape.empty()) && rounding == kNever;
  }

  TermId converted(std::size_t operand, const Point& at) {
    const Match& match = *current_->match();
    const auto* tensor = match.operands[operand].as<Attribute::Tensor>();
    TermId term = tensor != nullptr ? read(tensor->position, at) : number(match.operands[operand]);
    const DType wide = register_type(match.compute);
    term = cast(stays_wide(operand) ? term : cast(term, match.compute), wide);
    return may_divide_by_zero(match, operand) ? fused_.add({Kind::kDivisor, wide, {term}}) : term;
  }

  const Graph& graph_;
  const Node& root_;
  std::span<const Node* const> inlined_;
  /// The node whose operands `read` means.
  const Node* current_ = &root_;
  std::vector<const Node*> listed_;
  Node node_;
};

}  // namespace

Graph lower(Graph graph, bool inlines) {
  const std::vector<const Node*> inlined =
      inlines ? choose_inlined(graph) : std::vector<const Node*>();
  std::vector<bool> needed(graph.values.size());
  for (const ValueId id : graph.outputs) needed[graph.values[id].base] = true;
  std::vector<Node> nodes;
  for (std::size_t at = graph.nodes.size(); at-- != 0;) {
    Node& node = graph.nodes[at];
    const bool has_match = node.match() != nullptr;
    if (inlines && has_match && inlined[node.results[0]] != nullptr && !needed[node.results[0]])
      continue;
    nodes.push_back(has_match ? Lowerer(graph, node, inlined).run() : std::move(node));
    for (const ValueId id : nodes.back().operands) needed[graph.values[id].base] = true;
  }
  std::ranges::reverse(nodes);
  graph.nodes = std::move(nodes);
  return graph;
}

Node lower_alone(const Graph& graph, const Node& node) { return Lowerer(graph, node, {}).run(); }

}  // namespace opbridge
