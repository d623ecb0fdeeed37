// rms_norm on CUDA. A row's first span, which is all of most rows, stays in registers between the
// reduction and the write. The rest is read again from the cache.
#include <opbridge/cuda.h>

#include "cuda/rows.h"
#include "norms.h"

namespace opbridge::library {
namespace {

template <class T, class... Each>
bool fits_packs(int64_t width, const Each*... rows) {
  return width % kPackSize<T> == 0 && (cuda::Pack<Each, kPackSize<T>>::is_aligned(rows) && ...);
}

/// One span of what multiplies the normalised row.
template <class W, int N>
struct Gain {
  Tile<W, N> weight;
  Wide<W> offset;

  __device__ Wide<W> operator[](int i) const { return weight[i] + offset; }
};

template <int N, class W>
__device__ Gain<W, N> load_gain(Weight<W> weight, int64_t at, int64_t width) {
  return {Tile<W, N>::load(weight.data + at, width - at), weight.offset};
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

/// `sum` is the residual and the total.
template <class T, class W, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    forward_kernel(In<T, 2> x, Extra<T> sum, Weight<W> weight, Norm<Wide<T>> norm, T* y) {
  using Row = Tile<T, N>;
  const int64_t width = row_index() < x.size(0) ? x.size(1) : 0;
  const int64_t start = row_index() * width;
  const auto read = [&](int64_t at) {
    Row tile = Row::load(x.data() + start + at, width - at);
    if (sum.in == nullptr) return tile;
    const Row residual = Row::load(sum.in + start + at, width - at);
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) tile.set(i, tile[i] + residual[i]);
    tile.store(sum.out + start + at, width - at);
    return tile;
  };
  const T* from = (sum.in != nullptr ? sum.out : x.data()) + start;
  T* to = y + start;

  Row tile = read(0);
  Total<Wide<T>> squares{sum_of_squares(tile)};
#pragma unroll 1
  for (int64_t at = Row::span(); at < width; at += Row::span()) {
    squares.add(sum_of_squares(read(at)));
  }
  const Wide<T> scale = norm.scale(squares.sum);
#pragma unroll 1
  for (int64_t at = 0; at < width; at += Row::span()) {
    if (at > 0) tile = Row::load(from + at, width - at);
    const auto gain = load_gain<N>(weight, at, width);
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) tile.set(i, tile[i] * scale * gain[i]);
    tile.store(to + at, width - at);
  }
}

template <class T, class W>
void forward(Context context, In<T, 2> x, Extra<T> sum, Weight<W> weight, double eps, T* y) {
  const bool packs = fits_packs<T>(x.size(1), x.data(), sum.in, sum.out, weight.data, y);
  const dim3 block = block_for<T>(x.size(1), 128, packs);
  cuda::launch(context, packs ? forward_kernel<T, W, kPackSize<T>> : forward_kernel<T, W, 1>,
               {divide_up(x.size(0), block.y), block}, x, sum, weight,
               Norm<Wide<T>>(x.size(1), eps), y);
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

  __device__ Wide<T> dot(const auto& gain) const {
    Wide<T> sum = 0;
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) sum += grad[i] * gain[i] * x[i];
    return sum;
  }

