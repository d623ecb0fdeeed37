// AdamW for a whole group of parameters on the CPU. Threads share out elements, not tensors.
#include <opbridge/kernel.h>

#include "checks.h"
#include "cpu/loops.h"
#include "formulas.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

/// `written` is the parameter and its moments.
template <int Moments, class T>
void update(AdamwStep<Wide<T>> step, const T* grad, T* const* written, int64_t begin, int64_t end) {
  // With four or five runs at once, a shorter distance than the usual one is faster.
  constexpr int64_t kAhead = 512 / sizeof(T);
  T* runs[Moments + 1];
  for (int i = 0; i <= Moments; ++i) runs[i] = written[i];
  for_each_vector<T>(begin, end, [&](auto at) {
    Lanes<T> in[Moments + 2] = {at.load(runs[0]), at.load(grad)};
    Lanes<T> out[Moments + 1];
    for (int i = 1; i <= Moments; ++i) in[i + 1] = at.load(runs[i]);
    step(in, out);
    at.prefetch(grad, kAhead);
    for (int i = 0; i <= Moments; ++i) {
      at.prefetch(runs[i], kAhead);
      at.store(runs[i], out[i]);
    }
  });
}

template <class T>
void adamw_group(Context context, List<Out<T, 1>> params, List<In<T, 1>> grads,
                 List<Out<T, 1>> moments, List<Out<float, 1>> steps, In<double, 1> settings,
                 bool maximize, Optional<In<float, 0>> skip) {
  const int each = check_group(params, grads, moments, steps);
  if (skip && skip() != 0) return;
  const AdamwSettings given{settings[0], settings[1], settings[2], settings[3], settings[4]};
  // Threads then never write to the same cache line.
  constexpr int64_t kUnit = 64;
  const int64_t count = params.size();
  int64_t units = 0;
  for (int64_t i = 0; i < count; ++i) {
    steps[i][0] += 1;
    units += divide_up(params[i].numel(), kUnit);
  }
  context.parallel_for(units, kGrain / kUnit, [&](int64_t begin, int64_t end) {
    for (int64_t i = 0; i < count && end > 0; ++i) {
      const int64_t size = params[i].numel();
      const int64_t first = begin > 0 ? begin * kUnit : 0;
      if (first < size) {
        T* written[4] = {params[i].data()};
        for (int at = 0; at < each; ++at) written[at + 1] = moments[at * count + i].data();
        (each == 2 ? update<2, T> : update<3, T>)({steps[i][0], given, maximize}, grads[i].data(),
                                                  written, first, smaller(end * kUnit, size));
      }
      begin -= divide_up(size, kUnit);
      end -= divide_up(size, kUnit);
    }
  });
}

}  // namespace

OPBRIDGE_EXPORT(adamw_group, kAdamwGroup, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
