// Builds the terms of one kernel.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "graph/ir/call.h"
#include "graph/ir/fused.h"

namespace opbridge {

class Body {
 public:
  explicit Body(Sizes domain);
  Body(const Body&) = delete;
  Body& operator=(const Body&) = delete;
  virtual ~Body() = default;

  /// An element of an operand of the node at hand, in its own dtype. The operand is broadcast: it
  /// takes the last positions of `at`, and none for an axis of one element.
  [[nodiscard]] virtual TermId read(std::size_t operand, const Point& at) = 0;

  /// The point that the kernel is at.
  [[nodiscard]] Point here() const;

  /// A bool, an integer or a float, as int64 or float64.
  [[nodiscard]] TermId number(const Attribute& attribute);
  /// `dtype` is int32 or int64.
  [[nodiscard]] TermId value_of(const Index& index, DType dtype = DType::kInt64);
  [[nodiscard]] TermId cast(TermId term, DType dtype);
  /// The inputs and the result have the same dtype. `formula` must last as long as the process.
  [[nodiscard]] TermId apply(const Expr& formula, std::vector<TermId> inputs);

  /// An index that is not affine.
  [[nodiscard]] Index computed(const Expr& formula, const std::vector<Index>& inputs);
  /// An integer from the data, checked to lie on an axis of `extent`.
  [[nodiscard]] Index position(TermId term, const Size& extent, Fused::Term::Check check);

  /// `inside()` where each of `bounds` is 0 or more, and elsewhere `otherwise()`. What `inside`
  /// reads is read only there. Neither is called unless some point may need it.
  [[nodiscard]] TermId where(std::vector<Index> bounds, const std::function<TermId()>& inside,
                             const std::function<TermId()>& otherwise);

 protected:
  [[nodiscard]] TermId load(Fused::Access access, DType dtype);

  Fused fused_;

 private:
  [[nodiscard]] bool is_never_negative(const Index& index) const;

  /// The tests of the calls of `where` that are under way.
  std::vector<TermId> guards_;
};

}  // namespace opbridge
