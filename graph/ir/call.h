// A call of one of the framework's ops, as it was traced.
#pragma once

#include <complex>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "graph/ir/op_table.h"
#include "graph/ir/op_traits.h"
#include "graph/ir/size.h"
#include "kernels/base/dtype.h"

namespace opbridge {

/// An argument's value. Integers are Sizes, and std::monostate is None.
struct Attribute {
  /// A position in the node's operands.
  struct Tensor {
    std::size_t position = 0;
    /// Set if the op writes this argument: the operand that it is a part of, or else itself. The
    /// node has a result that is the new value of that operand.
    std::optional<std::size_t> whole;
  };

  /// A dtype, layout, memory_format or device, by PyTorch's name.
  struct Named {
    std::string kind;
    std::string name;
  };

  using List = std::vector<Attribute>;

  std::variant<std::monostate, bool, Size, double, std::complex<double>, std::string, Tensor, Named,
               List>
      value;

  template <class Kind>
  [[nodiscard]] const Kind* as() const {
    return std::get_if<Kind>(&value);
  }

  /// If it is a bool, a constant integer or a float.
  [[nodiscard]] std::optional<double> number() const;
  /// Those of a list, or else itself.
  [[nodiscard]] List items() const { return as<List>() != nullptr ? *as<List>() : List{*this}; }
};

/// A call in the terms of a row of the op table.
struct Match {
  const OpDef* row = nullptr;
  DType compute = DType::kFloat32;
  /// One for each of the row's operands: a tensor or a number.
  std::vector<Attribute> operands;
  /// For a reduction, by the axes of its operand.
  std::vector<bool> reduced;
  /// Set, in place of those two, if the row moves data.
  std::shared_ptr<const Rewrite> rewrite;

  /// Whether the row's formula gives each element from the operands' elements at the same point.
  [[nodiscard]] bool is_pointwise() const { return row->shape == OpDef::Shape::kPointwise; }
  /// Whether it is pointwise, and its whole formula is `primitive` of its two operands in order.
  [[nodiscard]] bool is_binary(Primitive primitive) const;
  /// Whether it is pointwise, and gives its one operand, perhaps in another dtype.
  [[nodiscard]] bool is_copy() const;
};

struct Call {
  /// Such as `aten::add.Tensor`.
  std::string op;
  /// Sorted by name. One that is left out has the schema's default.
  std::vector<std::pair<std::string, Attribute>> arguments;
  /// For each of the node's results, its position among all that the op returns, or in the list if
  /// that is all. The written arguments follow those, in the order of the schema, until
  /// find_updates takes them out of this list.
  std::vector<std::size_t> picks;
  /// False if it draws random numbers, or may have an effect besides its results.
  bool pure = true;
  /// The graph's. It was traced with this as PyTorch's default dtype.
  DType default_float = DType::kFloat32;

  /// Whether its step writes the results where the plan puts them, rather than returning memory.
  bool fills_results = false;

  /// Never null.
  const OpTraits* traits = &traits_of("");
  std::optional<Match> match;
  /// Why no code is generated for it, if there is no match.
  std::string reason;

  [[nodiscard]] bool is_aten() const { return op.starts_with("aten::"); }

  /// Null if it was left out.
  [[nodiscard]] const Attribute* find(std::string_view name) const;
  /// False if it was left out, or is None.
  [[nodiscard]] bool has(std::string_view name) const;
  /// Null unless it is a tensor.
  [[nodiscard]] const Attribute::Tensor* tensor(std::string_view name) const;
};

}  // namespace opbridge
