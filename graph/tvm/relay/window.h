// How the window of a convolution or a pooling slides over the axes after N and C.
#pragma once

#include <algorithm>

#include "graph/tvm/relay/attributes.h"

namespace opbridge::relay {

struct Window {
  Window(Attributes& attributes, Integers taps)
      : kernel(std::move(taps)),
        strides(attributes.for_axes("strides", axes(), 1)),
        dilation(attributes.for_axes("dilation", axes(), 1)),
        before(attributes.padding(axes())),
        after(before.begin() + std::ssize(kernel), before.end()) {
    before.resize(axes());
  }

  [[nodiscard]] std::size_t axes() const { return kernel.size(); }
  [[nodiscard]] bool is_dilated() const { return dilation != Integers(axes(), 1); }

  /// The number of elements from the start of the first of `count` windows to the end of the last.
  [[nodiscard]] std::int64_t reach(std::size_t axis, std::int64_t count) const {
    return (count - 1) * strides[axis] + (kernel[axis] - 1) * dilation[axis] + 1;
  }

  /// The result's, for an image of `shape`. With `rounds_up`, the last window may pass the end.
  [[nodiscard]] Integers shape_for(Integers shape, bool rounds_up = false) const {
    for (std::size_t axis = 0; axis < axes(); ++axis) {
      const std::int64_t room = shape[2 + axis] + before[axis] + after[axis] - reach(axis, 1) +
                                (rounds_up ? strides[axis] - 1 : 0);
      shape[2 + axis] = room < 0 ? 0 : room / strides[axis] + 1;
    }
    return shape;
  }

  /// How far past the padding the last window goes, when rounding up.
  [[nodiscard]] Integers overhang(const Integers& shape) const {
    const Integers result = shape_for(shape, true);
    Integers amounts;
    for (std::size_t axis = 0; axis < axes(); ++axis) {
      const std::int64_t padded = shape[2 + axis] + before[axis] + after[axis];
      amounts.push_back(std::max<std::int64_t>(0, reach(axis, result[2 + axis]) - padded));
    }
    return amounts;
  }

  /// For an image whose padding is written out.
  [[nodiscard]] Window unpadded() const {
    Window window = *this;
    window.before = window.after = Integers(axes());
    return window;
  }

  /// Each has one number for each axis. The last two are the padding.
  Integers kernel, strides, dilation, before, after;
};

}  // namespace opbridge::relay
