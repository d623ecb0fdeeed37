// rms_norm on CUDA. A row's first span, which is all of most rows, stays in registers between the
// reduction and the write. The rest is read again from the cache.
#include <opbridge/cuda.h>

#include "cuda/rows.h"
#include "signatures.h"

namespace opbridge::library {
namespace {

template <class T, class... Rest>
bool fits_packs(int64_t width, const T* first, const Rest*... rest) {
  using Pack = cuda::Pack<T>;
  return width % Pack::kSize == 0 && (Pack::is_aligned(first) && ... && Pack::is_aligned(rest));
}

template <class T, int N>
__device__ Wide<T> sum_of_squares(const Tile<T, N>& x) {
  Wide<T> sum = 0;
#pragma unroll
  for (int i = 0; i < x.kSize; ++i) sum += x[i] * x[i];
  return sum;
}

/// Reductions along a row, from each thread's part of a sum. The whole block must call them.
template <class W>
class Norm {
 public:
  Norm(int64_t width, double eps) : inverse_width_(1.0 / width), eps_(eps) {}

  __device__ W mean(W part) const { return cuda::block_sum(part) * inverse_width_; }
  __device__ W scale(W squares) const { return rsqrt(mean(squares) + eps_); }

 private:
  W inverse_width_;
  W eps_;
};

/// Kahan's sum. A thread of a very wide row adds many tiles, and must not drift.
template <class W>
struct Total {
  W sum;
  W excess = 0;

  __device__ void add(W term) {
    const W next = sum + (term - excess);
    excess = isfinite(next) ? (next - sum) - (term - excess) : 0;
    sum = next;
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    forward_kernel(In<T, 2> x, const T* weight, Norm<Wide<T>> norm, T* y) {
  using Row = Tile<T, N>;
  const int64_t width = row_index() < x.size(0) ? x.size(1) : 0;
  const T* from = x.data() + row_index() * width;
  T* to = y + row_index() * width;

  Row tile = Row::load(from, width);
  Total<Wide<T>> squares{sum_of_squares(tile)};
#pragma unroll 1
  for (int64_t at = Row::span(); at < width; at += Row::span()) {
    squares.add(sum_of_squares(Row::load(from + at, width - at)));
  }
  const Wide<T> scale = norm.scale(squares.sum);
#pragma unroll 1
  for (int64_t at = 0; at < width; at += Row::span()) {
    if (at > 0) tile = Row::load(from + at, width - at);
    const Row gain = Row::load(weight + at, width - at);
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) tile.set(i, tile[i] * scale * gain[i]);
    tile.store(to + at, width - at);
  }
}

template <class T>
void rms_norm(Context context, In<T, 2> x, In<T, 1> weight, double eps, Out<T, 2> y) {
  const bool packs = fits_packs(x.size(1), x.data(), weight.data(), y.data());
  const dim3 block = block_for<T>(x.size(1), 128, packs);
  cuda::launch(context, packs ? forward_kernel<T, kPackSize<T>> : forward_kernel<T, 1>,
               {divide_up(x.size(0), block.y), block}, x, weight.data(),
               Norm<Wide<T>>(x.size(1), eps), y.data());
}

/// The same span of a row of `x` and of its output's gradient.
template <class T, int N>
struct Slice {
  using Row = Tile<T, N>;
  Row x;
  Row grad;

  __device__ static Slice load(const T* x, const T* grad_y, int64_t offset, int64_t count) {
    return {Row::load(x + offset, count), Row::load(grad_y + offset, count)};
  }

  __device__ Wide<T> dot(const Row& gain) const {
    Wide<T> sum = 0;
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) sum += grad[i] * gain[i] * x[i];
    return sum;
  }

  __device__ Row grad_x(const Row& gain, Wide<T> scale, Wide<T> along_x) const {
    Row result;
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) {
      result.set(i, (grad[i] * gain[i] - x[i] * scale * along_x) * scale);
    }
    return result;
  }

  __device__ Wide<T> grad_weight(int i, Wide<T> scale) const { return grad[i] * (x[i] * scale); }
};

/// Writes the sum of `sums` over the block's rows.
template <class Row, class W>
__device__ void write_column_sums(const W (&sums)[Row::kSize], W* to, int64_t width) {
  __shared__ W staged[kMaxThreads * Row::kSize];
#pragma unroll
  for (int i = 0; i < Row::kSize; ++i) staged[threadIdx.y * Row::span() + Row::column(i)] = sums[i];
  __syncthreads();
  const auto columns = static_cast<unsigned>(smaller(width, Row::span()));
  for (unsigned column = threadIdx.y * blockDim.x + threadIdx.x; column < columns;
       column += blockDim.x * blockDim.y) {
    W sum = 0;
    for (unsigned y = 0; y < blockDim.y; ++y) sum += staged[y * Row::span() + column];
    to[column] = sum;
  }
}

/// For rows of one span. Each block takes many, and leaves one row of `shares` for grad_weight.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(const T* grad_y, In<T, 2> x, const T* weight, Norm<Wide<T>> norm, T* grad_x,
                    Wide<T>* shares) {
  using Row = Tile<T, N>;
  const auto width = static_cast<int>(x.size(1));
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  const auto width_of = [&](int64_t row) { return row < x.size(0) ? width : 0; };

  const Row gain = Row::load(weight, width);
  Wide<T> sums[Row::kSize] = {};
  for (int64_t row = row_index(); row - threadIdx.y < x.size(0); row += step) {
    const auto slice = Slice<T, N>::load(x.data(), grad_y, row * width, width_of(row));
    // Few blocks are resident, so each keeps memory busy by fetching a row ahead.
    Row::prefetch(x.data() + (row + step) * width, width_of(row + step));
    Row::prefetch(grad_y + (row + step) * width, width_of(row + step));
    const Wide<T> scale = norm.scale(sum_of_squares(slice.x));
    const Wide<T> along_x = norm.mean(slice.dot(gain)) * scale;
    if (row >= x.size(0)) continue;
    slice.grad_x(gain, scale, along_x).store(grad_x + row * width, width);
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) sums[i] += slice.grad_weight(i, scale);
  }
  write_column_sums<Row>(sums, shares + int64_t{blockIdx.x} * width, width);
}

