#include "graph/ir/movement.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graph/ir/lookups.h"
#include "graph/ir/match.h"

namespace opbridge {
namespace moves {
namespace {

using namespace formulas;
using Tensor = TracedCall::Tensor;
using Element = std::function<TermId(Body&, const Point&)>;

/// Each piece adds tests at every point. ATen copies more than this faster.
constexpr std::size_t kMostPieces = 16;
/// A rolled axis doubles the loads.
constexpr std::size_t kMostRolledAxes = 3;
/// The longest axis whose resizing is compared with PyTorch's, position by position.
constexpr std::int64_t kLongestResized = 1 << 16;

const Expr i = Expr::operand(0);
const Expr n = Expr::operand(1);
const Expr kQuotientOf = call(Primitive::kQuotient, i, n);
const Expr kModulo = call(Primitive::kFmod, i, n);
const Expr kClamped = clamp(i, 0, n);
const Expr kReflected = n - call(Primitive::kAbs, n - call(Primitive::kAbs, i));
const Expr kProgression = i + n * Expr::operand(2);

Element element_of(const Tensor& x) {
  return [position = x.position](Body& body, const Point& at) { return body.read(position, at); };
}

/// `self`, which must have the result's dtype.
Tensor self_of(const TracedCall& call) {
  Tensor self = call.tensor("self");
  TracedCall::require(self.dtype == call.result().dtype);
  return self;
}

std::function<TermId()> filled(Body& body, const Attribute& number, DType dtype) {
  return [&body, number, dtype] { return body.cast(body.number(number), dtype); };
}

Rewrite arange(TracedCall& call) {
  const DType dtype = call.result().dtype;
  const Attribute start = call.has("start") ? call.number("start") : Attribute{Size(0)};
  const Attribute step = call.has("step") ? call.number("step") : Attribute{Size(1)};
  TracedCall::require(call.result().shape.size() == 1 && dtype != DType::kBool);
  if (start.as<Size>() != nullptr && step.as<Size>() != nullptr && !is_inexact(dtype)) {
    return {[=](Body& body, const Point& at) {
      return body.value_of(at[0] * *step.as<Size>() + *start.as<Size>(), register_type(dtype));
    }};
  }
  // In 16 bits, PyTorch rounds the start of each vector, so its result depends on the processor.
  TracedCall::require(is_inexact(dtype) && register_type(dtype) == dtype,
                      "it would round otherwise");
  return {[=](Body& body, const Point& at) {
    const auto wide = [&](TermId term) { return body.cast(term, DType::kFloat64); };
    return body.apply(kProgression, {wide(body.number(start)), wide(body.number(step)),
                                     wide(body.value_of(at[0]))});
  }};
}

Rewrite flip(TracedCall& call) {
  const Tensor x = self_of(call);
  const std::vector<std::size_t> axes = call.axes("dims", x.shape.size());
  call.require_shape(x.shape);
  return {[=](Body& body, Point at) {
    for (const std::size_t axis : axes) at[axis] = x.shape[axis] - 1 - at[axis];
    return body.read(x.position, at);
  }};
}

/// A stretch of one axis, whose elements `element` gives by their places within it.
struct Piece {
  Size start;
  Size length;
  Element element;
};

/// The pieces must cover the axis.
TermId joined(Body& body, const Point& at, std::size_t axis, std::span<const Piece> pieces,
              DType dtype) {
  if (pieces.empty()) return filled(body, {Size(0)}, dtype)();
  Point within = at;
  within[axis] = at[axis] - pieces[0].start;
  return body.where(
      {within[axis], pieces[0].length - 1 - within[axis]},
      [&] { return body.cast(pieces[0].element(body, within), dtype); },
      [&] { return joined(body, at, axis, pieces.subspan(1), dtype); });
}

Element joined(std::size_t axis, std::vector<Piece> pieces, DType dtype) {
  return [axis, pieces = std::move(pieces), dtype](Body& body, const Point& at) {
    return joined(body, at, axis, pieces, dtype);
  };
}

template <bool AddsAxis>
Rewrite concatenate(TracedCall& call) {
  const Value& result = call.result();
  const std::size_t axis = call.axes("dim", result.shape.size()).at(0);
  std::vector<Piece> pieces;
  Size end;
  for (const std::optional<Tensor>& x : call.tensors("tensors")) {
    TracedCall::require(x.has_value());
    if (product(x->shape) == 0) continue;
    Sizes shape = x->shape;
    if (AddsAxis && axis <= shape.size()) shape.insert(shape.begin() + axis, 1);
    TracedCall::require(shape.size() == result.shape.size());
    const Size length = std::exchange(shape[axis], result.shape[axis]);
    call.require_shape(shape);
    pieces.push_back({end, length, [axis, position = x->position](Body& body, Point at) {
                        if (AddsAxis) at.erase(at.begin() + axis);
                        return body.read(position, at);
                      }});
    end = end + length;
  }
  TracedCall::require(end == result.shape[axis]);
  TracedCall::require(pieces.size() <= kMostPieces, "ATen is faster with so many pieces");
  return {joined(axis, std::move(pieces), result.dtype)};
}

Rewrite roll(TracedCall& call) {
  const Tensor x = self_of(call);
  const Sizes shifts = call.sizes("shifts");
  std::vector<std::size_t> axes = call.axes("dims", x.shape.size());
  if (axes.empty() && x.shape.size() == 1) axes = {0};
  TracedCall::require(axes.size() == shifts.size() && axes.size() <= kMostRolledAxes);
  call.require_shape(x.shape);
  Element element = element_of(x);
  for (std::size_t at = 0; at < axes.size(); ++at) {
    const std::size_t axis = axes[at];
    const Size& extent = x.shape[axis];
    const Size turns = Size::apply(Size::Op::kFloorDivide, shifts[at], greatest(extent, 1));
    const Size shift = shifts[at] - turns * extent;
    const auto from_the_end = [=](Body& body, Point point) {
      point[axis] = point[axis] + (extent - shift);
      return element(body, point);
    };
    element = joined(axis, {{shift, extent - shift, element}, {0, shift, from_the_end}}, x.dtype);
  }
  return {element};
}

Rewrite repeat(TracedCall& call) {
  const Tensor x = self_of(call);
  const Sizes counts = call.sizes("repeats");
  TracedCall::require(counts.size() >= x.shape.size());
  const std::size_t added = counts.size() - x.shape.size();
  Sizes shape = counts;
  for (std::size_t axis = 0; axis < x.shape.size(); ++axis) {
    shape[added + axis] = counts[added + axis] * x.shape[axis];
  }
  call.require_shape(shape);
  return {[=](Body& body, Point at) {
    for (std::size_t axis = 0; axis < x.shape.size(); ++axis) {
      if (counts[added + axis] == 1 || x.shape[axis] == 1) continue;
      at[added + axis] = body.computed(kModulo, {at[added + axis], x.shape[axis]});
    }
    return body.read(x.position, at);
  }};
}

struct Margins {
  std::size_t axis;
  Size before;
  Size after;
};

/// For the axes that have any. The argument lists pairs, from the last axis on.
std::vector<Margins> margins_of(const TracedCall& call, const Tensor& x, std::string_view name) {
  const Sizes amounts = call.sizes(name);
  TracedCall::require(amounts.size() % 2 == 0 && amounts.size() <= 2 * x.shape.size());
  std::vector<Margins> found;
  Sizes shape = x.shape;
  for (std::size_t at = 0; at < amounts.size(); at += 2) {
    if (amounts[at] == 0 && amounts[at + 1] == 0) continue;
    const std::size_t axis = shape.size() - 1 - at / 2;
    found.push_back({axis, amounts[at], amounts[at + 1]});
    shape[axis] = shape[axis] + amounts[at] + amounts[at + 1];
  }
  call.require_shape(shape);
  return found;
}

Rewrite constant_pad(TracedCall& call) {
  const Tensor x = self_of(call);
  const std::vector<Margins> margins = margins_of(call, x, "pad");
  const Attribute fill = call.has("value") ? call.number("value") : Attribute{Size(0)};
  return {[=](Body& body, Point at) {
    std::vector<Index> bounds;
    for (const auto& [axis, before, after] : margins) {
      at[axis] = at[axis] - before;
      bounds.insert(bounds.end(), {at[axis], x.shape[axis] - 1 - at[axis]});
    }
    return body.where(
        bounds, [&] { return body.read(x.position, at); }, filled(body, fill, x.dtype));
  }};
}

template <bool Reflects>
Rewrite edge_pad(TracedCall& call) {
  const Tensor x = self_of(call);
  const std::vector<Margins> margins = margins_of(call, x, "padding");
  for (const auto& [axis, before, after] : margins) {
    TracedCall::require(before.is_nonnegative() && after.is_nonnegative(), "it may crop");
    for (const Size& margin : {before, after})
      call.need(x.shape[axis] - 1 - (Reflects ? margin : 0));
  }
  return {[=](Body& body, Point at) {
    for (const auto& [axis, before, after] : margins) {
      at[axis] =
          body.computed(Reflects ? kReflected : kClamped, {at[axis] - before, x.shape[axis] - 1});
    }
    return body.read(x.position, at);
  }};
}

template <bool IsLower>
Rewrite triangle(TracedCall& call) {
  const Tensor x = self_of(call);
  const Size diagonal = call.size("diagonal");
  TracedCall::require(x.shape.size() >= 2 && std::abs(diagonal.typical()) < 0x1p60);
  call.require_shape(x.shape);
  return {[=](Body& body, const Point& at) {
    const Index above = at.end()[-1] - at.end()[-2] - diagonal;
    // The element exists on both sides, so its load needs no guard.
    const TermId element = body.read(x.position, at);
    return body.where(
        {IsLower ? above * -1 : above}, [&] { return element; }, filled(body, {Size(0)}, x.dtype));
  }};
}

/// Python's meaning of a position that may be negative.
Size from_either_end(const Size& position, const Size& extent) {
  if (position.is_nonnegative()) return position;
  return position + extent * least(greatest(position * -1, 0), 1);
}

Rewrite overlay(TracedCall& call, const Tensor& self, const Tensor& source,
                Rewrite::Window window) {
  const std::size_t axis = window.axis;
  const bool drops_axis = window.step == 0;
  Sizes shape = source.shape;
  if (drops_axis && axis <= shape.size()) shape.insert(shape.begin() + axis, 1);
  TracedCall::require(shape.size() == self.shape.size());
  const Size last = (std::exchange(shape[axis], self.shape[axis]) - 1) * window.step;
  call.require_shape(shape);
  call.require_shape(self.shape);
  call.need(window.start);
  call.need(self.shape[axis] - 1 - window.start - last);
  const auto element = [=](Body& body, const Point& at) {
    Point within = at;
    within[axis] = at[axis] - window.start;
    std::vector<Index> bounds{within[axis], last - within[axis]};
    if (drops_axis) {
      within.erase(within.begin() + axis);
    } else if (window.step != 1) {
      const Index steps = body.computed(kQuotientOf, {within[axis], window.step});
      bounds.push_back(steps * window.step - std::exchange(within[axis], steps));
    }
    return body.where(
        bounds, [&] { return body.cast(body.read(source.position, within), self.dtype); },
        [&] { return body.read(self.position, at); });
  };
  return {.element = element, .window = window};
}

Rewrite slice_scatter(TracedCall& call) {
  const Tensor self = self_of(call);
  const Tensor source = call.tensor("src");
  const std::size_t axis = call.axes("dim", self.shape.size()).at(0);
  const Size step = call.size("step");
  TracedCall::require(source.shape.size() == self.shape.size() && step.constant() > 0);
  Size start = from_either_end(call.has("start") ? call.size("start") : 0, self.shape[axis]);
  // Otherwise tracing has made sure that the start is inside.
  if (start.constant() ? start != 0 : start.has_min_or_max()) start = greatest(start, 0);
  if (source.shape[axis].has_min_or_max() && start != 0) {
    start = least(greatest(start, 0), self.shape[axis]);
  }
  return overlay(call, self, source, {self.position, source.position, axis, start, step});
}

Rewrite select_scatter(TracedCall& call) {
  const Tensor self = self_of(call);
  const Tensor source = call.tensor("src");
  const std::size_t axis = call.axes("dim", self.shape.size()).at(0);
  const Size start = from_either_end(call.size("index"), self.shape[axis]);
  return overlay(call, self, source, {self.position, source.position, axis, start, 0});
}

/// PyTorch finds the nearest position with floats, whose width depends on the kernel and the dtype.
/// This says whether each way gives what exact arithmetic does. `scale` is 0 if none was given.
bool rounds_exactly(std::int64_t from, std::int64_t to, double scale, bool by_centres) {
  const double step = scale > 0 ? 1 / scale : static_cast<double>(from) / static_cast<double>(to);
  const auto narrow = static_cast<float>(step);
  for (std::int64_t at = 0; at < to; ++at) {
    const double place = static_cast<double>(at) + (by_centres ? 0.5 : 0);
    const std::int64_t exact = (2 * at + (by_centres ? 1 : 0)) * from / (2 * to);
    for (const double real : {place * step, place * narrow}) {
      for (const double each : {real, double{static_cast<float>(real)}}) {
        if (std::min(static_cast<std::int64_t>(each), from - 1) != exact) return false;
      }
    }
  }
  return true;
}

/// By spatial axis, as `rounds_exactly` takes them.
std::vector<double> scales_of(const TracedCall& call, std::size_t count) {
  Attribute::List given =
      call.has("scale_factors") ? call.items("scale_factors") : Attribute::List();
  const auto names = words(count == 1 ? "scales" : "scales_d scales_h scales_w");
  for (const std::string_view name : std::span(names).last(given.empty() ? count : 0)) {
    given.push_back(call.has(name) ? call.items(name).at(0) : Attribute{0.0});
  }
  std::vector<double> scales;
  for (const Attribute& item : given) scales.push_back(item.number().value_or(-1));
  TracedCall::require(scales.size() == count && std::ranges::min(scales) >= 0);
  return scales;
}

template <bool ByCentres>
Rewrite resize(TracedCall& call) {
  const Tensor x = call.tensor(call.has("self") ? "self" : "input");
  const Sizes& shape = call.result().shape;
  TracedCall::require(shape.size() == x.shape.size() && shape.size() > 2 && shape.size() < 6 &&
                      shape[0] == x.shape[0] && shape[1] == x.shape[1]);
  // Each position is multiplied by the first, and divided by the second.
  std::vector<std::pair<std::int64_t, std::int64_t>> ratios;
  for (const double scale : scales_of(call, shape.size() - 2)) {
    const Size& from = x.shape[ratios.size() + 2];
    const Size& to = shape[ratios.size() + 2];
    const std::int64_t factor = to.quotient_by(from).constant().value_or(0);
    if (from * factor == to && std::has_single_bit(static_cast<std::uint64_t>(factor)) &&
        (scale == 0 || scale == static_cast<double>(factor))) {
      ratios.emplace_back(1, factor);
      continue;
    }
    TracedCall::require(from.constant() && to.constant() && from.constant() <= kLongestResized &&
                            to.constant() <= kLongestResized &&
                            rounds_exactly(*from.constant(), *to.constant(), scale, ByCentres),
                        "its positions depend on how floats are rounded");
    ratios.emplace_back(*from.constant(), *to.constant());
  }
  return {[=](Body& body, Point at) {
    auto position = at.begin() + 2;
    for (const auto& [from, to] : ratios) {
      const Index twice = *position * 2 + Size(ByCentres ? 1 : 0);
      *position++ = body.computed(kQuotientOf, {twice * from, Size(2 * to)});
    }
    return body.read(x.position, at);
  }};
}

constexpr Movement kMovements[] = {
    {"arange arange.start arange.start_step", arange},
    {"cat", concatenate<false>},
    {"stack", concatenate<true>},
    {"flip", flip},
    {"roll", roll},
    {"repeat", repeat},
    {"constant_pad_nd", constant_pad},
    {"reflection_pad1d reflection_pad2d reflection_pad3d", edge_pad<true>},
    {"replication_pad1d replication_pad2d replication_pad3d", edge_pad<false>},
    {"tril", triangle<true>},
    {"triu", triangle<false>},
    {"slice_scatter", slice_scatter},
    {"select_scatter", select_scatter},
    {"upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest1d.vec "
     "upsample_nearest2d.vec upsample_nearest3d.vec",
     resize<false>},
    {"_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d "
     "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec",
     resize<true>},
    {"embedding", lookups::embedding},
    {"gather", lookups::gather},
    {"index.Tensor _unsafe_index.Tensor", lookups::index},
    {"index_select", lookups::index_select},
    {"index_copy_", lookups::index_copy},
    {"index_put_", lookups::index_put},
};

}  // namespace
}  // namespace moves

std::span<const Movement> movements() { return moves::kMovements; }

}  // namespace opbridge
