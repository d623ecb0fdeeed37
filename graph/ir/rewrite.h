// What an op that moves data does: it rewrites the point of its result into points of its operands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/body.h"
#include "graph/ir/graph.h"

namespace opbridge {

/// It knows the shapes of the call's tensors but not their strides, so passes may change those.
struct Rewrite {
  /// Evenly spaced positions along one axis of `self`, which the operand `source` replaces.
  struct Window {
    std::size_t self = 0;
    std::size_t source = 0;
    std::size_t axis = 0;
    Size start;
    /// 0 if the source lacks the axis.
    Size step;
  };

  /// The element at a point of `space`.
  std::function<TermId(Body&, const Point&)> element;
  /// For an op that works in place: where in `self` that element goes.
  std::function<Point(Body&, const Point&)> destination;
  /// The result's shape, unless there is a destination.
  Sizes space;
  std::optional<Window> window;
  /// The operands that hold positions. If there are any, the op can fail.
  std::vector<std::size_t> index_operands;
  /// Sizes that must be 0 or more, or else it would reach outside a tensor.
  Sizes needs;
};

/// A call's arguments, for the function that makes its Rewrite. Each method throws Unfit if the
/// argument is of another kind.
class TracedCall {
 public:
  /// Says why no code can be generated for the call.
  struct Unfit : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  struct Tensor {
    /// Among the node's operands.
    std::size_t position = 0;
    DType dtype = DType::kFloat32;
    Sizes shape;
  };

  TracedCall(const Graph& graph, const Node& node);

  /// For an op that works in place, the tensor that it changes.
  [[nodiscard]] const Value& result() const { return result_; }

  /// False if it was left out, or is None.
  [[nodiscard]] bool has(std::string_view name) const { return call_.has(name); }
  [[nodiscard]] Tensor tensor(std::string_view name) const;
  [[nodiscard]] std::vector<std::optional<Tensor>> tensors(std::string_view name) const;
  /// A tensor of int32 or int64, which is noted as one of the Rewrite's `index_operands`.
  [[nodiscard]] Tensor as_indices(Tensor tensor);
  /// A real number that the result's dtype can hold.
  [[nodiscard]] Attribute number(std::string_view name) const;
  [[nodiscard]] Size size(std::string_view name) const;
  /// A list, or else the argument itself.
  [[nodiscard]] Attribute::List items(std::string_view name) const {
    return argument(name).items();
  }
  [[nodiscard]] Sizes sizes(std::string_view name) const;
  /// Counted from the start.
  [[nodiscard]] std::vector<std::size_t> axes(std::string_view name, std::size_t rank) const;

  /// Throws Unfit unless the condition holds.
  static void require(bool condition, std::string_view reason = "its arguments are unusual");
  void require_shape(const Sizes& shape) const;
  /// Notes a size that must be 0 or more in each run.
  void need(const Size& size);

  /// Adds what was noted.
  [[nodiscard]] Rewrite complete(Rewrite rewrite) const;

 private:
  [[nodiscard]] const Attribute& argument(std::string_view name) const;
  [[nodiscard]] Tensor tensor(const Attribute& attribute) const;

  const Graph& graph_;
  const Node& node_;
  const Call& call_;
  const Value& result_;
  std::vector<std::size_t> index_operands_;
  Sizes needs_;
};

}  // namespace opbridge
