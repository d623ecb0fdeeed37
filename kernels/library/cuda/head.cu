// A loss head's rows on CUDA. One block reads a row for its softmax, and again to overwrite it.
#include <opbridge/cuda.h>

#include "checks.h"
#include "cuda/softmax.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

/// Before Hopper, this kernel needs more registers than several resident blocks leave it.
template <class T>
constexpr int kHeadBlocks = OPBRIDGE_GPU_ARCH >= 900 ? kResidentBlocks<T> : 1;

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kHeadBlocks<T>)
    rows_kernel(Out<T, 2> products, int64_t classes, const int64_t* target, const double* upstream,
                int64_t ignore_index, double smoothing, Logit<Wide<T>> logit, double* results) {
  using W = Wide<T>;
  const int64_t index = row_index();
  const bool exists = index < products.size(0);
  const bool counts = exists && target[index] != ignore_index;
  T* row = products.data() + (exists ? index : 0) * products.size(1);
  if (counts) check_target(target[index], classes);
  const W picked = counts ? static_cast<W>(row[target[index]]) : 0;
  __syncthreads();  // Another thread will overwrite it.

  const int64_t width = counts ? classes : 0;
  const auto seen = Softmax<T, true>::of(row, width, logit);
  const double log_probability = seen.log_probability(row, width, logit, picked, smoothing);
  if (!exists) return;
  const W mean_gap = seen.moment / seen.sum;
  if (threadIdx.x == 0) {
    results[2 * index] = counts ? log_probability : 0;
    results[2 * index + 1] = counts ? log(seen.sum) - mean_gap : 0;
  }
  if (upstream == nullptr) return;
  if (!counts) {
    map_row(row, row, classes, -1, [](W, bool) { return W{0}; });
    return;
  }
  const RowGradient<W> gradient(upstream + 2 * index, seen.sum, mean_gap, smoothing, classes);
  map_row(row, row, classes, target[index], [&](W product, bool is_target) {
    const W value = logit(product);
    const W gap = value - seen.max;
    const W on_top = is_target ? gradient.on_target : 0;
    return (gradient(exp_for<T>(gap), gap) + on_top) * logit.slope(value);
  });
}

template <class T>
void head_rows(Context context, Out<T, 2> products, int64_t classes, In<int64_t, 1> target,
               Optional<In<double, 2>> upstream, int64_t ignore_index, double label_smoothing,
               double scale, Optional<double> softcap, Out<double, 2> results) {
  check_classes(classes, products.size(1));
  cuda::launch(context, rows_kernel<T>, grid_for<T>(products.size(0), classes), products, classes,
               target.data(), upstream ? upstream.data() : nullptr, ignore_index, label_smoothing,
               Logit<Wide<T>>(scale, softcap), results.data());
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(head_rows, kHeadRows, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
