// Small kernels with the interfaces of well-known ones, which need the whole signature language.
#include <opbridge/kernel.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

using namespace opbridge;

namespace {

float area(float left, float top, float right, float bottom) {
  return std::max(right - left, 0.0F) * std::max(bottom - top, 0.0F);
}

float overlap(In<float, 1> a, In<float, 1> b) {
  const float both =
      area(std::max(a[0], b[0]), std::max(a[1], b[1]), std::min(a[2], b[2]), std::min(a[3], b[3]));
  return both / (area(a[0], a[1], a[2], a[3]) + area(b[0], b[1], b[2], b[3]) - both);
}

void nms(In<float, 2> boxes, In<float, 1> scores, double iou_threshold, Dyn<int64_t, 1> keep) {
  std::vector<int64_t> order(scores.size(0));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });
  std::vector<int64_t> kept;
  for (const int64_t box : order) {
    const auto hides = [&](int64_t other) {
      return overlap(boxes[box], boxes[other]) > iou_threshold;
    };
    if (std::ranges::none_of(kept, hides)) kept.push_back(box);
  }
  std::ranges::copy(kept, keep.allocate(kept.size()).data());
}

template <class T>
void positives(In<T, 1> x, Dyn<T, 1> values, Dyn<int64_t, 1> places) {
  const auto count = std::count_if(x.data(), x.data() + x.numel(), [](T v) { return v > 0; });
  T* value = values.allocate(count).data();
  int64_t* place = places.allocate(count).data();
  for (int64_t i = 0; i < x.numel(); ++i) {
    if (x[i] > 0) *value++ = x[i], *place++ = i;
  }
}

template <class T>
void positives_backward(In<T, 1> grad_values, In<int64_t, 1> places, int64_t /*length*/,
                        Out<T, 1> grad_x) {
  for (int64_t i = 0; i < places.numel(); ++i) grad_x[places[i]] = grad_values[i];
}

enum class Mistake { kForget, kTwice, kDisagree, kNegative, kTwoSizes, kHuge };

void missize(In<float, 1> /*x*/, Mistake mistake, Dyn<float, 1> a, Dyn<float, 1> b) {
  using enum Mistake;
  static_cast<void>(a.allocate(mistake == kNegative ? -1 : mistake == kHuge ? INT64_MAX : 1));
  if (mistake == kTwice) static_cast<void>(a.allocate(1));
  if (mistake == kDisagree) static_cast<void>(b.allocate(2));
  if (mistake == kTwoSizes) static_cast<void>(b.allocate(1, 1));
}

/// Calls `visit(image, row, column, weight)` for the pixels around the middle of one bin.
template <class T, class Visit>
void sample(In<T, 1> roi, double scale, const int64_t (&bin)[2], const int64_t (&bins)[2],
            const int64_t (&size)[3], const Visit& visit) {
  if (!(roi[0] >= 0 && roi[0] < size[0])) fail("a region names image %g", double{roi[0]});
  const double x = scale * (roi[1] + (roi[3] - roi[1]) * (bin[1] + 0.5) / bins[1]) - 0.5;
  const double y = scale * (roi[2] + (roi[4] - roi[2]) * (bin[0] + 0.5) / bins[0]) - 0.5;
  for (const double row : {std::floor(y), std::floor(y) + 1}) {
    for (const double column : {std::floor(x), std::floor(x) + 1}) {
      if (!(row >= 0 && row < size[1] && column >= 0 && column < size[2])) continue;
      visit(roi[0], row, column, (1 - std::abs(y - row)) * (1 - std::abs(x - column)));
    }
  }
}

/// Calls `visit(pixel, bin, weight)` for each pair of elements that roi_align connects.
template <class Images, class T, class Bins, class Visit>
void connect(Images images, In<T, 2> rois, double scale, Bins bins, const Visit& visit) {
  for (int64_t k = 0; k < bins.size(0); ++k) {
    for (int64_t at = 0; at < bins.size(2) * bins.size(3); ++at) {
      const int64_t i = at / bins.size(3);
      const int64_t j = at % bins.size(3);
      sample(rois[k], scale, {i, j}, {bins.size(2), bins.size(3)},
             {images.size(0), images.size(2), images.size(3)},
             [&](int64_t image, int64_t row, int64_t column, T weight) {
               for (int64_t c = 0; c < bins.size(1); ++c)
                 visit(images(image, c, row, column), bins(k, c, i, j), weight);
             });
    }
  }
}

