#include "graph/compiler/extents.h"

#include <algorithm>

#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

std::string shapes_text(const Extents& extents) {
  std::vector<std::string> shapes;
  for (const std::vector<std::int64_t>& shape : extents) shapes.push_back("[" + join(shape) + "]");
  return join(shapes);
}

bool is_inside(const Value& view, const Value& base, const Extents& extents) {
  const std::int64_t offset = view.offset.evaluate(extents);
  const auto is_negative = [&](const Size& stride) { return stride.evaluate(extents) < 0; };
  if (offset < 0 || std::ranges::any_of(view.strides, is_negative)) return false;
  return static_cast<std::size_t>(offset) * size_of(view.dtype) + spanned_bytes(view, extents) <=
         spanned_bytes(base, extents);
}

/// Whether a view that keeps within rows of `row` elements when they are long does so at `extents`.
///
///     x[-1, -2:] of an x[3, n] starts at 3 * n - 2, which is n - 2 into its row.
///     For n = 1 that is inside x, but in the row before.
bool keeps_to_its_rows(const Value& view, const Size& row, const Extents& extents) {
  Size first = view.offset.without_multiples_of(row);
  if (first.typical() < 0) first = first + row;
  Size last = first;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    last = last + (view.shape[axis] + -1) * view.strides[axis].without_multiples_of(row);
  }
  return last.typical() >= row.typical() ||
         (first.evaluate(extents) >= 0 && last.evaluate(extents) < row.evaluate(extents));
}

bool is_sound(const Graph& graph, ValueId id, const Extents& extents) {
  const Value& value = graph.values[id];
  const Value& base = graph.base_of(id);
  std::int64_t shortest = 1;
  for (const Size& extent : value.shape) shortest = std::min(shortest, extent.evaluate(extents));
  if (shortest <= 0 || value.base == id) return shortest >= 0;
  if (!is_inside(value, base, extents)) return false;
  if (graph.checks_small_sizes || value.dtype != base.dtype) return true;
  const auto is_small = [&](const Size& size) {
    return !size.constant() && size.evaluate(extents) < 2;
  };
  return std::ranges::none_of(base.shape, is_small) ||
         std::ranges::all_of(base.strides, [&](const Size& row) {
           return row.constant() || keeps_to_its_rows(value, row, extents);
         });
}

}  // namespace

std::optional<std::string> find_misfit(const Graph& graph, const Extents& extents) {
  for (std::size_t at = 0; at < graph.input_count; ++at) {
    const Graph::Argument& input = graph.arguments[at];
    const std::vector<std::int64_t> wanted = evaluate(graph.values[input.value].shape, extents);
    if (wanted == extents[at]) continue;
    return concat("input ", in_quotes(input.name), " has shape [", join(extents[at]),
                  "], but with these inputs it must be [", join(wanted),
                  "]. Compile the graph again with other dynamic_shapes.");
  }
  for (const Graph::Check& check : graph.checks) {
    if (check.holds.evaluate(extents) != 0) continue;
    return concat("it was traced for ", check.text, ", but the inputs have shapes ",
                  shapes_text(extents), ". Compile it again for such inputs.");
  }
  return std::nullopt;
}

void check_views(const Graph& graph, const Extents& extents) {
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (is_sound(graph, id, extents)) continue;
    refuse(graph.name, ": it was traced for larger inputs than those of shapes ",
           shapes_text(extents),
           ", and a slice would reach past its tensor. Compile it again for such inputs.");
  }
}

}  // namespace opbridge
