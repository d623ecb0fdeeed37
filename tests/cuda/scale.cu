// The device code behind cuda_triple in tests/graph/modules/packed.c. It passes each value through
// the far end of 64 KiB of shared memory, which is more than a kernel may have unless it asks.
extern "C" __global__ void scale(float* to, const float* from, float factor, int count) {
  extern __shared__ float shared[];
  const int at = blockIdx.x * blockDim.y + threadIdx.y;
  volatile float& slot = shared[16383 - threadIdx.y];
  slot = at < count ? from[at] * factor : 0;
  if (at < count) to[at] = slot;
}