template <class T>
void roi_align(In<T, 4> x, In<T, 2> rois, int64_t /*height*/, int64_t /*width*/, double scale,
               Out<T, 4> y) {
  connect(x, rois, scale, y, [](T pixel, T& bin, T weight) { bin += weight * pixel; });
}

template <class T>
void roi_align_backward(In<T, 4> grad_y, In<T, 2> rois, double scale, Out<T, 4> grad_x) {
  connect(grad_x, rois, scale, grad_y, [](T& pixel, T bin, T weight) { pixel += weight * bin; });
}

template <class T>
void adam_(List<Out<T, 1>> params, List<In<T, 1>> grads, List<Out<T, 1>> means,
           List<Out<T, 1>> squares, int64_t step, double lr, Optional<double> clip) {
  const int64_t count = params.size();
  if (grads.size() != count || means.size() != count || squares.size() != count)
    fail("the lists differ in length");
  for (int64_t at = 0; at < count; ++at) {
    const int64_t size = params[at].numel();
    if (grads[at].numel() != size || means[at].numel() != size || squares[at].numel() != size)
      fail("tensor %d differs in size", static_cast<int>(at));
    for (int64_t i = 0; i < size; ++i) {
      const T grad = clip ? std::clamp<T>(grads[at][i], -*clip, *clip) : grads[at][i];
      const T mean = means[at][i] = 0.9 * means[at][i] + 0.1 * grad;
      const T square = squares[at][i] = 0.999 * squares[at][i] + 0.001 * grad * grad;
      params[at][i] -= lr * mean / (1 - std::pow(0.9, step)) /
                       (std::sqrt(square / (1 - std::pow(0.999, step))) + 1e-8);
    }
  }
}

enum class Reduction { kMean, kSum };

template <class T>
void total(List<In<T, 1>> xs, Reduction reduction, Optional<int64_t> first, Out<T, 0> y) {
  int64_t count = 0;
  for (int64_t at = first.value_or(0); at < xs.size(); ++at) {
    y() = std::accumulate(xs[at].data(), xs[at].data() + xs[at].numel(), y());
    count += xs[at].numel();
  }
  if (reduction == Reduction::kMean) y() /= count;
}

template <class T>
void dropout(In<T, 1> x, double p, In<int64_t, 1> state, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    uint64_t bits = state[0] + static_cast<uint64_t>(state[1] + i) * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    y[i] = std::ldexp(bits >> 11, -53) < p ? 0 : x[i] / (1 - p);
  }
}

enum class Activation { kNone, kRelu };

template <class T>
void causal_conv1d(StridedIn<T, 3> x, In<T, 2> weight, Optional<In<T, 1>> bias,
                   Activation activation, StridedOut<T, 3> y) {
  for (int64_t row = 0; row < x.size(0) * x.size(1); ++row) {
    const int64_t b = row / x.size(1);
    const int64_t c = row % x.size(1);
    for (int64_t t = 0; t < x.size(2); ++t) {
      T sum = bias ? bias[c] : 0;
      for (int64_t lag = 0; lag <= t && lag < weight.size(1); ++lag)
        sum += weight(c, weight.size(1) - 1 - lag) * x(b, c, t - lag);
      y(b, c, t) = activation == Activation::kRelu ? std::max<T>(sum, 0) : sum;
    }
  }
}

