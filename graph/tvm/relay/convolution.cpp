#include "graph/tvm/relay/convolution.h"

#include "graph/tvm/relay/window.h"

namespace opbridge::relay {
namespace {

struct Channels {
  std::int64_t groups;
  /// Both in one group.
  std::int64_t in;
  std::int64_t out;
};

/// A convolution's weight, as it is stored. Its plain form starts with the two axes that ATen has,
/// OI or, if transposed, IO. oneDNN's generator may split the groups off the first, as G.
class Filters {
 public:
  Filters(Builder& builder, std::size_t axes, bool transposed)
      : builder_(builder),
        transposed_(transposed),
        has_group_axis_(builder.attributes.text("kernel_layout", "").find('G') !=
                        std::string::npos),
        layout_(builder, "kernel_layout", (has_group_axis_ ? "G" : "") + letters(axes),
                letters(axes)),
        stored_(builder.take()),
        shape_(layout_.plain_shape(builder.shape(stored_))),
        taps_(shape_.end() - static_cast<std::ptrdiff_t>(axes), shape_.end()) {}

  [[nodiscard]] const Integers& taps() const { return taps_; }

  /// The output channels that it has room for, which may include padding.
  [[nodiscard]] std::int64_t capacity(std::int64_t groups) const {
    const std::int64_t along_o = shape_[(has_group_axis_ ? 1 : 0) + (transposed_ ? 1 : 0)];
    if (!has_group_axis_ && !transposed_) return along_o;
    std::int64_t total = 0;
    if (__builtin_mul_overflow(along_o, groups, &total)) builder_.misfit();
    return total;
  }

  [[nodiscard]] ValueId for_aten(const Channels& channels) const {
    const auto [groups, in, out] = channels;
    const std::int64_t first = transposed_ ? in : out;
    const std::int64_t second = transposed_ ? out : in;
    const Integers wanted = with_taps({groups * first, second});
    // Relay lets a depthwise weight have its channel multiplier along I.
    const bool has_multiplier = !transposed_ && groups > 1 && in == 1 && shape_[0] == groups;
    const Integers extents = has_group_axis_  ? with_taps({groups, first, second})
                             : has_multiplier ? with_taps({groups, out})
                                              : wanted;
    // ATen misreads a grouped weight that is channels-last except for the strides of its unit axes.
    return builder_.contiguous(builder_.reshaped(layout_.to_plain(stored_, extents), wanted));
  }

 private:
  [[nodiscard]] std::string letters(std::size_t axes) const {
    return (transposed_ ? "IO" : "OI") + spatial_letters(axes);
  }

  [[nodiscard]] Integers with_taps(Integers extents) const {
    extents.insert(extents.end(), taps_.begin(), taps_.end());
    return extents;
  }

  Builder& builder_;
  bool transposed_;
  bool has_group_axis_;
  Layout layout_;
  ValueId stored_;
  Integers shape_;
  Integers taps_;
};

/// The operands of aten::convolution, in their plain forms.
struct Convolution {
  ValueId data;
  ValueId weight;
  Channels channels;
};

ValueId call_convolution(Builder& builder, const Convolution& operands, const Window& window,
                         Integers extents, const std::optional<Integers>& output_padding = {}) {
  extents[1] = operands.channels.groups * operands.channels.out;
  return builder.call(
      "convolution", {{"input", operands.data}, {"weight", operands.weight}},
      {{"bias", {}},
       {"stride", list_of(window.strides)},
       {"padding", list_of(window.before)},
       {"dilation", list_of(window.dilation)},
       {"transposed", {output_padding.has_value()}},
       {"output_padding", list_of(output_padding.value_or(Integers(window.axes())))},
       {"groups", {Size(operands.channels.groups)}}},
      extents);
}

/// ATen pads both sides alike, so any other padding is written out.
ValueId gather(Builder& builder, Convolution operands, Window window) {
  if (window.before != window.after) {
    operands.data = builder.padded(operands.data, window.before, window.after);
    window = window.unpadded();
  }
  return call_convolution(builder, operands, window,
                          window.shape_for(builder.shape(operands.data)));
}

/// A transposed convolution's padding is cut off its result, and `extra` is added at the end. ATen
/// cuts both sides alike, and adds less than a stride. In any other case the whole result is
/// computed, and then cut.
ValueId scatter(Builder& builder, const Convolution& operands, const Window& window) {
  const Integers extra = builder.attributes.for_axes("output_padding", window.axes(), 0);
  Integers whole = builder.shape(operands.data);
  Integers cut = whole;
  Integers at_start;
  Integers at_end;
  for (std::size_t axis = 0; axis < window.axes(); ++axis) {
    at_start.push_back(-window.before[axis]);
    at_end.push_back(extra[axis] - window.after[axis]);
    whole[2 + axis] = window.reach(axis, whole[2 + axis]);
    cut[2 + axis] = whole[2 + axis] + at_start[axis] + at_end[axis];
  }
  if (window.before == window.after && std::ranges::equal(extra, window.strides, std::less()))
    return call_convolution(builder, operands, window, cut, extra);
  return builder.padded(
      call_convolution(builder, operands, window.unpadded(), whole, Integers(window.axes())),
      at_start, at_end);
}

}  // namespace

Image convolve(Builder& builder, std::size_t axes, bool transposed) {
  const std::string letters = "NC" + spatial_letters(axes);
  const Layout data_layout(builder, "data_layout", letters, letters);
  const Layout out_layout(builder, "out_layout", letters, data_layout.text());
  const ValueId data = builder.take();
  const Filters filters(builder, axes, transposed);
  builder.attributes.expect("kernel_size", filters.taps());

  Integers extents = data_layout.plain_shape(builder.shape(data));
  const std::int64_t groups = builder.attributes.count("groups", 1);
  const std::int64_t room = out_layout.plain_shape(builder.kernel().shapes[0])[1];
  const std::int64_t out =
      builder.attributes.count("channels", std::min(room, filters.capacity(groups)));
  if (out % groups != 0 || extents[1] < groups) builder.misfit();
  const Channels channels{groups, extents[1] / groups, out / groups};
  extents[1] = groups * channels.in;

  const Convolution operands{data_layout.to_plain(data, extents), filters.for_aten(channels),
                             channels};
  const Window window(builder.attributes, filters.taps());
  const ValueId result =
      transposed ? scatter(builder, operands, window) : gather(builder, operands, window);
  return {out_layout.to_whole_blocks(result), out_layout};
}

}  // namespace opbridge::relay
