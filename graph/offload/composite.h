// A convolution, matmul or other root op, with the stages that follow it, as a backend sees them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "graph/ir/graph.h"
#include "graph/offload/native/activation.h"

namespace opbridge {

/// Each list has an item for each spatial axis.
struct Convolution {
  std::vector<std::int64_t> strides, padding, dilation;
  std::int64_t groups = 1;
};

/// In both, the weight is the transpose of the right factor.
struct Dense {};
struct BatchMatmul {};

/// Over two axes.
struct MaxPool {
  std::vector<std::int64_t> size, strides, padding, dilation;
  bool ceil_mode = false;
};

struct Attention {
  bool is_causal = false;
  std::optional<double> scale;
};

/// Its results are the gradients of the query, the key and the value.
struct AttentionBackward {
  Attention forward;
};

/// Any other pure op that has no formula. Each of the call's operands is a Role::kArgument.
struct OtherOp {
  Call call;
};

enum class Role : std::uint8_t {
  kData,
  kWeight,
  kBias,
  kResidual,
  kQuery,
  kKey,
  kValue,
  kMask,
  kOutput,
  kLogSumExp,
  kGradient,
  kArgument,
  kScale
};

/// result = activation(root * scale + bias + residual). docs/backends.md lists each root's
/// operands.
struct Composite {
  struct Operand {
    Role role;
    /// Its `constant` is set, and points at its own first element, if it is a weight, a scale or a
    /// bias that is known now. A step gets the other operands in each run, in this order.
    Value value;
  };

  std::variant<Convolution, Dense, BatchMatmul, MaxPool, Attention, AttentionBackward, OtherOp>
      root;
  DLDevice device = kCpu;
  std::vector<Operand> operands;
  std::vector<Value> results;
  cpu::Activation activation;
  /// On the CPU, bfloat16 or int8 if the root's factors are taken in that dtype, and summed in 32
  /// bits. Operands may still be float32, and are then rounded or quantised as they are read.
  DType precision = DType::kFloat32;
  /// Whether the graph returns `data`, as a forward pass does to save it for the backward one.
  bool data_is_saved = false;

  template <class Root>
  [[nodiscard]] bool is() const {
    return std::holds_alternative<Root>(root);
  }
  template <class Root>
  [[nodiscard]] const Root& as() const {
    return std::get<Root>(root);
  }

  /// For people, as in `conv2d_bias_relu` or `dense_bias.int8`.
  [[nodiscard]] std::string name() const;
  /// Whether it has a scale, a bias, a residual or an activation.
  [[nodiscard]] bool has_epilogue() const;
  /// Null if there is no such operand.
  [[nodiscard]] const Value* find(Role role) const;
  /// Among the operands of a run. Empty if it is absent or constant.
  [[nodiscard]] std::optional<std::size_t> position(Role role) const;
  /// Whether all its operands and results have this dtype.
  [[nodiscard]] bool is_all(DType dtype) const;
  /// Its precision too.
  [[nodiscard]] bool is_cpu_float32() const;

  /// `value` is one of `graph`'s, or a view of one.
  void add(const Graph& graph, Role role, Value value);
};

/// The elements of a constant float32, bfloat16 or int8 value, which has strides of any kind, in
/// row-major order. The first keeps their dtype.
void copy_elements(const Value& value, void* to);
void copy_floats(const Value& value, float* to);
[[nodiscard]] std::vector<float> floats_of(const Value& value);

/// `value`, with its `constant` set as in Composite::Operand if it is known.
[[nodiscard]] Value with_constant(const Graph& graph, Value value);

/// As TVM writes the graphs that it offloads: `input` and `const` nodes, and one `kernel`. The
/// constants are named after `symbol`, and an extent that varies is -1.
[[nodiscard]] std::string region_json(const Composite& composite, std::string_view backend,
                                      std::string_view symbol);

}  // namespace opbridge
