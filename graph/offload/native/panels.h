// Products whose right factor is small enough to be packed whole, as attention's are.
#pragma once

#include <algorithm>
#include <cstdint>

#include "graph/offload/native/left_factor.h"

namespace opbridge::cpu {

/// A right factor, in panels. Its depth counts words.
struct Panels {
  const float* data = nullptr;
  std::int64_t depth = 0;
  std::int64_t columns = 0;
};

class PanelMultiplier {
 public:
  PanelMultiplier(const Machine& machine, Precision precision)
      : routines_(machine.routines()),
        products_(machine.products(precision)),
        precision_(precision) {}

  [[nodiscard]] std::int64_t words(std::int64_t count) const {
    return words_for(count, precision_);
  }

  Panels pack(const Slab& whole, float* to) const {
    for (std::int64_t column = 0; column < whole.width; column += routines_.panel_width) {
      Slab panel = whole;
      panel.data = whole.data + column * whole.width_stride;
      panel.width = std::min(routines_.panel_width, whole.width - column);
      products_.pack_panel(panel, to + column * words(whole.depth));
    }
    return {to, words(whole.depth), whole.width};
  }

  /// `whole` has all but `b`, and may use fewer of its rows and columns than there are.
  void multiply(const PanelProduct& whole, const Panels& b, bool adds = false) const {
    for (std::int64_t column = 0; column < whole.columns; column += routines_.panel_width) {
      PanelProduct product = whole;
      product.columns = std::min(routines_.panel_width, whole.columns - column);
      product.b = b.data + column * b.depth;
      product.b_stride =
          round_up(std::min(routines_.panel_width, b.columns - column), routines_.lanes);
      product.c = whole.c + column;
      continue_sum(product, !adds, true);
      products_.multiply(product);
    }
  }

 private:
  const Routines& routines_;
  ProductRoutines products_;
  Precision precision_;
};

}  // namespace opbridge::cpu