  /// `sum` is the gradient of the total and of the residual.
  __device__ void write_grad_x(const auto& gain, Wide<T> scale, Wide<T> along_x, Extra<T> sum,
                               T* grad_x, int64_t offset, int64_t count) const {
    Row result = sum.in != nullptr ? Row::load(sum.in + offset, count) : Row{};
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) {
      result.set(i, (grad[i] * gain[i] - x[i] * scale * along_x) * scale + result[i]);
    }
    result.store(grad_x + offset, count);
    if (sum.out != nullptr) result.store(sum.out + offset, count);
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
template <class T, class W, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    backward_kernel(const T* grad_y, In<T, 2> x, Extra<T> sum, Weight<W> weight, Norm<Wide<T>> norm,
                    T* grad_x, Wide<T>* shares) {
  using Row = Tile<T, N>;
  const auto width = static_cast<int>(x.size(1));
  const int64_t step = int64_t{gridDim.x} * blockDim.y;
  const auto width_of = [&](int64_t row) { return row < x.size(0) ? width : 0; };

  const auto gain = load_gain<N>(weight, 0, width);
  Wide<T> sums[Row::kSize] = {};
  for (int64_t row = row_index(); row - threadIdx.y < x.size(0); row += step) {
    const auto slice = Slice<T, N>::load(x.data(), grad_y, row * width, width_of(row));
    // Few blocks are resident, so each keeps memory busy by fetching a row ahead.
    Row::prefetch(x.data() + (row + step) * width, width_of(row + step));
    Row::prefetch(grad_y + (row + step) * width, width_of(row + step));
    const Wide<T> scale = norm.scale(sum_of_squares(slice.x));
    const Wide<T> along_x = norm.mean(slice.dot(gain)) * scale;
    if (row >= x.size(0)) continue;
    slice.write_grad_x(gain, scale, along_x, sum, grad_x, row * width, width);
#pragma unroll
    for (int i = 0; i < Row::kSize; ++i) sums[i] += slice.grad_weight(i, scale);
  }
  write_column_sums<Row>(sums, shares + int64_t{blockIdx.x} * width, width);
}

/// For wider rows, one to a block at a time. A thread owns its columns of the block's `shares`.
template <class T, class W, int N>
__global__ void __launch_bounds__(kMaxThreads, 1)
    wide_backward_kernel(const T* grad_y, In<T, 2> x, Extra<T> sum, Weight<W> weight,
                         Norm<Wide<T>> norm, T* grad_x, Wide<T>* shares) {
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
      dot.add(slice.dot(load_gain<N>(weight, at, width)));
    }
    const Wide<T> scale = norm.scale(squares.sum);
    const Wide<T> along_x = norm.mean(dot.sum) * scale;
#pragma unroll 1
    for (int64_t at = 0; at < width; at += Row::span()) {
      const auto slice = Slice<T, N>::load(x.data(), grad_y, row * width + at, width - at);
      slice.write_grad_x(load_gain<N>(weight, at, width), scale, along_x, sum, grad_x,
                         row * width + at, width - at);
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

template <class T, class W>
void backward(Context context, const T* grad_y, In<T, 2> x, Extra<T> sum, Weight<W> weight,
              double eps, T* grad_x, Out<W, 1> grad_weight) {
  constexpr int kPack = kPackSize<T>;
  const int64_t width = x.size(1);
  const bool packs = fits_packs<T>(width, grad_y, x.data(), sum.in, sum.out, weight.data, grad_x);
  const dim3 block = block_for<T>(width, kMaxThreads, packs);
  const int64_t blocks = backward_blocks(divide_up(x.size(0), block.y));
  auto* shares = context.workspace<Wide<T>>(blocks * width);

  const auto narrow = packs ? backward_kernel<T, W, kPack> : backward_kernel<T, W, 1>;
  const auto wide = packs ? wide_backward_kernel<T, W, kPack> : wide_backward_kernel<T, W, 1>;
  cuda::launch(context, width <= kMaxThreads * kTileSize<T> ? narrow : wide, {blocks, block},
               grad_y, x, sum, weight, Norm<Wide<T>>(width, eps), grad_x, shares);
  cuda::launch(context, sum_shares_kernel<W>,
               {divide_up(width, kSumColumns), {kSumColumns, kSumRows}}, shares, blocks,
               grad_weight);
}

template <class T, class W>
struct Cuda {
  static constexpr auto& kForward = forward<T, W>;
  static constexpr auto& kBackward = backward<T, W>;
};

}  // namespace

OPBRIDGE_EXPORT_NORMS(OPBRIDGE_EXPORT_CUDA, Cuda);

}  // namespace opbridge::library