/// For wider rows, one to a block at a time. A thread owns its columns of the block's `shares`.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    wide_backward_kernel(const T* grad_y, In<T, 2> x, const T* weight, Norm<Wide<T>> norm,
                         T* grad_x, Wide<T>* shares) {
  using Row = Tile<T, N>;
  using Sums = Tile<Wide<T>, N>;
  const int64_t width = x.size(1);
  Wide<T>* share = shares + blockIdx.x * width;
  for (int64_t row = blockIdx.x; row < x.size(0); row += gridDim.x) {
    Total<Wide<T>> squares{};
    Total<Wide<T>> dot{};
#pragma unroll 1
    for (int64_t at = 0; at < width; at += Row::span()) {
      const auto slice = Slice<T, N>::load(x.data(), grad_y, row * width + at, width - at);
      squares.add(sum_of_squares(slice.x));
      dot.add(slice.dot(Row::load(weight + at, width - at)));
    }
    const Wide<T> scale = norm.scale(squares.sum);
    const Wide<T> along_x = norm.mean(dot.sum) * scale;
#pragma unroll 1
    for (int64_t at = 0; at < width; at += Row::span()) {
      const auto slice = Slice<T, N>::load(x.data(), grad_y, row * width + at, width - at);
      slice.grad_x(Row::load(weight + at, width - at), scale, along_x)
          .store(grad_x + row * width + at, width - at);
      Sums sums = Sums::load(share + at, row == blockIdx.x ? 0 : width - at);
#pragma unroll
      for (int i = 0; i < Row::kSize; ++i) sums.set(i, sums[i] + slice.grad_weight(i, scale));
      sums.store(share + at, width - at);
    }
  }
}

constexpr unsigned kSumColumns = 32;
constexpr unsigned kSumRows = 16;

template <class T>
__global__ void sum_shares_kernel(const Wide<T>* shares, int64_t count, Out<T, 1> grad_weight) {
  __shared__ double staged[kSumRows][kSumColumns];
  const int64_t width = grad_weight.size(0);
  const int64_t column = cuda::thread_index();
  double sum = 0;
  if (column < width) {
    for (int64_t row = threadIdx.y; row < count; row += kSumRows) {
      sum += shares[row * width + column];
    }
  }
  staged[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y > 0 || column >= width) return;
  for (unsigned y = 1; y < kSumRows; ++y) sum += staged[y][threadIdx.x];
  grad_weight[column] = static_cast<Wide<T>>(sum);
}

/// Whole waves of one block per multiprocessor, and enough that no thread's sums grow long.
int64_t backward_blocks(int64_t row_groups) {
  constexpr int64_t kMaxRowsPerThread = 128;
  int device = 0;
  int processors = 0;
  cuda::check(cudaGetDevice(&device));
  cuda::check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  return smaller(row_groups, divide_up(row_groups, processors * kMaxRowsPerThread) * processors);
}

template <class T>
void rms_norm_backward(Context context, In<T, 2> grad_y, In<T, 2> x, In<T, 1> weight, double eps,
                       Out<T, 2> grad_x, Out<T, 1> grad_weight) {
  constexpr int kPack = kPackSize<T>;
  const int64_t width = x.size(1);
  const bool packs = fits_packs(width, grad_y.data(), x.data(), weight.data(), grad_x.data());
  const dim3 block = block_for<T>(width, kMaxThreads, packs);
  const int64_t blocks = backward_blocks(divide_up(x.size(0), block.y));
  auto* shares = context.workspace<Wide<T>>(blocks * width);

  const auto narrow = packs ? backward_kernel<T, kPack> : backward_kernel<T, 1>;
  const auto wide = packs ? wide_backward_kernel<T, kPack> : wide_backward_kernel<T, 1>;
  cuda::launch(context, width <= kMaxThreads * kTileSize<T> ? narrow : wide, {blocks, block},
               grad_y.data(), x, weight.data(), Norm<Wide<T>>(width, eps), grad_x.data(), shares);
  cuda::launch(context, sum_shares_kernel<T>,
               {divide_up(width, kSumColumns), {kSumColumns, kSumRows}}, shares, blocks,
               grad_weight);
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(rms_norm, kRmsNorm, OPBRIDGE_FLOATING_TYPES);
OPBRIDGE_EXPORT_CUDA(rms_norm_backward, kRmsNormBackward, OPBRIDGE_FLOATING_TYPES);

}  // namespace opbridge::library
