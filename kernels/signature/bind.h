// Checks a call's arguments against a signature, and gives the shapes of its outputs.
//
// It is a template over the size type, so that real and symbolic calls run the same rules.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>

#include "kernels/base/error.h"
#include "kernels/signature/mangle.h"
#include "kernels/signature/signature.h"

namespace opbridge {

/// Axes that `...` can stand for.
inline constexpr std::size_t kMaxLeadingRank = 64;

/// What Binding needs of a size type. The `holds` functions may assume, and record, their answer.
struct ConcreteSizes {
  using Int = std::int64_t;

  static bool holds_equal(Int a, Int b) { return a == b; }
  static bool holds_nonnegative(Int a) { return a >= 0; }
  static bool is_known_as(Int a, std::int64_t value) { return a == value; }
  static bool is_known_below(Int a, Int b) { return a < b; }
  static Int at_least_one(Int a) { return std::max<Int>(a, 1); }
  static std::int64_t known_or_one(Int a) { return a; }

  /// Division rounds down, as in Python. Empty on overflow and on division by zero.
  static std::optional<Int> apply(Extent::Op op, Int a, Int b) {
    using enum Extent::Op;
    if (op == kMin || op == kMax) return op == kMin ? std::min(a, b) : std::max(a, b);
    Int result = 0;
    if (op == kDivide || op == kModulo) {
      if (b == 0 || (a == INT64_MIN && b == -1)) return std::nullopt;
      const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
      return op == kDivide ? a / b - (rounded_up ? 1 : 0) : a % b + (rounded_up ? b : 0);
    }
    const bool overflow = op == kAdd        ? __builtin_add_overflow(a, b, &result)
                          : op == kSubtract ? __builtin_sub_overflow(a, b, &result)
                                            : __builtin_mul_overflow(a, b, &result);
    return overflow ? std::nullopt : std::optional(result);
  }
};

/// One input of a call. A list gives its first tensor. Scalars that are no extent give nothing.
template <class Int>
struct Operand {
  /// True for a tensor that was given.
  bool present = false;
  DType dtype = DType::kFloat32;
  /// Of a tensor. For `int[n]`, its items.
  std::span<const Int> shape;
  Int integer = 0;
};

template <class Sizes>
class Binding {
 public:
  using Int = typename Sizes::Int;

  /// Keeps references to all three. Throws Error, starting with `op`, if the inputs do not fit.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only bound entries are read.
  Binding(const Signature& signature, const std::string& op, std::span<const Operand<Int>> inputs)
      : signature_(signature), op_(op), inputs_(inputs) {
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      const Parameter& parameter = signature.parameters[index];
      if (parameter.is_extent()) {
        set(parameter.variable, inputs[index].integer, index);
      } else if (parameter.kind == Parameter::Kind::kInt) {
        for (std::size_t at = 0; at < parameter.items.size(); ++at)
          set(parameter.items[at].variable, inputs[index].shape[at], index);
      } else if (inputs[index].present) {
        bind_dtype(index);
        if (!parameter.any_shape) bind_rank(index);
      } else if (parameter.is_tensor() && !parameter.optional && !parameter.random) {
        fail("'", parameter.name, "' is not optional, but no tensor was given");
      }
    }
    if (!is_countable(leading())) fail("'...' is [", join(leading()), "], ", kUncountable);
    if (signature.broadcast) check_broadcast_inputs();
    for (const BindStep& step : signature.bind_steps) {
      if (inputs[step.parameter].present) bind_axis(step);
    }
    for (const std::size_t variable : signature.dynamic_variables) choose(variable, 0);
  }

  /// Gives a `dyn` variable its value, which is 0 until then.
  void choose(std::size_t variable, Int value) { set(variable, std::move(value), 0); }

  [[nodiscard]] const DTypeChoice& dtypes() const { return dtypes_; }
  [[nodiscard]] const Int& variable(std::size_t index) const { return values_[index]; }

  /// What `...` stands for, after broadcasting.
  [[nodiscard]] std::span<const Int> leading() const { return {leading_.data(), leading_rank_}; }

  [[nodiscard]] bool exists(const Parameter& output) const {
    return !output.optional || inputs_[output.present_with].present;
  }

  template <class Vector>
  [[nodiscard]] Vector shape_of(const Parameter& output) const {
    if (output.like) {
      return Vector(inputs_[*output.like].shape.begin(), inputs_[*output.like].shape.end());
    }
    Vector shape(leading_.begin(), leading_.begin() + (output.leading ? leading_rank_ : 0));
    for (const Extent& extent : output.extents) {
      shape.push_back(evaluate(extent));
      if (Sizes::holds_nonnegative(shape.back())) continue;
      fail("'", output.name, "' would have a negative extent, since ", explain(extent));
    }
    if (!is_countable({shape.data(), shape.size()}))
      fail("'", output.name, "' would have shape [", join(shape), "], ", kUncountable);
    return shape;
  }