template <class T>
void causal_conv1d_backward(In<T, 3> grad_y, In<T, 3> y, In<T, 3> x, In<T, 2> weight,
                            Optional<In<T, 1>> /*bias*/, Activation activation, Out<T, 3> grad_x,
                            Out<T, 2> grad_weight, Optional<Out<T, 1>> grad_bias) {
  for (int64_t row = 0; row < x.size(0) * x.size(1); ++row) {
    const int64_t b = row / x.size(1);
    const int64_t c = row % x.size(1);
    for (int64_t t = 0; t < x.size(2); ++t) {
      if (activation == Activation::kRelu && y(b, c, t) <= 0) continue;
      if (grad_bias) grad_bias[c] += grad_y(b, c, t);
      for (int64_t lag = 0; lag <= t && lag < weight.size(1); ++lag) {
        grad_x(b, c, t - lag) += grad_y(b, c, t) * weight(c, weight.size(1) - 1 - lag);
        grad_weight(c, weight.size(1) - 1 - lag) += grad_y(b, c, t) * x(b, c, t - lag);
      }
    }
  }
}

void append_(StridedOut<float, 3> cache, StridedIn<float, 2> keys, In<int64_t, 1> positions) {
  for (int64_t b = 0; b < cache.size(0); ++b) {
    if (positions[b] < 0 || positions[b] >= cache.size(1)) fail("a position is out of range");
    for (int64_t d = 0; d < cache.size(2); ++d) cache(b, positions[b], d) = keys(b, d);
  }
}

}  // namespace

OPBRIDGE_EXPORT(
    nms,
    "(boxes: float32[N, 4], scores: float32[N], iou_threshold: float) -> (keep: int64[dyn K])");
OPBRIDGE_EXPORT(positives, "(x: T[N]) -> (values: T[dyn K], places: saved int64[dyn K])", float,
                double);
OPBRIDGE_EXPORT(positives_backward,
                "(grad_values: T[K], places: int64[K], N: int) -> (grad_x: zeros T[N])", float,
                double);
OPBRIDGE_EXPORT(missize,
                "(x: T[N], mistake: {forget, twice, disagree, negative, two_sizes, huge}) -> (a: "
                "T[dyn K], b: T[dyn K])");
OPBRIDGE_EXPORT(roi_align,
                "(x: T[B, C, H, W], rois: nograd T[K, 5], height: int, width: int, scale: float = "
                "1) -> (y: zeros T[K, C, height, width])",
                float, double);
OPBRIDGE_EXPORT(roi_align_backward,
                "(grad_y: T[K, C, P, Q], rois: T[K, 5], scale: float, B: int, H: int, W: int) -> "
                "(grad_x: zeros T[B, C, H, W]) = roi_align_backward(grad_y, rois, scale, grad_x)",
                float, double);
OPBRIDGE_EXPORT(adam_,
                "(params: mut list T[*], grads: list T[*], means: mut list T[*], squares: mut list "
                "T[*], step: int, lr: float = 1e-3, clip: float?) -> () @align(1)",
                float);
OPBRIDGE_EXPORT(total,
                "(xs: list T[*], reduction: {mean, sum} = mean, first: int?) -> (y: zeros T[])",
                float);
OPBRIDGE_EXPORT(dropout, "(x: T[*], p: float = 0.5, state: rng(2)) -> (y: like x)", float);
OPBRIDGE_EXPORT(
    dropout, "dropout_backward(grad_y: T[*], p: float, state: int64[2]) -> (grad_x: like grad_y)",
    float);
OPBRIDGE_EXPORT(causal_conv1d,
                "(x: T[..., C, L], weight: T[C, W], bias: T[C]?, activation: {none, relu} = none) "
                "-> (y: like x) @rowwise @strided(x, y)",
                float, double);
OPBRIDGE_EXPORT(causal_conv1d_backward,
                "(grad_y: T[..., C, L], y: T[..., C, L], x: T[..., C, L], weight: T[C, W], bias: "
                "T[C]?, activation: {none, relu}) -> (grad_x: zeros T[..., C, L], grad_weight: "
                "zeros T[C, W], grad_bias: zeros like bias)",
                float, double);
OPBRIDGE_EXPORT(append_,
                "(cache: mut T[..., S, D], keys: T[..., D], positions: int64[...]) -> () @rowwise "
                "@strided(cache, keys) @align(1)");
