// Kernels with declared, partly declared and undeclared derivatives.
#include <opbridge/kernel.h>

namespace {

using namespace opbridge;

template <class T>
using Source = In<T, 1>;
template <class T>
using Target = Out<T, 1>;

template <class T, class Formula>
void each(Target<T> y, const Formula& formula) {
  for (int64_t i = 0; i < y.numel(); ++i) y[i] = formula(i);
}

template <class T>
void square(Source<T> x, Target<T> y) {
  each(y, [&](int64_t i) { return x[i] * x[i]; });
}

template <class T>
void square_backward(Source<T> grad_y, Source<T> x, Target<T> grad_x) {
  each(grad_x, [&](int64_t i) { return 2 * x[i] * grad_y[i]; });
}

template <class T>
void cube(Source<T> x, Target<T> y) {
  each(y, [&](int64_t i) { return x[i] * x[i] * x[i]; });
}

template <class T>
void cube_backward(Source<T> x, Source<T> grad_y, Target<T> grad_x) {
  each(grad_x, [&](int64_t i) { return 3 * x[i] * x[i] * grad_y[i]; });
}

template <class T>
void cube_backward_backward(Source<T> grad_grad_x, Source<T> x, Source<T> grad_y,
                            Target<T> grad_grad_y, Target<T> grad_x) {
  cube_backward(x, grad_grad_x, grad_grad_y);
  each(grad_x, [&](int64_t i) { return 6 * x[i] * grad_y[i] * grad_grad_x[i]; });
}

template <class T>
void mul(Source<T> a, Source<T> b, Target<T> c) {
  each(c, [&](int64_t i) { return a[i] * b[i]; });
}

template <class T>
void mul_backward(Source<T> grad_c, Source<T> a, Source<T> b, Target<T> grad_a, Target<T> grad_b) {
  mul(grad_c, b, grad_a);
  mul(grad_c, a, grad_b);
}

template <class T>
void square_and_slope(Source<T> x, Target<T> slope, Target<T> y) {
  square(x, y);
  each(slope, [&](int64_t i) { return 2 * x[i]; });
}

template <class T>
void square_and_slope_backward(Source<T> grad_y, Optional<Source<T>> grad_slope, Source<T> x,
                               Target<T> grad_x) {
  each(grad_x,
       [&](int64_t i) { return 2 * (x[i] * grad_y[i] + (grad_slope ? grad_slope[i] : 0)); });
}

template <class T>
void affine(In<T, 2> x, Optional<Source<T>> bias, double scale, Out<T, 2> y) {
  for (int64_t row = 0; row < x.size(0); ++row) {
    each(y[row], [&](int64_t i) { return scale * x(row, i) + (bias ? bias[i] : 0); });
  }
}

template <class T>
void affine_backward(In<T, 2> grad_y, double scale, Optional<Source<T>> /*bias*/, Out<T, 2> grad_x,
                     Optional<Target<T>> grad_bias) {
  affine<T>(grad_y, {}, scale, grad_x);
  for (int64_t row = 0; grad_bias && row < grad_y.size(0); ++row) {
    each<T>(grad_bias, [&](int64_t i) { return grad_bias[i] + grad_y(row, i); });
  }
}

template <class T>
void accumulate(Target<T> total, Source<T> x) {
  each(total, [&](int64_t i) { return total[i] + x[i]; });
}

// y = x / length, where the caller passes the length as well.
void per_item(Source<float> x, int64_t length, Target<float> y) {
  each(y, [&](int64_t i) { return x[i] / static_cast<float>(length); });
}

// Both passes give the mantissa bits of the type that they ran in, times their input.
template <class T>
void precision(Source<T> x, Target<T> y) {
  const int bits = std::is_same_v<T, BFloat16> ? 8 : std::is_same_v<T, Half> ? 11 : 24;
  each(y, [&](int64_t i) { return x[i] * bits; });
}

}  // namespace

