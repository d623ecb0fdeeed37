// Kernels whose faults lie in small values or in higher derivatives, and sound ones like them.
#include <opbridge/kernel.h>

#include <cmath>

using namespace opbridge;

namespace {

using Source = In<float, 1>;
using Target = Out<float, 1>;

template <class T, class Formula>
void each(Out<T, 1> y, const Formula& formula) {
  for (int64_t i = 0; i < y.numel(); ++i) y[i] = formula(i);
}

// a * b, but a product below 1e-3 is also multiplied by `small`.
template <class T>
void product(In<T, 1> a, In<T, 1> b, double small, Out<T, 1> y) {
  each(y, [&](int64_t i) {
    const double exact = static_cast<double>(a[i]) * static_cast<double>(b[i]);
    return static_cast<float>(std::abs(exact) < 1e-3 ? small * exact : exact);
  });
}

template <class T>
void mul(In<T, 1> a, In<T, 1> b, double small, double /*small_grad*/, Out<T, 1> y) {
  product(a, b, small, y);
}

template <class T>
void mul_backward(In<T, 1> grad_y, In<T, 1> a, In<T, 1> b, double small_grad, Out<T, 1> grad_a,
                  Out<T, 1> grad_b) {
  product(grad_y, b, small_grad, grad_a);
  product(grad_y, a, small_grad, grad_b);
}

void cube(Source x, int64_t /*fault*/, Target y) {
  each(y, [&](int64_t i) { return x[i] * x[i] * x[i]; });
}

void cube_backward(Source grad_y, Source x, int64_t /*fault*/, Target grad_x) {
  each(grad_x, [&](int64_t i) { return 3 * x[i] * x[i] * grad_y[i]; });
}

void cube_backward_backward(Source grad_grad_x, Source grad_y, Source x, int64_t fault,
                            Target grad_grad_y, Target grad_x) {
  each(grad_x, [&](int64_t i) { return (fault == 1 ? 3 : 6) * x[i] * grad_y[i] * grad_grad_x[i]; });
  each(grad_grad_y, [&](int64_t i) { return (fault == 2 ? 6 : 3) * x[i] * x[i] * grad_grad_x[i]; });
}

void twice(Source x, double /*third*/, Target y) {
  each(y, [&](int64_t i) { return 2 * x[i]; });
}

void scale(Source x, double factor, Target y) {
  each(y, [&](int64_t i) { return static_cast<float>(factor) * x[i]; });
}

void exponential(Source x, Target y) {
  each(y, [&](int64_t i) { return std::exp(x[i]); });
}

void exponential_twice(Source x, Target y, Target slope) {
  exponential(x, y);
  exponential(x, slope);
}

void times(Source a, Source b, Target y) {
  each(y, [&](int64_t i) { return a[i] * b[i]; });
}

void times_backward(Source grad, Source a, Source b, Target grad_a, Target grad_b) {
  times(grad, b, grad_a);
  times(grad, a, grad_b);
}

void just_below(Source x, Target y) {
  each(y, [&](int64_t i) { return std::ceil(x[i]) - 1; });
}

template <class T>
void sum(In<T, 1> x, Out<T, 0> y) {
  float total = 0;
  for (int64_t i = 0; i < x.numel(); ++i) total += x[i];
  y() = total;
}

template <class T>
void squash(In<T, 1> x, Out<T, 1> y) {
  each(y, [&](int64_t i) { return std::tanh(static_cast<float>(x[i])); });
}

template <class T>
void squash_backward(In<T, 1> grad_y, In<T, 1> y, Out<T, 1> grad_x) {
  each(grad_x, [&](int64_t i) { return grad_y[i] * (1 - static_cast<float>(y[i]) * y[i]); });
}

}  // namespace

#define MUL(name, T)                                                         \
  OPBRIDGE_EXPORT(mul,                                                       \
                  name                                                       \
                  "(a: T[...], b: T[...], small: float, small_grad: float)"  \
                  " -> (y: T[...]) @broadcast",                              \
                  T);                                                        \
  OPBRIDGE_EXPORT(mul_backward,                                              \
                  name                                                       \
                  "_backward(grad_y: T[...], a: T[...], b: T[...],"          \
                  " small_grad: float) -> (grad_a: T[...], grad_b: T[...])", \
                  T)
MUL("mul_float32", float);
MUL("mul_float16", Half);
MUL("mul_bfloat16", BFloat16);

OPBRIDGE_EXPORT(cube, "(x: T[...], fault: int) -> (y: T[...])");
OPBRIDGE_EXPORT(cube_backward, "(grad_y: T[...], x: T[...], fault: int) -> (grad_x: T[...])");
OPBRIDGE_EXPORT(cube_backward_backward, R"((grad_grad_x: T[...], grad_y: T[...], x: T[...],
                fault: int) -> (grad_grad_y: T[...], grad_x: T[...]))");

// All three derivatives should scale by 2. The last scales by `third`.
OPBRIDGE_EXPORT(twice, "(x: T[...], third: float) -> (y: T[...])");
OPBRIDGE_EXPORT(twice, "twice_backward(grad_y: T[...], third: float) -> (grad_x: T[...])");
OPBRIDGE_EXPORT(twice, R"(twice_backward_backward(grad_grad_x: T[...], third: float)
                -> (grad_grad_y: T[...]))");
OPBRIDGE_EXPORT(scale, R"(twice_backward_backward_backward(grad_grad_grad_y: T[...], third: float)
                -> (grad_grad_grad_x: T[...]))");

OPBRIDGE_EXPORT(exponential, "bare(x: T[...]) -> (y: T[...])");
OPBRIDGE_EXPORT(exponential_twice, "kept(x: T[...]) -> (y: T[...], slope: saved T[...])");
OPBRIDGE_EXPORT(times, "kept_backward(grad_y: T[...], slope: T[...]) -> (grad_x: T[...])");
OPBRIDGE_EXPORT(times_backward, R"(kept_backward_backward(grad_grad_x: T[...], grad_y: T[...],
                slope: T[...]) -> (grad_grad_y: T[...], grad_slope: T[...]))");

OPBRIDGE_EXPORT(times, "mask(a: T[...], b: nograd T[...]) -> (y: T[...])");
OPBRIDGE_EXPORT(times, "mask_backward(grad_y: T[...], b: T[...]) -> (grad_a: T[...])");

OPBRIDGE_EXPORT(just_below, "(x: T[...]) -> (y: T[...])");
OPBRIDGE_EXPORT(sum, "(x: T[...]) -> (y: T[])", float, BFloat16);
OPBRIDGE_EXPORT(squash, "(x: T[...]) -> (y: T[...])", float, Half, BFloat16);
OPBRIDGE_EXPORT(squash_backward, "(grad_y: T[...], y: T[...]) -> (grad_x: T[...])", float, Half,
                BFloat16);
