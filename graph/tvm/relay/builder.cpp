#include "graph/tvm/relay/builder.h"

#include <algorithm>
#include <numeric>

#include "graph/bundle/limits.h"
#include "graph/ir/edit.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge::relay {
namespace {

/// Exact for any tensor that is within the limits, and safe from overflow for any other.
double element_count(const Integers& extents) {
  return std::accumulate(extents.begin(), extents.end(), 1.0, [](double count, auto extent) {
    return count * static_cast<double>(std::max<std::int64_t>(extent, 0));
  });
}

/// The strides that show the same elements in the same order with `extents`, if there are any.
/// From the innermost axis outwards, it joins old axes into a run until a new axis divides that.
///
///     shape [2, 3, 4], strides [24, 4, 1]     as [2, 12]: [24, 1]     as [6, 4]: none
std::optional<Integers> strides_as(const Integers& extents, Integers shape, Integers strides) {
  Integers result(extents.size());
  std::int64_t run = 1;
  std::int64_t step = 1;
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    for (; run % extents[axis] != 0; shape.pop_back(), strides.pop_back()) {
      if (shape.back() == 1) continue;
      if (run == 1) step = strides.back();
      if (strides.back() != step * run) return std::nullopt;
      run *= shape.back();
    }
    result[axis] = step;
    step *= extents[axis];
    run /= extents[axis];
  }
  return result;
}

}  // namespace

Attribute list_of(const Integers& integers) {
  Attribute::List items;
  for (const std::int64_t integer : integers) items.push_back({Size(integer)});
  return {std::move(items)};
}

Integers Builder::shape(ValueId id) const { return evaluate(graph_.values[id].shape, {}); }

Integers Builder::strides(ValueId id) const { return evaluate(graph_.values[id].strides, {}); }

ValueId Builder::take() {
  if (!has_inputs_left()) misfit();
  return inputs_[taken_++];
}

void Builder::misfit() const {
  refuse("the inputs, attributes and shape of ", in_quotes(kernel_.name),
         " do not fit each other.");
}

ValueId Builder::add_result(const Integers& extents) {
  const double count = element_count(extents);
  if (count == 0 || count > limits::kTensorBytes) misfit();
  const Sizes sizes(extents.begin(), extents.end());
  return graph_.add(DType::kFloat32, sizes, contiguous_strides(sizes));
}

ValueId Builder::add_result(const Integers& extents, ValueId like) {
  const ValueId result = add_result(extents);
  const std::optional<Integers> order = dense_order(graph_.values[like]);
  if (order && shape(like) == extents)
    graph_.values[result].strides = strides_in_order(graph_.values[result].shape, *order);
  return result;
}

ValueId Builder::append(const std::string& op, const NamedValues& tensors, Settings settings,
                        ValueId result) {
  graph_.nodes.push_back(
      make_call(graph_, kernel_.name, "aten::" + op, tensors, std::move(settings), result));
  return result;
}

ValueId Builder::call(const std::string& op, const NamedValues& tensors, Settings settings,
                      const Integers& extents) {
  return append(op, tensors, std::move(settings), add_result(extents));
}

ValueId Builder::unary(const std::string& op, ValueId x, Settings settings) {
  return append(op, {{"self", x}}, std::move(settings), add_result(shape(x), x));
}

ValueId Builder::binary(const std::string& op, ValueId a, ValueId b) {
  Integers longer = shape(a);
  Integers shorter = shape(b);
  if (longer.size() < shorter.size()) std::swap(longer, shorter);
  auto extent = longer.end() - std::ssize(shorter);
  for (const std::int64_t other : shorter) {
    if (*extent == 1) *extent = other;
    if (other != *extent++ && other != 1) misfit();
  }
  return append(op + ".Tensor", {{"self", a}, {"other", b}},
                op == "add" || op == "sub" ? Settings{{"alpha", {Size(1)}}} : Settings{},
                add_result(longer, shape(a) == longer ? a : b));
}

ValueId Builder::padded(ValueId x, const Integers& before, const Integers& after, double fill) {
  Integers extents = shape(x);
  Integers amounts;
  auto extent = extents.rbegin();
  for (std::size_t at = before.size(); at-- > 0; ++extent) {
    if (*extent + std::min<std::int64_t>(before[at], 0) < 1) misfit();
    *extent += before[at] + after[at];
    amounts.insert(amounts.end(), {before[at], after[at]});
  }
  if (amounts == Integers(amounts.size())) return x;
  return call("constant_pad_nd", {{"self", x}}, {{"pad", list_of(amounts)}, {"value", {fill}}},
              extents);
}

ValueId Builder::view(ValueId x, const Integers& extents, const Integers& steps) {
  if (extents == shape(x) && steps == strides(x)) return x;
  if (element_count(extents) > limits::kTensorBytes) misfit();
  Value made = graph_.values[x];
  made.shape.assign(extents.begin(), extents.end());
  made.strides.assign(steps.begin(), steps.end());
  return add_view(graph_, std::move(made));
}

ValueId Builder::contiguous(ValueId x) {
  const Sizes usual = contiguous_strides(graph_.values[x].shape);
  if (has_strides(graph_.values[x], usual)) return view(x, shape(x), evaluate(usual, {}));
  const Attribute format{Attribute::Named{"memory_format", "contiguous_format"}};
  return call("clone", {{"self", x}}, {{"memory_format", format}}, shape(x));
}

ValueId Builder::reshaped(ValueId x, const Integers& extents) {
  if (extents == shape(x)) return x;
  if (element_count(extents) != element_count(shape(x))) misfit();
  const std::optional<Integers> steps = strides_as(extents, shape(x), strides(x));
  return steps ? view(x, extents, *steps) : reshaped(contiguous(x), extents);
}

ValueId Builder::permuted(ValueId x, const std::vector<std::size_t>& order) {
  if (shape(x).size() != order.size()) misfit();
  const auto reordered = [&](const Integers& items) {
    Integers result;
    for (const std::size_t axis : order) result.push_back(items[axis]);
    return result;
  };
  return view(x, reordered(shape(x)), reordered(strides(x)));
}

ValueId Builder::with_axis_moved(ValueId x, std::size_t from, std::size_t to) {
  std::vector<std::size_t> order;
  for (std::size_t axis = 0; axis < shape(x).size(); ++axis) {
    if (axis != from) order.push_back(axis);
  }
  order.insert(order.begin() + static_cast<std::ptrdiff_t>(to), from);
  return permuted(x, order);
}

ValueId Builder::expanded(ValueId x, const Integers& extents) {
  const Integers given = shape(x);
  Integers steps = strides(x);
  for (std::size_t axis = 0; axis < given.size(); ++axis) {
    if (given[axis] == extents[axis]) continue;
    if (given[axis] != 1) misfit();
    steps[axis] = 0;
  }
  return view(x, extents, steps);
}

}  // namespace opbridge::relay