OPBRIDGE_EXPORT(square, "(x: T[...]) -> (y: T[...]) @rowwise", float, double);
OPBRIDGE_EXPORT(square_backward, "(grad_y: T[...], x: T[...]) -> (grad_x: T[...]) @rowwise", float,
                double);
OPBRIDGE_EXPORT(square, "no_rule(x: T[...]) -> (y: T[...])", float);

OPBRIDGE_EXPORT(cube, "(x: T[...]) -> (y: T[...])", float, double);
OPBRIDGE_EXPORT(cube_backward, "(x: T[...], grad_y: T[...]) -> (grad_x: T[...])", float, double);
OPBRIDGE_EXPORT(cube_backward_backward, R"((grad_grad_x: T[...], x: T[...], grad_y: T[...])
                -> (grad_grad_y: T[...], grad_x: T[...]))",
                float, double);

OPBRIDGE_EXPORT(mul, "(a: T[...], b: T[...]) -> (c: T[...]) @broadcast @rowwise", float, double,
                BFloat16);
OPBRIDGE_EXPORT(mul_backward, R"((grad_c: T[...], a: T[...], b: T[...])
                -> (grad_a: T[...], grad_b: T[...]) @rowwise)",
                float, double, BFloat16);

OPBRIDGE_EXPORT(mul, "mask(a: T[...], b: nograd T[...]) -> (c: T[...])", float);
OPBRIDGE_EXPORT(mul, "mask_backward(grad_c: T[...], b: T[...]) -> (grad_a: T[...])", float);
OPBRIDGE_EXPORT(mul, "half_wired(a: T[...], b: T[...]) -> (c: T[...])", float);
OPBRIDGE_EXPORT(mul, "half_wired_backward(grad_c: T[...], b: T[...]) -> (grad_a: T[...])", float);

OPBRIDGE_EXPORT(square_and_slope, "kept(x: T[...]) -> (slope: saved T[...], y: T[...]) @rowwise",
                float, double);
OPBRIDGE_EXPORT(mul, "kept_backward(grad_y: T[...], slope: T[...]) -> (grad_x: T[...]) @rowwise",
                float, double);
OPBRIDGE_EXPORT(mul_backward, R"(kept_backward_backward(grad_grad_x: T[...], grad_y: T[...],
                slope: T[...]) -> (grad_grad_y: T[...], grad_slope: T[...]))",
                float, double);

OPBRIDGE_EXPORT(square_and_slope, "(x: T[...]) -> (slope: T[...], y: T[...])", float, double);
OPBRIDGE_EXPORT(square_and_slope_backward,
                "(grad_y: T[...], grad_slope: T[...]?, x: T[...]) -> (grad_x: T[...])", float,
                double);
OPBRIDGE_EXPORT(square_and_slope, "fixed_slope(x: T[...]) -> (slope: nograd T[...], y: T[...])",
                float);

OPBRIDGE_EXPORT(affine, "(x: T[..., D], bias: T[D]?, scale: float = 2) -> (y: T[..., D]) @rowwise",
                float, double);
OPBRIDGE_EXPORT(affine_backward, R"((grad_y: T[..., D], scale: float, bias: T[D]?)
                -> (grad_x: T[..., D], grad_bias: zeros T[D]?))",
                float, double);

OPBRIDGE_EXPORT(accumulate, "accumulate_(total: mut T[...], x: T[...]) -> () @rowwise", float);
OPBRIDGE_EXPORT(accumulate, "tally_(total: mut nograd T[...], x: T[...]) -> ()", float);
OPBRIDGE_EXPORT(per_item, "(x: float32[length], length: int) -> (y: float32[length])");

OPBRIDGE_EXPORT(precision, "lowered(x: T[...]) -> (y: T[...]) @autocast(lower)", float, double,
                Half, BFloat16);
OPBRIDGE_EXPORT(precision,
                "lowered_backward(grad_y: T[...]) -> (grad_x: T[...]) @autocast(float32)", float,
                Half, BFloat16);
OPBRIDGE_EXPORT(precision, "raised(x: T[...]) -> (y: T[...]) @autocast(float32)", float, BFloat16);
