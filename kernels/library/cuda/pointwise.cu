// The one kernel behind every pointwise op on CUDA.
#include <opbridge/cuda.h>

#include "counts.h"
#include "pointwise.h"

namespace opbridge::library {
namespace {

constexpr int kThreads = 256;

/// A thread that cannot use whole packs takes several elements, to keep as many loads in flight.
template <int N>
constexpr int kTurns = N == 1 ? 4 : 1;

/// Handles the elements [begin, end) in packs of N.
template <int N, class T, int Inputs, int Results, class Formula>
__global__ void __launch_bounds__(kThreads)
    map_kernel(Formula formula, const __grid_constant__ Layout<T, Inputs> layout,
               Outputs<T, Results> outputs, int64_t begin, int64_t end) {
  using Pack = cuda::Pack<T, N>;
  const int64_t first = begin + (int64_t{blockIdx.x} * kTurns<N> * kThreads + threadIdx.x) * N;
  Pack loaded[kTurns<N>][Inputs];
#pragma unroll
  for (int turn = 0; turn < kTurns<N>; ++turn) {
    const int64_t position = first + turn * kThreads * N;
    if (position >= end) break;
    const T* from[Inputs];
    layout.locate(position, from);
#pragma unroll
    for (int i = 0; i < Inputs; ++i) {
      if (N > 1 && layout.strides[0][i] == 0) {
        for (T& value : loaded[turn][i].values) value = *from[i];
      } else {
        loaded[turn][i] = Pack::load(from[i]);
      }
    }
  }
#pragma unroll
  for (int turn = 0; turn < kTurns<N>; ++turn) {
    const int64_t position = first + turn * kThreads * N;
    if (position >= end) break;
    Pack results[Results];
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
      Wide<T> in[Inputs];
      Wide<T> out[Results];
      for (int i = 0; i < Inputs; ++i) in[i] = loaded[turn][i].values[lane];
      formula(in, out);
      for (int i = 0; i < Results; ++i) results[i].values[lane] = out[i];
    }
    for (int i = 0; i < Results; ++i) results[i].store(outputs.data[i] + position);
  }
}

/// Whether each pack of the outputs comes from one aligned pack, or one element, of every input.
template <class T, int Inputs, int Results>
bool fits_packs(const Layout<T, Inputs>& layout, const Outputs<T, Results>& outputs) {
  using Pack = cuda::Pack<T>;
  bool fits = layout.rank == 1 || layout.sizes[0] % Pack::kSize == 0;
  for (const T* output : outputs.data) fits &= Pack::is_aligned(output);
  for (int i = 0; i < Inputs; ++i) {
    if (layout.strides[0][i] == 0) continue;
    fits &= layout.strides[0][i] == 1 && Pack::is_aligned(layout.data[i]);
    for (int axis = 1; axis < layout.rank; ++axis) {
      fits &= layout.strides[axis][i] % Pack::kSize == 0;
    }
  }
  return fits;
}

struct Cuda {
  template <class T, int Inputs, int Results, class Formula>
  [[gnu::noinline]] static void map(Context context, Formula formula,
                                    const Layout<T, Inputs>& layout, Outputs<T, Results> outputs) {
    constexpr int kPack = cuda::Pack<T>::kSize;
    const int64_t end = layout.numel;
    // A block's worth of work is not worth a second launch for the elements left over.
    const bool packs = (end % kPack == 0 || end > kThreads * kPack) && fits_packs(layout, outputs);
    const int64_t packed = packs ? end - end % kPack : 0;
    cuda::launch(context, map_kernel<kPack, T, Inputs, Results, Formula>,
                 cuda::cover(packed / kPack, kThreads), formula, layout, outputs, 0, packed);
    cuda::launch(context, map_kernel<1, T, Inputs, Results, Formula>,
                 cuda::cover(divide_up(end - packed, kTurns<1>), kThreads), formula, layout,
                 outputs, packed, end);
  }
};

}  // namespace

OPBRIDGE_EXPORT_POINTWISE(OPBRIDGE_EXPORT_CUDA, Cuda);

}  // namespace opbridge::library
