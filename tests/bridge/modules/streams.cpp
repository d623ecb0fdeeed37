// The CPU half of streams.cu.
#include <opbridge/kernel.h>

template <class T>
void twice(opbridge::Context /*context*/, opbridge::In<T, 1> x, bool /*should_fail*/,
           opbridge::Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x[i];
}

OPBRIDGE_EXPORT(twice, "(x: T[...], should_fail: bool = false) -> (y: T[...])", float);
