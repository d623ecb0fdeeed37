#include <opbridge/kernel.h>

namespace {

using opbridge::In, opbridge::Out;

template <class T>
void squared_relu(In<T, 1> x, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] <= 0 ? 0 : x[i] * x[i];
}

template <class T>
void squared_relu_backward(In<T, 1> grad_y, In<T, 1> x, Out<T, 1> grad_x) {
  for (int64_t i = 0; i < x.numel(); ++i) grad_x[i] = x[i] <= 0 ? 0 : 2 * x[i] * grad_y[i];
}

}  // namespace

OPBRIDGE_EXPORT(squared_relu, "(x: T[...]) -> (y: T[...]) @rowwise", float, double);
OPBRIDGE_EXPORT(squared_relu_backward, "(grad_y: T[...], x: T[...]) -> (grad_x: T[...])", float,
                double);
