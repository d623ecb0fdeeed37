// Kernels whose signatures combine features that PyTorch's tools rarely see together.
#include <opbridge/kernel.h>

namespace {

struct Complex {
  float real;
  float imaginary;
};

}  // namespace

template <>
struct opbridge::DTypeOf<Complex> {
  static constexpr DLDataType kValue{kDLComplex, 64, 1};
};

namespace {

using namespace opbridge;
using Source = In<float, 1>;
using Target = Out<float, 1>;

void add(Target total, Source x) {
  for (int64_t i = 0; i < x.numel(); ++i) total[i] += x[i];
}

void add_to_both(Source x, Target a, Target b) {
  add(a, x);
  add(b, x);
}

void add_to_all(List<Target> totals, Source x) {
  for (int64_t at = 0; at < totals.size(); ++at) add(totals[at], x);
}

void scale(Source x, double factor, Target y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = static_cast<float>(factor) * x[i];
}

/// Returns what `total` held before.
void fetch_and_add(Target total, Source x, Target y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = total[i];
  add(total, x);
}

void add_i(Out<Complex, 1> z) {
  for (int64_t i = 0; i < z.numel(); ++i) z[i].imaginary += 1;
}

template <class T>
void add_if_odd(In<T, 1> x, In<T, 1> extra, In<int64_t, 1> state, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = state[0] % 2 != 0 ? T(x[i] + extra[i]) : x[i];
}

void count_rows(StridedIn<float, 2> a, StridedIn<float, 2> /*b*/, Out<int64_t, 0> rows) {
  rows() = a.size(0);
}

void require_positive(Source x) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (!(x[i] > 0)) fail("element %d is not positive", static_cast<int>(i));
  }
}

void complain(In<uint8_t, 1> text) {
  fail("%.*s", static_cast<int>(text.numel()), reinterpret_cast<const char*>(text.data()));
}

void double_both(Source x, Optional<Source> b, Optional<Target> grad_b, Target y) {
  scale(x, 2, y);
  if (b) scale(b, 2, grad_b);
}

void add_and_double(Target total, Source x, Optional<Source> b, Optional<Target> grad_b, Target y) {
  add(total, x);
  double_both(x, b, grad_b, y);
}

}  // namespace

OPBRIDGE_EXPORT(add, "add_(total: mut float32[...], x: float32[...]) -> ()");
OPBRIDGE_EXPORT(add, "tally_(total: mut nograd float32[...], x: float32[...]) -> ()");
OPBRIDGE_EXPORT(add_to_both,
                "add_to_both_(x: float32[N], a: mut float32[N], b: mut float32[N]) -> ()");
OPBRIDGE_EXPORT(add_to_all, "add_to_all_(totals: mut list float32[*], x: float32[N]) -> ()");
OPBRIDGE_EXPORT(fetch_and_add,
                "fetch_and_add_(total: mut float32[N], x: float32[N]) -> (y: float32[N])");
OPBRIDGE_EXPORT(add_i, "add_i_(z: mut complex64[...]) -> ()");
OPBRIDGE_EXPORT(scale, "(x: float32[...], factor: float) -> (y: float32[...])");
OPBRIDGE_EXPORT(scale,
                "scale_backward(grad_y: float32[...], factor: float) -> (grad_x: float32[...])");
OPBRIDGE_EXPORT(add_if_odd, "(x: T[...], extra: T[...], state: rng(1)) -> (y: T[...])", float,
                BFloat16);
OPBRIDGE_EXPORT(
    count_rows,
    "(a: float32[..., D], b: float32[..., D]) -> (rows: int64[]) @broadcast @strided(a, b)");
OPBRIDGE_EXPORT(require_positive, "(x: float32[...]) -> ()");
OPBRIDGE_EXPORT(require_positive,
                "spot_check(x: float32[...], state: rng(1)) -> () = spot_check(x)");
OPBRIDGE_EXPORT(complain, "(text: uint8[N]) -> ()");
OPBRIDGE_EXPORT(double_both,
                "(x: float32[N], b: float32[N]?) -> (grad_b: float32[N]?, y: float32[N])");
OPBRIDGE_EXPORT(add_and_double,
                R"(add_and_double_(total: mut float32[N], x: float32[N], b: float32[N]?)
                -> (grad_b: float32[N]?, y: float32[N]))");
