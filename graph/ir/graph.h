// A traced graph: typed values, and the nodes that compute them. A value never changes. A write
// makes a new value, which place_writes puts into the old one's memory if nothing needs that.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "graph/ir/call.h"
#include "graph/ir/fused.h"
#include "graph/ir/offloaded.h"
#include "kernels/loader/host.h"

namespace opbridge {

/// A position in a graph's values.
using ValueId = std::uint32_t;

struct Constant {
  const void* data = nullptr;
  std::shared_ptr<const void> owner;
};

/// An argument, a constant, a node's result, or a view of one of those. A view needs no node, since
/// every value has known strides. Whoever changes a value's strides must change its views' too.
struct Value {
  DType dtype = DType::kFloat32;
  Sizes shape;
  /// In elements.
  Sizes strides;
  /// The value that owns the memory: itself, unless it is a view. Never a view.
  ValueId base = 0;
  /// In elements, from the start of the base.
  Size offset;
  /// Set on the base only.
  std::optional<Constant> constant;
  /// Set on a base by place_writes: the argument or earlier result whose memory it takes over.
  std::optional<ValueId> home;
};

/// Says that a node's result is a copy of an operand, with a part of it changed.
///
///     cache[:, 3] = x     `whole` is `cache`, and `target` is `cache[:, 3]`
///
/// Either the target is the whole, or the result has the strides of the whole.
struct Update {
  /// Positions in the node's operands. A fused node has only the whole.
  std::size_t target = 0;
  std::size_t whole = 0;
  /// A position in its results.
  std::size_t result = 0;
};

struct Node {
  std::string name;
  std::vector<ValueId> operands;
  /// Never views.
  std::vector<ValueId> results;
  std::variant<Call, Fused, Offloaded> work;
  /// For each traced call that it stands for, the path of the module that made it, if any did.
  std::vector<std::string> modules;
  std::vector<Update> updates;

  /// Gives its position, which it has already if it is one of the operands.
  std::size_t add_operand(ValueId id);

  /// Null unless it is a call that has a match.
  [[nodiscard]] const Match* match() const {
    const auto* call = std::get_if<Call>(&work);
    return call != nullptr && call->match ? &*call->match : nullptr;
  }
};

struct Graph {
  struct Argument {
    std::string name;
    ValueId value = 0;
    /// In a graph for a GPU: it is on the CPU, and stands only for its extents.
    bool on_cpu = false;
  };

  /// Something that tracing assumed of the inputs' extents.
  struct Check {
    /// Not 0 if it is true.
    Size holds;
    std::string text;
  };

  std::string name;
  DLDevice device = kCpu;
  /// What PyTorch gave a Python float when the graph was traced.
  DType default_float = DType::kFloat32;
  /// The passes that are switched off, by name.
  std::set<std::string, std::less<>> skipped;
  /// As in Program::Interface.
  std::string convention;
  /// For people: each product's precision and error, if some are narrow.
  std::string accuracy;
  /// False for version 1 of the format, where `checks` let through every length of 0 or 1.
  bool checks_small_sizes = true;

  std::vector<Value> values;
  /// Inputs, then weights.
  std::vector<Argument> arguments;
  std::size_t input_count = 0;
  /// In the order of execution.
  std::vector<Node> nodes;
  /// The results, and then a new value for each of `writes`.
  std::vector<ValueId> outputs;
  /// The positions of the arguments that a run changes.
  std::vector<std::size_t> writes;
  /// False if the caller bumps the version counters of those.
  bool bumps_versions = true;
  std::vector<Check> checks;
  /// As JSON: graphs with the same arguments and constants, for shapes that this one refuses.
  std::vector<std::string> alternatives;

  /// Adds a value that owns its memory.
  ValueId add(DType dtype, Sizes shape, Sizes strides);

  [[nodiscard]] const Value& base_of(ValueId id) const { return values[values[id].base]; }
  /// The value that a storage is made for, and that this one's elements lie in.
  [[nodiscard]] ValueId home_of(ValueId id) const {
    return base_of(id).home.value_or(values[id].base);
  }
  /// Whether it is one of the arguments that a run changes.
  [[nodiscard]] bool is_written(ValueId id) const;
  [[nodiscard]] std::span<const ValueId> results() const {
    return std::span(outputs).first(outputs.size() - writes.size());
  }
};

/// The axes from outermost to innermost, if the value has no gaps and no overlap in any run.
[[nodiscard]] std::optional<std::vector<std::int64_t>> dense_order(const Value& value);

[[nodiscard]] Sizes contiguous_strides(const Sizes& shape);

/// From the start of the value's first element to the end of its last.
[[nodiscard]] std::size_t spanned_bytes(const Value& value, const Extents& extents);

}  // namespace opbridge
