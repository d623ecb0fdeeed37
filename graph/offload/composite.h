// A convolution, matmul or other root op, with the stages that follow it, as a backend sees them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/graph.h"
#include "graph/offload/native/activation.h"

namespace opbridge {

/// docs/backends.md lists each root's operands and attributes.
struct Composite {
  struct Operand {
    /// Such as `data`, `weight`, `bias` or `residual`.
    std::string role;
    /// Its `constant` is set, and points at its own first element, if it is a weight or a bias that
    /// is known now. A step gets the other operands in each run, in this order.
    Value value;
  };

  /// The root and its stages, as in `conv2d_bias_relu`.
  std::string name;
  DLDevice device = kCpu;
  std::map<std::string, std::vector<double>, std::less<>> attributes;
  std::vector<Operand> operands;
  std::vector<Value> results;
  /// The last stage, if it is an activation.
  cpu::Activation activation;
  /// Whether the graph returns `data`, as a forward pass does to save it for the backward one.
  bool data_is_saved = false;

  /// Null if there is no such operand.
  [[nodiscard]] const Value* find(std::string_view role) const;
  /// Among the operands of a run. Empty if it is absent or constant.
  [[nodiscard]] std::optional<std::size_t> position(std::string_view role) const;
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view attribute) const;
  [[nodiscard]] bool is_cpu_float32() const;

  /// `value` is one of `graph`'s, or a view of one.
  void add(const Graph& graph, std::string role, Value value);
};

/// The elements of a constant float32 value, which has strides of any kind, in row-major order.
void copy_floats(const Value& value, float* to);
[[nodiscard]] std::vector<float> floats_of(const Value& value);

/// `value`, with its `constant` set as in Composite::Operand if it is known.
[[nodiscard]] Value with_constant(const Graph& graph, Value value);

/// As TVM writes the graphs that it offloads: `input` and `const` nodes, and one `kernel`. The
/// constants are named after `symbol`, and an extent that varies is -1.
[[nodiscard]] std::string region_json(const Composite& composite, std::string_view backend,
                                      std::string_view symbol);

}  // namespace opbridge
