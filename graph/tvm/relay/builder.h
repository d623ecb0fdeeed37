// Appends the ATen calls and the views that stand for one kernel of a region.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "graph/ir/graph.h"
#include "graph/tvm/relay/attributes.h"

namespace opbridge::relay {

using NamedValues = std::vector<std::pair<std::string, ValueId>>;
using Settings = std::vector<std::pair<std::string, Attribute>>;

[[nodiscard]] Attribute list_of(const Integers& integers);

/// Every value is float32, and has fixed extents. A method that is given shapes which do not suit
/// each other calls `misfit`.
class Builder {
 public:
  Builder(Graph& graph, const Region::Node& kernel, std::vector<ValueId> inputs)
      : attributes(kernel), graph_(graph), kernel_(kernel), inputs_(std::move(inputs)) {}

  [[nodiscard]] const Region::Node& kernel() const { return kernel_; }
  [[nodiscard]] Integers shape(ValueId id) const;
  [[nodiscard]] Integers strides(ValueId id) const;

  /// The kernel's next input.
  ValueId take();
  [[nodiscard]] bool has_inputs_left() const { return taken_ < inputs_.size(); }
  [[nodiscard]] ValueId first_input() const { return inputs_.at(0); }

  [[noreturn]] void misfit() const;

  /// `op` is ATen's name without `aten::`. The result is contiguous.
  ValueId call(const std::string& op, const NamedValues& tensors, Settings settings,
               const Integers& extents);
  /// Pointwise. The result is arranged in memory as the operand is.
  ValueId unary(const std::string& op, ValueId x, Settings settings = {});
  /// `add`, `sub`, `mul` or `div`, with broadcasting.
  ValueId binary(const std::string& op, ValueId a, ValueId b);
  /// Adds to each axis what `before` and `after` say for it, counting from the last axis. A
  /// negative amount cuts.
  ValueId padded(ValueId x, const Integers& before, const Integers& after, double fill = 0);

  /// Starts where `x` does.
  ValueId view(ValueId x, const Integers& extents, const Integers& steps);
  /// With the usual strides on every axis, unit axes too. A copy only if the order must change.
  ValueId contiguous(ValueId x);
  /// A view where the strides allow one, and else a copy.
  ValueId reshaped(ValueId x, const Integers& extents);
  /// Axis `i` of the view is axis `order[i]` of `x`.
  ValueId permuted(ValueId x, const std::vector<std::size_t>& order);
  ValueId with_axis_moved(ValueId x, std::size_t from, std::size_t to);
  /// Repeats unit axes. `extents` has the rank of `x`.
  ValueId expanded(ValueId x, const Integers& extents);

  Attributes attributes;

 private:
  ValueId add_result(const Integers& extents, ValueId like);
  ValueId add_result(const Integers& extents);
  ValueId append(const std::string& op, const NamedValues& tensors, Settings settings,
                 ValueId result);

  Graph& graph_;
  const Region::Node& kernel_;
  std::vector<ValueId> inputs_;
  std::size_t taken_ = 0;
};

}  // namespace opbridge::relay
