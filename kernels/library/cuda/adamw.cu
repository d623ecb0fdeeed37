// AdamW for a whole group of parameters on CUDA. The tensors' addresses travel as a kernel's
// arguments, and all else is read on the device, so a captured step stays right when it is
// replayed.
#include <opbridge/cuda.h>

#include "checks.h"
#include "counts.h"
#include "formulas.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockElements = 4096;

/// As many tensors as fit the 4 KiB of a kernel's arguments.
template <class T>
struct Batch {
  static constexpr int kCapacity = 60;

  struct Item {
    const T* grad;
    /// The parameter and its moments. The last is null without AMSGrad.
    T* written[4];
    float* step;
    int64_t size;
    int64_t first_block;
  };

  Item items[kCapacity];
  int count;
};

template <class T>
__global__ void count_step_kernel(const __grid_constant__ Batch<T> batch, const double* settings,
                                  bool maximize, const float* skip, AdamwStep<Wide<T>>* steps) {
  if (static_cast<int>(threadIdx.x) >= batch.count || (skip != nullptr && *skip != 0)) return;
  const float step = *batch.items[threadIdx.x].step += 1;
  steps[threadIdx.x] = {
      step, {settings[0], settings[1], settings[2], settings[3], settings[4]}, maximize};
}

template <int Moments, int N, class T>
__device__ void update(const AdamwStep<Wide<T>>& step, const typename Batch<T>::Item& item,
                       int64_t at) {
  using Pack = cuda::Pack<T, N>;
  const Pack grad = Pack::load(item.grad + at);
  Pack packs[Moments + 1];
#pragma unroll
  for (int i = 0; i <= Moments; ++i) packs[i] = Pack::load(item.written[i] + at);
#pragma unroll
  for (int lane = 0; lane < N; ++lane) {
    Wide<T> in[Moments + 2] = {packs[0].values[lane], grad.values[lane]};
    Wide<T> out[Moments + 1];
    for (int i = 1; i <= Moments; ++i) in[i + 1] = packs[i].values[lane];
    step(in, out);
    for (int i = 0; i <= Moments; ++i) packs[i].values[lane] = out[i];
  }
#pragma unroll
  for (int i = 0; i <= Moments; ++i) packs[i].store(item.written[i] + at);
}

template <class T, int Moments>
__global__ void __launch_bounds__(kThreads, 2)
    update_kernel(const __grid_constant__ Batch<T> batch, const float* skip,
                  const AdamwStep<Wide<T>>* steps) {
  using Pack = cuda::Pack<T>;
  if (skip != nullptr && *skip != 0) return;
  int index = 0;
  for (int leap = 32; leap > 0; leap /= 2) {
    const int next = index + leap;
    if (next < batch.count && batch.items[next].first_block <= blockIdx.x) index = next;
  }
  const auto& item = batch.items[index];
  const AdamwStep<Wide<T>> step = steps[index];
  bool is_aligned = Pack::is_aligned(item.grad);
  for (const T* run : item.written) is_aligned &= Pack::is_aligned(run);

  const int64_t begin = (blockIdx.x - item.first_block) * kBlockElements;
  const int64_t end = smaller(begin + kBlockElements, item.size);
  const int64_t packed = is_aligned ? end - end % Pack::kSize : begin;
#pragma unroll 1
  for (int64_t at = begin + threadIdx.x * Pack::kSize; at < packed; at += kThreads * Pack::kSize) {
    update<Moments, Pack::kSize, T>(step, item, at);
  }
#pragma unroll 1
  for (int64_t at = packed + threadIdx.x; at < end; at += kThreads) {
    update<Moments, 1, T>(step, item, at);
  }
}

template <class T>
void adamw_group(Context context, List<Out<T, 1>> params, List<In<T, 1>> grads,
                 List<Out<T, 1>> moments, List<Out<float, 1>> steps, In<double, 1> settings,
                 bool maximize, Optional<In<float, 0>> skip) {
  const int each = check_group(params, grads, moments, steps);
  const float* skipped = skip ? skip.data() : nullptr;
  auto* constants = context.workspace<AdamwStep<Wide<T>>>(Batch<T>::kCapacity);
  for (int64_t i = 0; i < params.size();) {
    Batch<T> batch{};
    int64_t blocks = 0;
    for (; i < params.size() && batch.count < batch.kCapacity; ++i) {
      auto& item = batch.items[batch.count++];
      item = {grads[i].data(), {params[i].data()}, steps[i].data(), params[i].numel(), blocks};
      for (int at = 0; at < each; ++at)
        item.written[at + 1] = moments[at * params.size() + i].data();
      blocks += divide_up(item.size, kBlockElements);
    }
    cuda::launch(context, count_step_kernel<T>, cuda::cover(batch.count, 64), batch,
                 settings.data(), maximize, skipped, constants);
    cuda::launch(context, each == 2 ? update_kernel<T, 2> : update_kernel<T, 3>, {blocks, kThreads},
                 batch, skipped, constants);
  }
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(adamw_group, kAdamwGroup, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
