// CUDA kernels that need the caller's stream and a workspace to be right.
#include <opbridge/kernel.h>

using namespace opbridge;

__global__ void scale_kernel(const float* x, float factor, float* y, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) y[i] = factor * x[i];
}

// It has the name of the CPU kernel in streams.cpp, and neither is in an unnamed namespace.
template <class T>
void twice(Context context, In<T, 1> x, bool should_fail, Out<T, 1> y) {
  const auto stream = static_cast<cudaStream_t>(context.stream());
  const int64_t blocks = (x.numel() + 255) / 256;
  T* staged = context.workspace<T>(x.numel());
  scale_kernel<<<blocks, 256, 0, stream>>>(x.data(), 4, staged, x.numel());
  if (should_fail) fail("asked to fail");
  scale_kernel<<<blocks, 256, 0, stream>>>(staged, 0.5F, y.data(), x.numel());
}

static void draw(Context context, In<float, 1> /*x*/, int64_t count, In<int64_t, 1> state,
                 Dyn<int64_t, 1> y) {
  cudaMemcpyAsync(y.allocate(count).data(), state.data(), count * sizeof(int64_t),
                  cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(context.stream()));
}

OPBRIDGE_EXPORT_CUDA(draw, "(x: T[*], count: int, state: rng(count)) -> (y: int64[dyn K])");
OPBRIDGE_EXPORT_CUDA(twice, "(x: T[...], should_fail: bool = false) -> (y: T[...])", float);
OPBRIDGE_EXPORT_CUDA(twice, "twice_backward(grad_y: T[...], should_fail: bool) -> (grad_x: T[...])",
                     float);
