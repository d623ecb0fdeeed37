// The expressions of a generated CPU kernel: sizes, addresses and terms. The loops round them are
// cpu_kernel's. Vectors run along the last axis, and the index of axis 2 is `i2`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graph/ir/fused.h"

namespace opbridge {

class CpuTerms {
 public:
  /// `fused` has been through arrange_loops, and must outlive this.
  CpuTerms(const Fused& fused, int vector_bytes);

  [[nodiscard]] int lanes() const { return lanes_; }
  /// The sizes that `size` has named `n0`, `n1` and so on.
  [[nodiscard]] const Sizes& arguments() const { return arguments_; }

  [[nodiscard]] std::string size(const Size& size);
  [[nodiscard]] std::string vector_type(DType dtype) const;
  [[nodiscard]] static std::string_view memory_type(DType dtype);

  /// Any term but a reduction, given its inputs. In a tail, only `count` lanes exist.
  [[nodiscard]] std::string value(const Fused::Term& term, const std::vector<std::string>& inputs,
                                  bool is_tail);
  [[nodiscard]] std::string store(const Fused::Access& access, const std::string& value,
                                  bool is_tail);

  /// An expression for a new reducer.
  [[nodiscard]] std::string reducer(const Fused::Term& term) const;

 private:
  [[nodiscard]] std::string constant(DType dtype) const;
  [[nodiscard]] std::string number(const Fused::Term& term);
  [[nodiscard]] std::string address(const Fused::Access& access);
  [[nodiscard]] std::string load(const Fused::Access& access, bool is_tail);
  [[nodiscard]] std::string dot(const Fused::Term& term, bool is_tail);

  const Fused& fused_;
  int lanes_;
  Sizes arguments_;
};

}  // namespace opbridge
