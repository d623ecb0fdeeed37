// One kernel's work, for any device: a list of terms, evaluated at each point of a domain.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "graph/ir/op_table.h"
#include "graph/ir/size.h"
#include "kernels/base/dtype.h"

namespace opbridge {

struct Fused {
  /// How a tensor is indexed. `tensor` counts the node's operands and then its results.
  struct Access {
    std::size_t tensor = 0;
    /// In elements, by the domain's axes. 0 where it does not vary.
    Sizes strides;

    bool operator==(const Access&) const = default;
  };

  struct Term {
    enum class Kind : std::uint8_t {
      kLoad,     ///< `accesses[0]`.
      kInteger,  ///< `size`, as int64.
      kReal,     ///< `real`, as float64.
      kCast,     ///< `inputs[0]`, converted.
      kFormula,  ///< `row`'s formula on `inputs`, in the register type of `compute`.
      kReduce,   ///< `inputs[0]`, gathered as `row` says over the reduced axes.
      kDot,      ///< The sum of `size` products of the two `accesses`, which advance by `steps`.
    };

    Kind kind = Kind::kLoad;
    /// Its value is one that this dtype can hold.
    DType dtype = DType::kFloat32;
    /// Earlier terms.
    std::vector<std::size_t> inputs;
    const OpDef* row = nullptr;
    DType compute = DType::kFloat32;
    std::vector<Access> accesses;
    Sizes steps;
    Size size;
    double real = 0;
  };

  struct Store {
    std::size_t term = 0;
    /// It varies along every kept axis, and along all the reduced axes or none.
    Access access;
  };

  Sizes domain;
  std::vector<bool> reduced;
  std::vector<Term> terms;
  /// One for each of the node's results. Within a row, each element is loaded for the last time
  /// before any is stored at that point, so a result may overwrite an operand of the same layout.
  std::vector<Store> stores;

  /// For people: its pattern, and the ops that it was made from.
  std::string pattern;
  std::vector<std::string> ops;
};

}  // namespace opbridge
