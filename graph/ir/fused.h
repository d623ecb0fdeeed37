// One kernel's work, for any device: a list of terms, evaluated at each point of a domain.
//
// A row is all the points that differ only along the reduced axes. The other axes are kept.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "graph/ir/index.h"
#include "graph/ir/op_table.h"
#include "kernels/base/dtype.h"

namespace opbridge {

struct Fused {
  /// An element of a tensor. `tensor` counts the node's operands and then its results.
  struct Access {
    std::size_t tensor = 0;
    /// In elements.
    Index index;

    bool operator==(const Access&) const = default;
  };

  struct Term {
    enum class Kind : std::uint8_t {
      /// `accesses[0]`. The inputs are tests, and if one fails it is 0 and nothing is read.
      kLoad,
      kIndex,    ///< `indices[0]`.
      kReal,     ///< `real`, as float64.
      kCast,     ///< `inputs[0]`, converted.
      kFormula,  ///< `formula` on `inputs`, in the register type of `compute`.
      kReduce,   ///< The `reduction` of `inputs[0]` over its row.
      kDot,      ///< The sum of `size` products of the two `accesses`, which advance by `steps`.
      kTest,     ///< Whether each of `indices` is 0 or more.
      kChoose,   ///< `inputs[1]` if the test `inputs[0]` holds, or else `inputs[2]`.
      /// `inputs[0]` as a position on an axis of `size`. The kernel fails if it is none.
      kPosition,
      /// `inputs[0]`. On the CPU, the kernel fails if it is 0.
      kDivisor,
    };

    /// For kPosition: which values it takes, and what PyTorch raises for the others.
    enum class Check : std::uint8_t {
      kFromEitherEnd,  ///< A negative one counts from the end. IndexError.
      kFromStart,      ///< IndexError.
      kGather,         ///< From the start too, but RuntimeError.
    };

    Kind kind = Kind::kLoad;
    /// Its value is one that this dtype can hold.
    DType dtype = DType::kFloat32;
    /// Earlier terms.
    std::vector<TermId> inputs;
    /// It lasts as long as the process.
    const Expr* formula = nullptr;
    DType compute = DType::kFloat32;
    Reduction reduction = Reduction::kSum;
    Check check = Check::kFromStart;
    std::vector<Access> accesses;
    std::vector<Index> indices;
    Sizes steps;
    Size size;
    /// The bits of a double, so that terms compare exactly.
    std::uint64_t real = 0;

    bool operator==(const Term&) const = default;

    /// Whether it is the same number at every point.
    [[nodiscard]] bool is_number() const;
    /// The terms that its indices and addresses are made of.
    [[nodiscard]] std::vector<TermId> index_terms() const;
    /// About how many simple vector instructions it takes.
    [[nodiscard]] std::int64_t cost() const;
  };

  struct Store {
    TermId term = 0;
    /// It is made at each point, or once a row. An update's may leave elements out.
    Access access;
    /// If set, it is a partial sum. The rows are counted in blocks of `rows_per_block`, and block
    /// `b` stores the sums of its columns at `access` plus `b` times this.
    std::optional<Size> block_stride;
  };

  Sizes domain;
  std::vector<bool> reduced;
  std::vector<Term> terms;
  /// One for each of the node's results. Within a row, each element is loaded for the last time
  /// before any is stored at that point, so a result may overwrite an operand of the same layout.
  std::vector<Store> stores;
  /// Not 0 if a store is a partial sum.
  Size rows_per_block;

  /// For people: its pattern, and the ops that it was made from.
  std::string pattern;
  std::vector<std::string> ops;

  /// Gives the term that is there already, if one is equal.
  TermId add(Term term);

  [[nodiscard]] bool has(Term::Kind kind) const;
  [[nodiscard]] bool has_rows() const;

  /// Calls `visit` with the index of each store, load, test and kIndex.
  void for_each_index(const std::function<void(Index&)>& visit);

  /// Removes the terms that no store depends on, and renumbers the others.
  void drop_unused_terms();

  /// By term: whether an address, a test or a kIndex is computed from it.
  [[nodiscard]] std::vector<bool> terms_behind_indices() const;
};

std::ostream& operator<<(std::ostream& out, const Fused& fused);

}  // namespace opbridge
