#include <opbridge/kernel.h>

#include <cmath>

using opbridge::In, opbridge::Out;

template <class T>
void softplus(In<T, 1> x, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i)
    y[i] = std::fmax(x[i], T(0)) + std::log1p(std::exp(-std::abs(x[i])));
}
OPBRIDGE_EXPORT(softplus, "(x: T[...]) -> (y: T[...]) @rowwise", float, double);

template <class T>
void softplus_backward(In<T, 1> grad_y, In<T, 1> x, Out<T, 1> grad_x) {
  for (int64_t i = 0; i < x.numel(); ++i) grad_x[i] = grad_y[i] / (1 + std::exp(-x[i]));
}
OPBRIDGE_EXPORT(softplus_backward, "(grad_y: T[...], x: T[...]) -> (grad_x: T[...]) @rowwise",
                float, double);
