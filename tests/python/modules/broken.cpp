// Kernels that should double their input, each with one fault for opbridge.testing to find.
#include <opbridge/kernel.h>

#include <type_traits>

using namespace opbridge;

namespace {

template <class T>
void twice(In<T, 1> x, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x[i];
}

template <class T>
void wrong_in_one_dtype(In<T, 1> x, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = (std::is_same_v<T, Half> ? 2.02F : 2) * x[i];
}

void copy(In<float, 1> x, Out<float, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i];
}

void ignore_strides(StridedIn<float, 1> x, Out<float, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x.data()[i];
}

void assume_alignment(In<float, 1> x, Out<float, 1> y) {
  const auto* aligned =
      reinterpret_cast<const float*>(reinterpret_cast<uintptr_t>(x.data()) / 16 * 16);
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * aligned[i];
}

void sum_from_first(In<float, 1> x, Out<float, 0> y) {
  y() = 2 * x[0];
  for (int64_t i = 1; i < x.numel(); ++i) y() += 2 * x[i];
}

void skip_tail(In<float, 1> x, Out<float, 1> y) {
  const int64_t count = x.numel() < 4 ? x.numel() : x.numel() / 4 * 4;
  for (int64_t i = 0; i < count; ++i) y[i] = 2 * x[i];
}

void overrun(In<float, 1> x, Out<float, 1> y) {
  for (int64_t i = 0; i < (x.numel() + 3) / 4 * 4; ++i) y[i] = 2 * x[i];
}

void underrun(In<float, 1> x, Out<float, 1> y) {
  twice(x, y);
  y[-1] = 0;
}

void mutate(In<float, 1> x, Out<float, 1> y) {
  twice(x, y);
  const_cast<float&>(x[0]) = 0;
}

void running_sum(In<float, 1> x, Out<float, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] + (i == 0 ? 0 : y[i - 1]);
}

}  // namespace

#define PLAIN "(x: T[...]) -> (y: T[...])"
#define BACKWARD "_backward(grad_y: T[...]) -> (grad_x: T[...])"

OPBRIDGE_EXPORT(twice, PLAIN " @rowwise", float, Half, int8_t);
OPBRIDGE_EXPORT(twice, "twice" BACKWARD, float, Half);
OPBRIDGE_EXPORT(wrong_in_one_dtype, PLAIN, float, Half);
OPBRIDGE_EXPORT(twice, "wrong_gradient" PLAIN, float);
OPBRIDGE_EXPORT(copy, "wrong_gradient" BACKWARD);
OPBRIDGE_EXPORT(ignore_strides, PLAIN " @strided(x)");
OPBRIDGE_EXPORT(twice, "strided_gradient" PLAIN, float);
OPBRIDGE_EXPORT(ignore_strides, "strided_gradient" BACKWARD " @strided(grad_y)");
OPBRIDGE_EXPORT(assume_alignment, PLAIN " @align(1)");
OPBRIDGE_EXPORT(sum_from_first, "(x: T[...]) -> (y: T[])");
OPBRIDGE_EXPORT(skip_tail, PLAIN);
OPBRIDGE_EXPORT(overrun, PLAIN);
OPBRIDGE_EXPORT(underrun, PLAIN);
OPBRIDGE_EXPORT(twice, "overrun_in_gradient" PLAIN, float);
OPBRIDGE_EXPORT(overrun, "overrun_in_gradient" BACKWARD);
OPBRIDGE_EXPORT(mutate, PLAIN);
OPBRIDGE_EXPORT(running_sum, PLAIN " @rowwise");