 private:
  static constexpr std::size_t kNone = kMaxParameters;
  static constexpr const char* kUncountable = "whose product does not fit in 64 bits";

  /// An extent of 0 excuses nothing: kernels multiply the others without it.
  static bool is_countable(std::span<const Int> outer, std::span<const Int> inner = {}) {
    std::int64_t count = 1;
    for (const std::span<const Int> axes : {outer, inner}) {
      for (const Int& size : axes) {
        const std::int64_t factor = std::max<std::int64_t>(Sizes::known_or_one(size), 1);
        if (__builtin_mul_overflow(count, factor, &count)) return false;
      }
    }
    return true;
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(op_, ": ", parts..., ".\n  signature: ", signature_.text);
  }

  [[nodiscard]] std::string shape_text(std::size_t input) const {
    return concat("[", join(inputs_[input].shape), "]");
  }

  template <class... Parts>
  [[noreturn]] void fail_shape(std::size_t input, const Parts&... parts) const {
    fail("'", signature_.parameters[input].name, "' has shape ", shape_text(input), ", but ",
         parts...);
  }

  [[nodiscard]] std::string origin(std::size_t input) const {
    if (!inputs_[input].present) return {};
    return concat(" (from '", signature_.parameters[input].name, "', shape ", shape_text(input),
                  ")");
  }

  [[nodiscard]] std::string variable_values(const Extent& extent) const {
    std::vector<std::string> facts;
    for (const Extent::Term& term : extent.terms) {
      if (term.op != Extent::Op::kVariable) continue;
      const auto index = static_cast<std::size_t>(term.value);
      std::string fact =
          concat(signature_.variables[index], " is ", values_[index], origin(sources_[index]));
      if (std::find(facts.begin(), facts.end(), fact) == facts.end()) facts.push_back(fact);
    }
    return join(facts, " and ");
  }

  [[nodiscard]] std::string explain(const Extent& extent) const {
    std::string facts = variable_values(extent);
    if (facts.empty()) return concat("that axis must be ", evaluate(extent));
    if (extent.terms.size() == 1) return facts;
    return concat(extent.text, " is ", evaluate(extent), ", as ", facts);
  }

  void set(std::size_t variable, Int value, std::size_t source) {
    values_[variable] = std::move(value);
    sources_[variable] = static_cast<std::uint8_t>(source);
    bound_ |= std::uint64_t{1} << variable;
  }

  void bind_dtype(std::size_t input) {
    const Parameter& tensor = signature_.parameters[input];
    const DType given = inputs_[input].dtype;
    if (tensor.dtype) {
      if (given == *tensor.dtype) return;
      fail("'", tensor.name, "' is ", name_of(given), ", but must be ", name_of(*tensor.dtype),
           ". Cast it");
    }
    if ((bound_dtypes_ >> tensor.variable & 1U) == 0) {
      bound_dtypes_ |= 1U << tensor.variable;
      dtypes_[tensor.variable] = given;
      dtype_sources_[tensor.variable] = static_cast<std::uint8_t>(input);
    } else if (given != dtypes_[tensor.variable]) {
      fail("'", tensor.name, "' is ", name_of(given), ", but ",
           signature_.dtype_variables[tensor.variable], " is ", name_of(dtypes_[tensor.variable]),
           " (from '", signature_.parameters[dtype_sources_[tensor.variable]].name,
           "'). Cast one of them");
    }
  }

  [[nodiscard]] std::span<const Int> leading_of(std::size_t input) const {
    const std::span<const Int> shape = inputs_[input].shape;
    return shape.first(shape.size() - signature_.parameters[input].extents.size());
  }

  [[nodiscard]] bool is_leading(std::span<const Int> axes) const {
    return axes.size() == leading_rank_ &&
           std::equal(axes.begin(), axes.end(), leading_.begin(), Sizes::holds_equal);
  }

  void bind_rank(std::size_t input) {
    const Parameter& tensor = signature_.parameters[input];
    const std::size_t rank = inputs_[input].shape.size();
    if (tensor.leading ? rank < tensor.extents.size() : rank != tensor.extents.size()) {
      fail_shape(input, "must have rank ", tensor.extents.size(), tensor.leading ? " or more" : "");
    }
    if (!tensor.leading) return;
    const std::span<const Int> axes = leading_of(input);
    if (axes.size() > kMaxLeadingRank) fail_shape(input, "'...' is limited to 64 axes");
    if (leading_source_ == kNone) {
      leading_source_ = input;
      leading_rank_ = axes.size();
      std::copy(axes.begin(), axes.end(), leading_.begin());
    } else if (signature_.broadcast) {
      broadcast(input, axes);
    } else if (!is_leading(axes)) {
      fail_shape(input, "'...' is [", join(leading()), "]", origin(leading_source_));
    }
  }

