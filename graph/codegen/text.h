// The pieces of C++ that both targets write. Tensor 2 is `p2`, the position along axis 2 is `i2`,
// and the sizes that a kernel takes are `n0`, `n1` and so on.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

#include "graph/ir/fused.h"

namespace opbridge {

class Code {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    (out_ << ... << parts) << '\n';
  }

  [[nodiscard]] std::string take() { return std::exchange(out_, {}).str(); }

  /// What `write` adds, which is then not kept.
  template <class Write>
  [[nodiscard]] std::string capture(const Write& write) {
    std::ostringstream earlier = std::exchange(out_, {});
    write();
    return std::exchange(out_, std::move(earlier)).str();
  }

 private:
  std::ostringstream out_;
};

/// Writes sizes and indices, and lists the sizes that the kernel must be given.
class SizeNames {
 public:
  /// Gives an int64 term as a plain number.
  using TermText = std::function<std::string(TermId)>;

  /// A literal if it is constant.
  [[nodiscard]] std::string size(const Size& size);
  [[nodiscard]] std::string index(const Index& index, const TermText& term);
  /// The offset is an argument even if it is constant, so that one kernel serves many slices.
  [[nodiscard]] std::string address(const Fused::Access& access, const TermText& term);

  [[nodiscard]] const Sizes& arguments() const { return arguments_; }

 private:
  [[nodiscard]] std::string argument(const Size& size);
  [[nodiscard]] std::string varying_part(const Index& index, const TermText& term);

  Sizes arguments_;
};

/// The formula as an expression. The parts that it uses twice are first defined in `code`, with
/// names that start with `prefix`.
[[nodiscard]] std::string formula_text(const Expr& formula, std::span<const std::string> operands,
                                       const std::function<std::string(double)>& constant,
                                       const std::string& prefix, Code& code);

/// `value` if all the tests hold. Otherwise it is not evaluated, and the result is zeros.
[[nodiscard]] std::string zero_unless(const std::vector<std::string>& tests,
                                      const std::string& value);

/// C++ literals that are exact. The first is a double and the second a long.
[[nodiscard]] std::string literal(double value);
[[nodiscard]] std::string literal(std::int64_t value);

/// Of an element in memory.
[[nodiscard]] std::string_view memory_type(DType dtype);
[[nodiscard]] std::string_view name_of(Reduction reduction);

/// What a kReduce term starts from. `real` writes a float.
[[nodiscard]] std::string identity_of(const Fused::Term& term, std::string (*real)(double));

}  // namespace opbridge
