// A loss head's rows on the CPU. Each is read from memory once, and again from the cache.
#include <opbridge/kernel.h>

#include "checks.h"
#include "cpu/softmax.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

template <class T>
void write_gradient(T* row, int64_t classes, int64_t target, Logit<Wide<T>> logit, Wide<T> max,
                    RowGradient<Wide<T>> gradient) {
  const auto of = [&](Lanes<T> product, Wide<T> on_top) {
    const Lanes<T> value = logit(product);
    return (gradient(simd::exp(value - max), value - max) + on_top) * logit.slope(value);
  };
  const Wide<T> of_target = of(simd::load(row + target, 1), gradient.on_target)[0];
  for_each_vector<T>(0, classes, [&](auto at) { at.store(row, of(at.load(row), 0)); });
  row[target] = of_target;
}

template <class T>
void head_rows(Context context, Out<T, 2> products, int64_t classes, In<int64_t, 1> target,
               Optional<In<double, 2>> upstream, int64_t ignore_index, double label_smoothing,
               double scale, Optional<double> softcap, Out<double, 2> results) {
  check_classes(classes, products.size(1));
  check_targets(target, classes, ignore_index);
  const Logit<Wide<T>> logit(scale, softcap);
  context.parallel_for(target.size(0), rows_per_grain(classes), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      T* row = products[index].data();
      if (target[index] == ignore_index) {
        results(index, 0) = results(index, 1) = 0;
        if (upstream) for_each_vector<T>(0, classes, [&](auto at) { at.store(row, Lanes<T>{}); });
        continue;
      }
      const Softmax found = softmax_of<true>(row, classes, logit);
      const double mean_gap = found.moment / found.sum;
      results(index, 0) =
          log_probability(row, classes, logit, found, target[index], label_smoothing);
      results(index, 1) = __builtin_log(found.sum) - mean_gap;
      if (!upstream) continue;
      write_gradient(row, classes, target[index], logit, static_cast<Wide<T>>(found.max),
                     {upstream[index].data(), found.sum, mean_gap, label_smoothing, classes});
    }
  });
}

}  // namespace

OPBRIDGE_EXPORT(head_rows, kHeadRows, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