  void broadcast(std::size_t input, std::span<const Int> axes) {
    const std::size_t added = axes.size() - std::min(axes.size(), leading_rank_);
    for (std::size_t back = 1; back <= axes.size() - added; ++back) {
      const Int& given = axes[axes.size() - back];
      Int& size = leading_[leading_rank_ - back];
      if (Sizes::is_known_as(size, 1)) {
        size = given;
      } else if (!Sizes::is_known_as(given, 1) && !Sizes::holds_equal(size, given)) {
        fail_shape(input, "that does not broadcast with an axis of ", size,
                   origin(leading_source_));
      }
    }
    if (added == 0) return;
    std::move_backward(leading_.begin(), leading_.begin() + leading_rank_,
                       leading_.begin() + axes.size());
    std::copy_n(axes.begin(), added, leading_.begin());
    leading_rank_ = axes.size();
  }

  void check_broadcast_inputs() const {
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      const Parameter& tensor = signature_.parameters[input];
      if (!tensor.leading || !inputs_[input].present) continue;
      if (tensor.mut && !is_leading(leading_of(input))) {
        fail_shape(input, "it is written in place and cannot broadcast to [", join(leading()), "]");
      }
      if (!is_countable(leading(), inputs_[input].shape.last(tensor.extents.size()))) {
        fail_shape(input, "'...' broadcasts to [", join(leading()), "], which gives it a shape ",
                   kUncountable);
      }
    }
  }

  void bind_axis(const BindStep& step) {
    const Parameter& tensor = signature_.parameters[step.parameter];
    const Extent& extent = tensor.extents[step.axis];
    const Int& size = inputs_[step.parameter].shape.last(tensor.extents.size())[step.axis];
    if (!step.unknown || (bound_ >> *step.unknown & 1U) != 0) {
      if (!Sizes::holds_equal(evaluate(extent), size)) fail_shape(step.parameter, explain(extent));
    } else if (extent.terms.size() == 1) {
      set(*step.unknown, size, step.parameter);
    } else {
      solve(extent, size, *step.unknown, step.parameter);
    }
  }

  // The extent is linear in the unknown, so its values at 0 and 1 determine it.
  void solve(const Extent& extent, const Int& size, std::size_t unknown, std::size_t input) {
    using enum Extent::Op;
    const std::string& name = signature_.variables[unknown];
    set(unknown, 0, input);
    const Int offset = evaluate(extent);
    set(unknown, 1, input);
    const Int scale = apply(extent, kSubtract, evaluate(extent), offset);
    if (Sizes::is_known_as(scale, 0)) {
      fail_shape(input, extent.text, " is the same for every ", name, ", so ", name, " is unknown");
    }
    set(unknown, apply(extent, kDivide, apply(extent, kSubtract, size, offset), scale), input);
    if (!Sizes::holds_nonnegative(values_[unknown]) ||
        !Sizes::holds_equal(evaluate(extent), size)) {
      fail_shape(input, "no whole ", name, " makes ", extent.text, " equal ", size);
    }
  }

  [[nodiscard]] Int apply(const Extent& extent, Extent::Op op, const Int& a, const Int& b) const {
    std::optional<Int> result = Sizes::apply(op, a, b);
    if (!result) fail(extent.text, " overflows or divides by zero, as ", variable_values(extent));
    return *std::move(result);
  }

  [[nodiscard]] Int evaluate(const Extent& extent) const {
    return evaluate(extent, extent.terms.back());
  }

  [[nodiscard]] Int evaluate(const Extent& extent, const Extent::Term& term) const {
    if (term.op == Extent::Op::kNumber) return term.value;
    if (term.op == Extent::Op::kVariable) return values_[static_cast<std::size_t>(term.value)];
    return apply(extent, term.op, evaluate(extent, extent.terms[term.left]),
                 evaluate(extent, extent.terms[term.right]));
  }

  const Signature& signature_;
  const std::string& op_;
  std::span<const Operand<Int>> inputs_;

  DTypeChoice dtypes_{};
  std::array<std::uint8_t, kMaxDTypeVariables> dtype_sources_{};
  unsigned bound_dtypes_ = 0;

  std::array<Int, kMaxExtentVariables> values_;
  std::array<std::uint8_t, kMaxExtentVariables> sources_;
  std::uint64_t bound_ = 0;

  std::array<Int, kMaxLeadingRank> leading_;
  std::size_t leading_rank_ = 0;
  std::size_t leading_source_ = kNone;
};

}  // namespace opbridge
