// The one loop behind every pointwise op on the CPU.
#include <opbridge/kernel.h>

#include "cpu/loops.h"
#include "pointwise.h"

namespace opbridge::library {
namespace {

template <class T, int Inputs, int Results, class Formula>
[[gnu::flatten]] void map_range(Formula formula, const Layout<T, Inputs>& layout,
                                Outputs<T, Results> outputs, int64_t begin, int64_t end) {
  Gatherer<T> gather[Inputs];
  int64_t longest = end - begin;
  for (const int64_t stride : layout.strides[0]) {
    if (stride != 1) longest = Gatherer<T>::kCapacity;
  }
  while (begin < end) {
    const T* from[Inputs];
    const int64_t left_in_row = layout.sizes[0] - layout.locate(begin, from);
    const int64_t count = smaller(smaller(left_in_row, end - begin), longest);
    for (int i = 0; i < Inputs; ++i) from[i] = gather[i](from[i], layout.strides[0][i], count);
    for_each_vector<T>(0, count, [&](auto at) {
      Lanes<T> in[Inputs];
      Lanes<T> out[Results];
      for (int i = 0; i < Inputs; ++i) {
        at.prefetch(from[i]);
        in[i] = at.load(from[i]);
      }
      formula(in, out);
      for (int i = 0; i < Results; ++i) at.store(outputs.data[i] + begin, out[i]);
    });
    begin += count;
  }
}

struct Cpu {
  template <class T, int Inputs, int Results, class Formula>
  [[gnu::noinline]] static void map(Context context, Formula formula,
                                    const Layout<T, Inputs>& layout, Outputs<T, Results> outputs) {
    // Threads then never write to the same cache line.
    constexpr int64_t kUnit = 64;
    context.parallel_for(divide_up(layout.numel, kUnit), kGrain / kUnit, [&](auto begin, auto end) {
      map_range(formula, layout, outputs, begin * kUnit, smaller(end * kUnit, layout.numel));
    });
  }
};

}  // namespace

OPBRIDGE_EXPORT_POINTWISE(OPBRIDGE_EXPORT, Cpu);

}  // namespace opbridge::library
