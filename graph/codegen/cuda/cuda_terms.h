// The statements that compute a CUDA kernel's terms. The loops round them are cuda_kernel's.
//
// Term 5 is `t5`, or `r5` as a value of its row. `l5` is the whole item of a load.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "graph/codegen/loops.h"
#include "graph/codegen/text.h"

namespace opbridge {

class CudaTerms {
 public:
  /// The terms that a block of code has named.
  using Scope = std::set<TermId>;

  /// Keeps the references. `width` is the number of elements in an item.
  CudaTerms(const Fused& fused, const Sweeps& sweeps, std::int64_t width, SizeNames& sizes,
            Code& code);

  /// Each gives an expression, after writing what that needs.
  [[nodiscard]] std::string need(TermId term, Scope& scope);
  /// The same, but it is computed here even if it is a value of the row.
  [[nodiscard]] std::string compute(TermId term, Scope& scope);
  [[nodiscard]] std::string address(const Fused::Access& access, Scope& scope);
  /// The address, the stride and the number of an item's elements.
  [[nodiscard]] std::string item_at(const Fused::Access& access, Scope& scope);
  /// For one of `item_loads`.
  [[nodiscard]] std::string load_item(TermId term, Scope& scope);

  /// A function that converts to the dtype, and a double of any value.
  [[nodiscard]] static std::string converter(DType dtype);
  [[nodiscard]] static std::string real(double value);

  /// The loads that move a whole item at once. Others are made for each element.
  std::vector<TermId> item_loads;
  /// Whether those are arrays, with an item for each `step` along the row.
  bool holds_items = false;

 private:
  [[nodiscard]] std::string guarded(const Fused::Term& load, const std::string& value,
                                    Scope& scope);
  [[nodiscard]] std::string index(const Index& index, Scope& scope);

  const Fused& fused_;
  const Sweeps& sweeps_;
  std::int64_t width_;
  SizeNames& sizes_;
  Code& code_;
};

}  // namespace opbridge
