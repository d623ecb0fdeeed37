// A number that follows from a call's sizes and scalars, as a trace recorded it.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <string>
#include <variant>
#include <vector>

#include "bridge/visibility.h"

namespace opbridge {

/// An absent tensor is undefined. A scalar is None, a bool, an int or a float.
struct Operands {
  c10::SmallVector<at::Tensor, 8> tensors;
  c10::SmallVector<c10::IValue, 4> scalars;
};

/// It is computed in float64, which holds every size exactly. A condition is 0 or 1.
class OPBRIDGE_CORE_API Arithmetic {
 public:
  using Token = std::variant<double, std::string>;

  /// In postfix order: `x.shape[1] < 2 * k` is `0 1 "size" 2 0 "scalar" "*" "<"`.
  explicit Arithmetic(const std::vector<Token>& tokens);

  /// NaN if any step is not finite, since Python may raise there.
  [[nodiscard]] double evaluate(const Operands& operands) const;

 private:
  struct Step {
    double number = 0;
    /// Null for a number. It gets the last value as `b`, and if it `takes_two`, the one before.
    double (*function)(const Operands& operands, double a, double b) = nullptr;
    bool takes_two = false;
  };

  static Step step_named(const std::string& name);

  std::vector<Step> steps_;
};

}  // namespace opbridge
