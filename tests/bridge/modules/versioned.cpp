// An op to rebuild: FACTOR changes its kernels, and REWIRED only the wiring of its backward.
#include <opbridge/kernel.h>

#ifndef FACTOR
#define FACTOR 2
#endif

namespace {

using namespace opbridge;

void scale(In<float, 1> x, Out<float, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = FACTOR * x[i];
}

void times(In<float, 1> first, In<float, 1> /*second*/, Out<float, 1> y) { scale(first, y); }

}  // namespace

OPBRIDGE_EXPORT(scale, "(x: float32[...]) -> (y: float32[...])");
#ifdef REWIRED
OPBRIDGE_EXPORT(times,
                "scale_backward(x: float32[...], grad_y: float32[...]) -> (grad_x: float32[...])");
#else
OPBRIDGE_EXPORT(times,
                "scale_backward(grad_y: float32[...], x: float32[...]) -> (grad_x: float32[...])");
#endif
#ifdef EXTRA
OPBRIDGE_EXPORT(scale, "extra(x: float32[...]) -> (y: float32[...])");
#endif
