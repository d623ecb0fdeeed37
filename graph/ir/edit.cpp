#include "graph/ir/edit.h"

#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "graph/ir/match.h"

namespace opbridge {
namespace {

/// Neighbouring axes of a base that stay neighbours under its new strides.
struct Run {
  Size extent, old_stride, new_stride;
};

std::vector<Run> runs_of(const Value& base, const std::vector<std::int64_t>& order,
                         const Sizes& strides) {
  std::vector<Run> runs;
  for (std::size_t at = order.size(); at-- != 0;) {
    const std::int64_t axis = order[at];
    if (base.shape[axis] == 1) continue;
    if (!runs.empty() && runs.back().new_stride * runs.back().extent == strides[axis]) {
      runs.back().extent = runs.back().extent * base.shape[axis];
    } else {
      runs.push_back({base.shape[axis], base.strides[axis], strides[axis]});
    }
  }
  return runs;
}

}  // namespace

bool has_strides(const Value& value, const Sizes& strides) {
  for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
    if (value.shape[axis] != 1 && value.strides[axis] != strides[axis]) return false;
  }
  return true;
}

bool are_alike(const Value& a, const Value& b) {
  return a.dtype == b.dtype && a.shape == b.shape && has_strides(a, b.strides);
}

bool covers_base(const Graph& graph, const Value& view) {
  const Value& base = graph.values[view.base];
  return view.offset == 0 && dense_order(view) && dense_order(base) && view.dtype == base.dtype &&
         product(view.shape) == product(base.shape);
}

bool is_whole(const Graph& graph, const Value& view) {
  return (view.offset == 0 && are_alike(view, graph.values[view.base])) || covers_base(graph, view);
}

Sizes strides_in_order(const Sizes& shape, const std::vector<std::int64_t>& order) {
  Sizes strides(shape.size());
  Size stride = 1;
  for (std::size_t at = order.size(); at-- != 0;) {
    strides[order[at]] = stride;
    stride = stride * shape[order[at]];
  }
  return strides;
}

Sizes channels_last_strides(const Sizes& shape) {
  std::vector<std::int64_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return strides_in_order(shape, order);
}

std::optional<Sizes> restride(const Value& view, const Value& base, const Sizes& strides) {
  const std::optional<std::vector<std::int64_t>> order = dense_order(base);
  if (!order || view.offset != 0 || view.dtype != base.dtype) return std::nullopt;
  std::vector<std::size_t> open;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != 0) open.push_back(axis);
  }
  Sizes result = view.strides;
  for (const Run& run : runs_of(base, *order, strides)) {
    for (Size covered = 1; covered != run.extent;) {
      const auto next = std::ranges::find_if(
          open, [&](std::size_t axis) { return view.strides[axis] == run.old_stride * covered; });
      if (next == open.end()) return std::nullopt;
      result[*next] = run.new_stride * covered;
      covered = covered * view.shape[*next];
      open.erase(next);
    }
  }
  return open.empty() ? std::optional(result) : std::nullopt;
}

ValueId add_view(Graph& graph, Value view) {
  view.constant.reset();
  view.home.reset();
  graph.values.push_back(std::move(view));
  return static_cast<ValueId>(graph.values.size() - 1);
}

void rebase(Graph& graph, const std::vector<Rebase>& changes) {
  for (const Rebase& change : changes) graph.values[change.id].base = change.base;
  for (Value& value : graph.values) value.base = graph.values[value.base].base;
}

std::shared_ptr<void> allocate_constant(const Host& host, std::size_t bytes) {
  constexpr std::size_t kLarge = std::size_t{128} << 10;
  if (bytes < kLarge) {
    const auto buffer = std::make_shared<const Buffer>(host.allocate(bytes, kCpu));
    return {buffer, buffer->data};
  }
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {pages, [bytes](void* own) { munmap(own, bytes); }};
}

NewConstant add_constant(Graph& graph, const Host& host, DType dtype, const Sizes& shape) {
  const ValueId id = graph.add(dtype, shape, contiguous_strides(shape));
  const std::shared_ptr<void> memory = allocate_constant(host, spanned_bytes(graph.values[id], {}));
  graph.values[id].constant = Constant{memory.get(), memory};
  return {id, static_cast<char*>(memory.get())};
}

NewFloats add_floats(Graph& graph, const Host& host, const Sizes& shape) {
  const NewConstant made = add_constant(graph, host, DType::kFloat32, shape);
  return {made.id, reinterpret_cast<float*>(made.bytes)};
}

Node make_call(const Graph& graph, std::string name, std::string op,
               const std::vector<std::pair<std::string, ValueId>>& tensors,
               std::vector<std::pair<std::string, Attribute>> others, ValueId result) {
  Node node{std::move(name), {}, {result}};
  Call call{std::move(op), std::move(others), {0}};
  for (const auto& [argument, id] : tensors) {
    call.arguments.emplace_back(argument, Attribute{Attribute::Tensor{node.operands.size()}});
    node.operands.push_back(id);
  }
  std::ranges::sort(call.arguments, {}, &std::pair<std::string, Attribute>::first);
  node.work = std::move(call);
  match_call(graph, node);
  return node;
}

Node make_copy(const Graph& graph, std::string name, ValueId from, ValueId to) {
  return make_call(graph, std::move(name), "aten::clone", {{"self", from}}, {}, to);
}

ValueId add_dense_like(Graph& graph, ValueId id) {
  const Value value = graph.values[id];
  return graph.add(value.dtype, value.shape,
                   dense_order(value) ? value.strides : contiguous_strides(value.shape));
}

Node make_assignment(const Graph& graph, std::string name, ValueId from, ValueId target,
                     ValueId whole, ValueId result) {
  Node node{std::move(name), {target, from, whole}, {result}};
  node.work =
      Call{"aten::copy_", {{"self", {Attribute::Tensor{0, 2}}}, {"src", {Attribute::Tensor{1}}}}};
  node.updates = {{.target = 0, .whole = 2}};
  match_call(graph, node);
  return node;
}

Value changed_part(const Graph& graph, const Node& node, const Update& update) {
  const Value& target = graph.values[node.operands[update.target]];
  const Value& whole = graph.values[node.operands[update.whole]];
  const Value& result = graph.values[node.results[update.result]];
  if (node.operands[update.target] == node.operands[update.whole]) return result;
  return {target.dtype, target.shape, target.strides, result.base, target.offset - whole.offset};
}

Node make_dense(Graph& graph, std::string name, ValueId data, ValueId weight, ValueId bias,
                ValueId result) {
  const ValueId right = add_view(graph, transposed(graph.values[weight]));
  return make_call(graph, std::move(name), "aten::addmm",
                   {{"mat1", data}, {"mat2", right}, {"self", bias}},
                   {{"alpha", {Size(1)}}, {"beta", {Size(1)}}}, result);
}

Value transposed(Value value) {
  std::iter_swap(value.shape.end() - 1, value.shape.end() - 2);
  std::iter_swap(value.strides.end() - 1, value.strides.end() - 2);
  return value;
}

void remove_nodes(Graph& graph, const std::vector<bool>& removed) {
  std::vector<Node> kept;
  for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
    if (!removed[at]) kept.push_back(std::move(graph.nodes[at]));
  }
  graph.nodes = std::move(kept);
}

}  // namespace opbridge
