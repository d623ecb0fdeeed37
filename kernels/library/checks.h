// What the signatures cannot say of the ops' arguments, for any device.
#pragma once

#include <opbridge/kernel.h>

namespace opbridge::library::inline OPBRIDGE_TARGET {

inline void check_unrotated(int64_t count) {
  if (count < 0) fail("'unrotated' is %lld, but must be at least 0", 0LL + count);
}

inline void check_smoothing(double share) {
  if (!(share >= 0 && share <= 1)) fail("'label_smoothing' is %g, but must be in [0, 1]", share);
}

inline void check_classes(int64_t classes, int64_t columns) {
  if (classes < 0 || classes > columns) {
    fail("'classes' is %lld, but a row has %lld columns", 0LL + classes, 0LL + columns);
  }
}

/// Returns how many moments each parameter has.
template <class T>
int check_group(List<Out<T, 1>> params, List<In<T, 1>> grads, List<Out<T, 1>> moments,
                List<Out<float, 1>> steps) {
  const int64_t count = params.size();
  const int each = moments.size() == 3 * count ? 3 : 2;
  if (grads.size() != count || steps.size() != count || moments.size() != each * count) {
    fail("each parameter needs one gradient, one step, and two or three moments");
  }
  for (int64_t i = 0; i < count; ++i) {
    bool fits = grads[i].numel() == params[i].numel() && steps[i].numel() == 1;
    for (int moment = 0; moment < each; ++moment) {
      fits &= moments[moment * count + i].numel() == params[i].numel();
    }
    if (!fits) fail("the gradient or the state of parameter %lld has another size", 0LL + i);
  }
  return each;
}

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
