// CUDA's syntax in the many ways that it gets written. nvcc builds this too.
#include <opbridge/cuda.h>

#include <memory>
#include <ostream>

#include "../../cuda/scale.cu"

/// functions.cu has one too, and each file keeps its own.
__constant__ int unused;

namespace language {

using namespace opbridge;

/// Not a launch, though it has the same marks.
template <class T>
struct Box;
template <class T>
std::ostream& operator<<(std::ostream& out, Box<T> box);
template <class T>
struct Box {
  // clang-format off
  friend std::ostream& operator<<<T>(std::ostream& out, Box box);
  // clang-format on
};
[[maybe_unused]] constexpr const char* kTexts[] = {"k<<<1, 1>>>(\"", R"x(__shared__ )" {)x"};

__constant__ float increments[2];
__device__ unsigned finished_blocks = 7, table[] = {1, 2 > 1 ? 3 : 4};
__device__ const int kThree = 3;
static __constant__ const float kScales[kThree] = {1, 2, 4};

template <int N>
__device__ std::enable_if_t<N == 1, float> from_variables(int at) {
  return finished_blocks++ + table[at] * kScales[at + 1];
}

/// Its count of owners is in the host's memory, so no thread may copy or destroy it.
struct Owned {
  std::shared_ptr<int> owner;
  float* to;
};

__global__ void read_variables(Owned owned) {
  static_assert(std::extent_v<decltype(language::increments)> == 2);
  const auto read = [=](int at) { return from_variables<1>(at); };
  switch (threadIdx.x) {
    case 0:
      __shared__ float staged;
      staged = read(1);
      decltype(staged) copy = staged;
      copy -= 1;
      *owned.to = staged + copy;
  }
}

/// Copies so small that the compiler would like to make them itself.
void variables(Context, In<float, 1> x, Out<float, 1> y) {
  float first = 0;
  cudaMemcpy(&first, x.data(), sizeof(first), cudaMemcpyDeviceToHost);
  unsigned count = static_cast<unsigned>(first);
  cudaMemcpyToSymbol(finished_blocks, &count, sizeof(count));
  read_variables<<<1, 1>>>({std::make_shared<int>(), y.data()});
  cudaMemcpyFromSymbol(&count, finished_blocks, sizeof(count));
  first = static_cast<float>(count);
  cudaMemcpy(y.data() + 1, &first, sizeof(first), cudaMemcpyHostToDevice);
}

template <class T, int Step = 1>
__global__ void add(T* to, T amount);

template <class T, int Step>
__global__ void add(T* __restrict__ to, T amount) {
  to[0] += Step * amount + 1'000 * increments[1];
}

template <>
__global__ void add<float, 2>(float* to, float) {
  *to += 2;
}

static __launch_bounds__(sizeof(Box<int>) > 0 ? 1 : 0, 1) __global__ void increment(float* to) {
  ++*to;
}

template <class... Amount>
__global__ void add_all(float* to, Amount... amount) {
  *to += (amount + ...);
}

#define LAUNCH(kernel, ...) kernel<<<1, 1, 0, stream>>>(__VA_ARGS__)

/// Every slot ends as its own number.
void launches(Context context, In<float, 1> x, Out<float, 1> y) {
  const auto stream = static_cast<cudaStream_t>(context.stream());
  const float values[] = {5, 0};
  cuda::check(cudaMemcpyToSymbolAsync(increments, values, sizeof(values), 0, cudaMemcpyHostToDevice,
                                      stream));
  const struct {
    void (*kernel)(float*, float);
  } table[] = {{add<float, 3>}};
  float* to = y.data();
  add<<<1, 1, 0, stream>>>(to++, 0.0F);
  if (x.numel() > 0) ::language::increment<<<1, 1, 0, stream>>>(to++);
  add<float, 2><<<dim3(1, 1), dim3{1}, 0, stream>>>(to++, 0);
  table[0].kernel<<<1, 1, 0, stream>>>(to++, 1);
  if (x.numel() == 0) {
    fail("there is no input");
  } else
    (x.numel() > 0 ? add<float, (8 >> 1)> : add<float>)<<<1, 1, 0, stream>>>(to++, 1);
  LAUNCH(add<float>, to++, {5});
  for (int turn = 0; turn < 6; ++turn) language::increment<<<(8 >> 3), 1, 0, stream>>>(to);
  add_all<<<1, 1, 0, stream>>>(++to, 3, 4.0);
  [&] { return add<float><<<1, 1, 0, stream>>>(++to, 8); }();
  cuda::launch(context, add<float>, {1, 1}, ++to, 9);
  cuda::launch(context, add<float>, {{1, 1}, 1}, ++to, 10);
  cuda::launch(context, add<float>, {dim3(1), {1, 1}}, ++to, 11);
  cuda::launch(context, add<float>, {{1, 0, 1}, 1}, to, 100);
}

__global__ void number_threads(Out<int64_t, 6> numbers) {
  const int64_t block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int64_t thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  numbers(blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x) =
      block * blockDim.x * blockDim.y * blockDim.z + thread;
}

void grid(Context context, In<float, 6> x, Out<int64_t, 6> numbers) {
  cuda::launch(context, number_threads,
               {{x.size(2), x.size(1), x.size(0)}, dim3(x.size(5), x.size(4), x.size(3))}, numbers);
}

template <class A, class B>
struct Pair {
  A first;
  B second;
};

__shared__ int outside_any_function;
extern __shared__ float4 quads[];

/// Hands each value to the next thread through every kind of shared variable in turn.
template <int Threads>
__global__ void pass_round(const float* x, float* y) {
  __shared__ float a[Threads], b[2][Threads / 2];
  static __shared__ Pair<char, float> pairs[Threads];
  __shared__ __align__(16) volatile float aligned[Threads];
  __shared__ union {
    float real[Threads];
    int whole[Threads];
  } either;
  extern __shared__ __align__(16) unsigned char bytes[];
  const unsigned own = threadIdx.x;
  const unsigned last = (own + Threads - 1) % Threads;
  outside_any_function = sizeof(b);  // Threads may all write one value.
  [=] { a[own] = x[own]; }();
  __syncthreads();
  b[own % 2][own / 2] = a[last];
  __syncthreads();
  pairs[own].second = b[last % 2][last / 2];
  __syncthreads();
  aligned[own] = pairs[last].second;
  __syncthreads();
  either.real[own] = aligned[last];
  __syncthreads();
  reinterpret_cast<float4*>(bytes)[own].z = __int_as_float(either.whole[last]);
  __syncthreads();
  y[own] = quads[last].z + outside_any_function;
}

void shared(Context context, In<float, 1> x, Out<float, 1> y) {
  cuda::launch(context, pass_round<40>, {1, 40, 40 * sizeof(float4)}, x.data(), y.data());
}

void triple(Context context, In<float, 1> x, Out<float, 1> y) {
  constexpr int kBytes = 64 << 10;
  cuda::check(cudaFuncSetAttribute(scale, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  cuda::launch(context, scale, {(x.numel() + 7) / 8, {1, 8}, kBytes}, y.data(), x.data(), 3,
               x.numel());
}

struct Table {
  struct Row {
    const float* from;
    int64_t at;
  } rows[20];
  int count;
};

__global__ void follow(Table table, float* y) {
  const Table copy{table};
  if (threadIdx.x < copy.count) y[copy.rows[threadIdx.x].at] = *copy.rows[threadIdx.x].from;
}

void mirror(Context context, In<float, 1> x, Out<float, 1> y) {
  Table table{.count = 20};
  for (int i = 0; i < table.count; ++i) table.rows[i] = {x.data() + i, table.count - 1 - i};
  cuda::launch(context, follow, {1, 32}, table, y.data());
}

OPBRIDGE_EXPORT_CUDA(mirror, "(x: float32[20]) -> (y: float32[20])");
OPBRIDGE_EXPORT_CUDA(launches, "(x: float32[N]) -> (y: zeros float32[12])");
OPBRIDGE_EXPORT_CUDA(variables, "(x: float32[1]) -> (y: float32[2])");
OPBRIDGE_EXPORT_CUDA(grid, "(x: float32[A, B, C, D, E, F]) -> (numbers: int64[A, B, C, D, E, F])");
OPBRIDGE_EXPORT_CUDA(shared, "(x: float32[40]) -> (y: float32[40])");
OPBRIDGE_EXPORT_CUDA(triple, "(x: float32[N]) -> (y: float32[N])");

}  // namespace language
