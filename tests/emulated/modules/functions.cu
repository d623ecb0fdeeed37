// CUDA's own functions. Each kernel writes one row for each, in the order that the tests have.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>
#include <opbridge/cuda.h>

__constant__ int unused;

namespace {

using namespace opbridge;

template <class T, class... Values>
__device__ void write_rows(Out<T, 2> rows, Values... values) {
  int row = 0;
  ((rows(row++, cuda::thread_index()) = values), ...);
}

__global__ void warp_kernel(In<int, 1> all, Out<int64_t, 2> rows) {
  const int x = all[threadIdx.x];
  const unsigned half = threadIdx.x % 32 < 16 ? 0xFFFF : 0xFFFF0000;
  const int64_t results[] = {
      __shfl_sync(~0U, x, 35),       __shfl_sync(~0U, x, 11, 8),
      __shfl_up_sync(~0U, x, 3, 16), __shfl_down_sync(~0U, int64_t{x} << 40, 5) >> 40,
      __shfl_xor_sync(half, x, 6),   __shfl_xor_sync(~0U, x, 8, 8),
      __ballot_sync(~0U, x > 4),     __any_sync(half, x == 9),
      __all_sync(half, x != 9),      __match_any_sync(~0U, x),
      __reduce_add_sync(half, x),    __reduce_min_sync(~0U, x - 3),
      __syncthreads_count(x > 4),    __syncthreads_and(x > 0),
      __syncthreads_or(x > 8)};
  for (int row = 0; row < rows.size(0); ++row) rows(row, threadIdx.x) = results[row];
}

void warps(Context context, In<int, 1> x, Out<int64_t, 2> rows) {
  cuda::launch(context, warp_kernel, {1, 64}, x, rows);
}

__device__ unsigned finished_blocks;

/// The last block to finish adds up what the others left.
__global__ void atomic_kernel(In<int, 1> all, int* parts, Out<int, 1> totals, Out<float, 1> reals) {
  __shared__ int part;
  const int x = all[cuda::thread_index()];
  if (threadIdx.x == 0) part = 0;
  __syncthreads();
  atomicAdd(&part, x);
  atomicSub(&totals[0], x);
  atomicMax(&totals[1], x);
  atomicMin(&totals[2], -x);
  atomicOr(&totals[3], 1 << x);
  atomicXor(&totals[4], x);
  atomicAdd(&reals[0], x / 2.0F);
  auto* const greatest = reinterpret_cast<int*>(&reals[1]);
  for (int seen = *greatest, old = ~seen; seen != old;) {
    old = seen;
    seen = atomicCAS(greatest, old, __float_as_int(max(__int_as_float(old), x + 0.5F)));
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  parts[blockIdx.x] = part;
  __threadfence();
  if (atomicInc(&finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
  for (unsigned at = 0; at < gridDim.x; ++at) totals[5] += static_cast<volatile int*>(parts)[at];
}

void atomics(Context context, In<int, 1> x, Out<int, 1> totals, Out<float, 1> reals) {
  cuda::launch(context, atomic_kernel, {x.numel() / 16, 16}, x, context.workspace<int>(x.numel()),
               totals, reals);
}

template <class T, class T2>
__global__ void narrow_kernel(In<double, 2> in, Out<float, 2> rows) {
  const T a = in(0, threadIdx.x);
  const T b = static_cast<float>(in(1, threadIdx.x));
  const T2 both{a, b};
  const T2 swapped = __lowhigh2highlow(both);
  write_rows(rows, a, a + b, __hmul(a, b), __hfma(a, b, a), __hmax(a, b), -a, a < b,
             __low2float(__hsub2(both, swapped)), __high2float(both * swapped),
             __shfl_xor_sync(~0U, both, 1).y, static_cast<signed char>(a * T(100)),
             static_cast<unsigned char>(a * T(200)));
}

void narrow(Context context, In<double, 2> in, bool is_half, Out<float, 2> rows) {
  cuda::launch(context,
               is_half ? narrow_kernel<half, half2> : narrow_kernel<nv_bfloat16, nv_bfloat162>,
               {1, 32}, in, rows);
}

__global__ void scalar_kernel(In<float, 1> all, Out<double, 2> rows) {
  const float x = __ldg(&all[threadIdx.x]);
  const int bits = __float_as_int(x);
  write_rows(rows, rsqrtf(x), __expf(x), __saturatef(x), min(x, CUDART_INF_F), __float2int_rn(x),
             __float2uint_rd(x), __popc(bits), __clz(bits), __ffs(bits), __brev(bits),
             __byte_perm(bits, 0, 0x0123), __umulhi(bits, 1000), __dp4a(bits, 0x01FF0201, 5),
             __funnelshift_l(bits, 1, 36), __mul24(bits, 3));
}

void scalars(Context context, In<float, 1> x, Out<double, 2> rows) {
  cuda::launch(context, scalar_kernel, {1, dim3(x.numel())}, x, rows);
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(warps, "(x: int32[64]) -> (rows: int64[15, 64])");
OPBRIDGE_EXPORT_CUDA(atomics, "(x: int32[N]) -> (totals: zeros int32[6], reals: zeros float32[2])");
OPBRIDGE_EXPORT_CUDA(narrow, "(x: float64[2, 32], is_half: bool) -> (rows: float32[12, 32])");
OPBRIDGE_EXPORT_CUDA(scalars, "(x: float32[N]) -> (rows: float64[15, N])");
