// What passes need to change a graph: new views, constants and calls, and the laws of strides.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/ir/graph.h"

namespace opbridge {

/// The name of a copy that exists only to change a value's strides.
inline constexpr std::string_view kLayoutTransform = "layout_transform";

/// Whether these strides visit the value's elements as its own do.
[[nodiscard]] bool has_strides(const Value& value, const Sizes& strides);

/// Whether the two have one shape and one arrangement, wherever each starts.
[[nodiscard]] bool are_alike(const Value& a, const Value& b);

/// Whether `view` has each element of its base exactly once.
[[nodiscard]] bool covers_base(const Graph& graph, const Value& view);

/// The same, or else whether it is alike to a base that has gaps.
[[nodiscard]] bool is_whole(const Graph& graph, const Value& view);

/// `order` lists the axes from outermost to innermost.
[[nodiscard]] Sizes strides_in_order(const Sizes& shape, const std::vector<std::int64_t>& order);

/// Axis 1 goes innermost. Needs two axes or more.
[[nodiscard]] Sizes channels_last_strides(const Sizes& shape);

/// The strides that `view` would need if its base had `strides`. Empty if none would do, or if the
/// view does more than permute, split, merge and broadcast the base's axes.
[[nodiscard]] std::optional<Sizes> restride(const Value& view, const Value& base,
                                            const Sizes& strides);

ValueId add_view(Graph& graph, Value view);

/// Makes `id`, which owned its memory, and all its views into views of the same place in `base`.
struct Rebase {
  ValueId id;
  ValueId base;
};
void rebase(Graph& graph, const std::vector<Rebase>& changes);

/// Unfilled memory on the CPU. Passes replace most large constants, and the holes that those would
/// leave in the heap can be half a model's size. So a large one has pages of its own.
[[nodiscard]] std::shared_ptr<void> allocate_constant(const Host& host, std::size_t bytes);

/// A contiguous constant, whose elements the caller must fill.
struct NewConstant {
  ValueId id;
  char* bytes;
};
[[nodiscard]] NewConstant add_constant(Graph& graph, const Host& host, DType dtype,
                                       const Sizes& shape);

/// The same in float32.
struct NewFloats {
  ValueId id;
  float* data;
};
[[nodiscard]] NewFloats add_floats(Graph& graph, const Host& host, const Sizes& shape);

/// A pure call that returns `result`.
[[nodiscard]] Node make_call(const Graph& graph, std::string name, std::string op,
                             const std::vector<std::pair<std::string, ValueId>>& tensors,
                             std::vector<std::pair<std::string, Attribute>> others, ValueId result);

/// Copies `from` into `to`, which owns its memory.
[[nodiscard]] Node make_copy(const Graph& graph, std::string name, ValueId from, ValueId to);

/// A new value of the same dtype and shape. It has the same strides too, if those are dense.
[[nodiscard]] ValueId add_dense_like(Graph& graph, ValueId id);

/// Copies `from` into `target`, which is a part of `whole`. `result` is the whole after that.
[[nodiscard]] Node make_assignment(const Graph& graph, std::string name, ValueId from,
                                   ValueId target, ValueId whole, ValueId result);

/// The elements that an update may change, as a view of its result.
[[nodiscard]] Value changed_part(const Graph& graph, const Node& node, const Update& update);

/// result = data * weight^T + bias
[[nodiscard]] Node make_dense(Graph& graph, std::string name, ValueId data, ValueId weight,
                              ValueId bias, ValueId result);

/// With its last two axes exchanged.
[[nodiscard]] Value transposed(Value value);

/// Removes the marked nodes.
void remove_nodes(Graph& graph, const std::vector<bool>& removed);

}  // namespace opbridge
