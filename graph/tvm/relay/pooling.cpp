#include "graph/tvm/relay/pooling.h"

#include <limits>
#include <numeric>

#include "graph/tvm/relay/layout.h"
#include "graph/tvm/relay/window.h"
#include "kernels/base/error.h"

namespace opbridge::relay {
namespace {

/// Relay types the result by `layout` alone, while oneDNN writes it by `out_layout`.
Layout pooling_layout(Builder& builder, std::size_t axes) {
  const std::string letters = "NC" + spatial_letters(axes);
  Layout layout(builder, "layout", letters, letters);
  if (builder.attributes.text("out_layout", layout.text()) != layout.text())
    builder.attributes.unsupported("out_layout");
  const Integers blocks = layout.padded_shape(Integers(2 + axes, 1));
  if (std::ranges::count(blocks.begin() + 2, blocks.end(), 1) != std::ssize(blocks) - 2)
    builder.attributes.unsupported("layout");
  return layout;
}

class Pooling {
 public:
  Pooling(Builder& builder, std::size_t axes)
      : builder_(builder),
        layout_(pooling_layout(builder, axes)),
        x_(layout_.to_plain(builder.take())),
        window_(builder.attributes, builder.attributes.for_axes("pool_size", axes, 1)),
        overhang_(builder.attributes.flag("ceil_mode", false) ? window_.overhang(builder.shape(x_))
                                                              : Integers(axes)) {
    if (!builder.kernel().attributes.contains("pool_size"))
      builder.attributes.unsupported("pool_size");
  }

  ValueId maxima() {
    constexpr double kLowest = std::numeric_limits<float>::lowest();
    const Settings::value_type dilation("dilation", list_of(window_.dilation));
    return layout_.to_stored(aten_pads_alike() ? pooled("max", x_, window_, dilation)
                                               : pooled("max", extended(x_, kLowest, kLowest),
                                                        window_.unpadded(), dilation));
  }

  ValueId means() {
    const bool counts_padding = builder_.attributes.flag("count_include_pad", false);
    if (aten_pads_alike())
      return layout_.to_stored(pooled("avg", x_, window_, {"count_include_pad", {counts_padding}}));
    return layout_.to_stored(
        builder_.binary("div", window_means(extended(x_, 0, 0)), counted_shares(counts_padding)));
  }

 private:
  /// ATen pads both sides alike and by at most half a window, rounds up by another rule than
  /// Relay's, and dilates only maxima. Its 3-D mean needs an image no smaller than the window.
  [[nodiscard]] bool aten_pads_alike() const {
    const Integers extents = builder_.shape(x_);
    for (std::size_t axis = 0; axis < window_.axes(); ++axis) {
      const std::int64_t size = window_.kernel[axis];
      if (overhang_[axis] != 0 || 2 * window_.before[axis] > size || extents[2 + axis] < size)
        return false;
    }
    return window_.before == window_.after && !window_.is_dilated();
  }

  ValueId pooled(std::string_view kind, ValueId x, const Window& window,
                 Settings::value_type setting) {
    return builder_.call(concat(kind, "_pool", window.axes(), "d"), {{"self", x}},
                         {{"kernel_size", list_of(window.kernel)},
                          {"stride", list_of(window.strides)},
                          {"padding", list_of(window.before)},
                          std::move(setting)},
                         window.shape_for(builder_.shape(x)));
  }

  /// With the padding written out as `within`, and the overhang as `beyond`.
  ValueId extended(ValueId x, double within, double beyond) {
    x = builder_.padded(x, window_.before, window_.after, within);
    return builder_.padded(x, Integers(window_.axes()), overhang_, beyond);
  }

  /// The mean of each whole window of an extended image. Dilated windows become axes of a view.
  ValueId window_means(ValueId x) {
    const Window window = window_.unpadded();
    if (!window.is_dilated()) return pooled("avg", x, window, {"count_include_pad", {true}});
    const Integers result = window.shape_for(builder_.shape(x));
    Integers extents = result;
    Integers steps = builder_.strides(x);
    Integers reduced;
    for (std::size_t axis = 0; axis < window.axes(); ++axis) {
      reduced.push_back(std::ssize(extents));
      extents.push_back(window.kernel[axis]);
      steps.push_back(steps[2 + axis] * window.dilation[axis]);
      steps[2 + axis] *= window.strides[axis];
    }
    return builder_.call("mean.dim", {{"self", builder_.view(x, extents, steps)}},
                         {{"dim", list_of(reduced)}, {"keepdim", {false}}}, result);
  }

  /// The part of each window that counts. As in TVM, an empty window counts one element.
  ValueId counted_shares(bool counts_padding) {
    Integers plane = builder_.shape(x_);
    plane[0] = plane[1] = 1;
    const ValueId ones = builder_.call(
        "ones", {}, {{"size", list_of(plane)}, {"dtype", {Attribute::Named{"dtype", "float32"}}}},
        plane);
    const double size =
        std::accumulate(window_.kernel.begin(), window_.kernel.end(), 1.0, std::multiplies<>());
    return builder_.unary("clamp_min", window_means(extended(ones, counts_padding ? 1 : 0, 0)),
                          {{"min", {1 / size}}});
  }

  Builder& builder_;
  Layout layout_;
  ValueId x_;
  Window window_;
  Integers overhang_;
};

}  // namespace

ValueId max_pool(Builder& builder, std::size_t axes) { return Pooling(builder, axes).maxima(); }

ValueId average_pool(Builder& builder, std::size_t axes) { return Pooling(builder, axes).means(); }

ValueId global_pool(Builder& builder, const std::string& reduction) {
  const Layout layout = pooling_layout(builder, 2);
  const ValueId x = layout.to_plain(builder.take());
  const Integers extents = builder.shape(x);
  return layout.to_stored(builder.call(reduction, {{"self", x}},
                                       {{"dim", list_of({2, 3})}, {"keepdim", {true}}},
                                       {extents[0], extents[1], 1, 1}));
}

}  // namespace opbridge::relay
