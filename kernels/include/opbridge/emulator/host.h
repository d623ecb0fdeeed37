// The part of CUDA's runtime that host functions may call. All work is done before it returns, and
// a fault throws, so every status is success.
#pragma once

#include <opbridge/emulator/runtime.h>

#include <utility>

enum cudaError {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorNotSupported = 801,
  cudaErrorUnknown = 999
};
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
inline constexpr cudaStream_t cudaStreamLegacy = nullptr;
inline constexpr cudaStream_t cudaStreamPerThread = nullptr;

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaSuccess ? "no error" : "an error of the module's own";
}
inline const char* cudaGetErrorName(cudaError_t status) { return cudaGetErrorString(status); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

namespace opbridge::emulator {

template <class T>
cudaError_t answer(T* result, T value) {
  *result = value;
  return cudaSuccess;
}

}  // namespace opbridge::emulator

enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
inline cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return opbridge::emulator::answer(status, cudaStreamCaptureStatusNone);
}

struct cudaDeviceProp {
  char name[256] = "opbridge's emulator";
  int major = 9;
  int minor = 0;
  int warpSize = opbridge::emulator::kWarpSize;
  int multiProcessorCount = opbridge::emulator::kMultiprocessors;
  int maxThreadsPerBlock = opbridge::emulator::kMostThreads;
  int maxThreadsPerMultiProcessor = 2 * opbridge::emulator::kMostThreads;
  int maxThreadsDim[3] = {opbridge::emulator::kLargestBlock.x, opbridge::emulator::kLargestBlock.y,
                          opbridge::emulator::kLargestBlock.z};
  int maxGridSize[3] = {opbridge::emulator::kLargestGrid.x, opbridge::emulator::kLargestGrid.y,
                        opbridge::emulator::kLargestGrid.z};
  size_t sharedMemPerBlock = opbridge::emulator::kDefaultSharedBytes;
  size_t sharedMemPerBlockOptin = opbridge::emulator::kMostSharedBytes;
};

enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrWarpSize,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};

inline cudaError_t cudaGetDevice(int* device) { return opbridge::emulator::answer(device, 0); }
inline cudaError_t cudaGetDeviceCount(int* count) { return opbridge::emulator::answer(count, 1); }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return opbridge::emulator::answer(properties, {});
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const cudaDeviceProp all;
  const int values[] = {all.major,
                        all.minor,
                        all.warpSize,
                        all.multiProcessorCount,
                        all.maxThreadsPerBlock,
                        all.maxThreadsPerMultiProcessor,
                        static_cast<int>(all.sharedMemPerBlock),
                        static_cast<int>(all.sharedMemPerBlockOptin)};
  return opbridge::emulator::answer(value, values[attribute]);
}

enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout
};

template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    opbridge::emulator::allow_shared_bytes(reinterpret_cast<const void*>(kernel), value);
  }
  return cudaSuccess;
}

template <class Function>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function /*kernel*/,
                                                          int /*threads*/, size_t /*shared*/) {
  return opbridge::emulator::answer(blocks, 1);
}

enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};

template <class Function>
cudaError_t cudaFuncSetCacheConfig(Function* /*kernel*/, cudaFuncCache) {
  return cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  opbridge::emulator::configure(config->gridDim, config->blockDim, config->dynamicSmemBytes);
  kernel(std::forward<Arguments>(arguments)...);
  return cudaSuccess;
}

template <class T>
cudaError_t cudaMalloc(T** data, size_t bytes) {
  return opbridge::emulator::answer(data,
                                    static_cast<T*>(opbridge::emulator::allocate_global(bytes)));
}
inline cudaError_t cudaFree(void* data) {
  opbridge::emulator::free_global(data);
  return cudaSuccess;
}
template <class T>
cudaError_t cudaMallocAsync(T** data, size_t bytes, cudaStream_t) {
  return cudaMalloc(data, bytes);
}
inline cudaError_t cudaFreeAsync(void* data, cudaStream_t) { return cudaFree(data); }

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  using opbridge::emulator::Side;
  const auto side = [&](int bit) { return (kind & bit) != 0 ? Side::kDevice : Side::kEither; };
  opbridge::emulator::copy(to, side(cudaMemcpyHostToDevice), from, side(cudaMemcpyDeviceToHost),
                           bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemset(void* to, int byte, size_t bytes) {
  opbridge::emulator::fill(to, byte, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t = nullptr) {
  return cudaMemcpy(to, from, bytes, kind);
}
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t = nullptr) {
  return cudaMemset(to, byte, bytes);
}

namespace opbridge::emulator {

template <class T>
char* within_symbol(const T& symbol, size_t offset, size_t bytes) {
  if (offset > sizeof(T) || bytes > sizeof(T) - offset) fault("copies past the end of a symbol");
  return const_cast<char*>(reinterpret_cast<const volatile char*>(&symbol)) + offset;
}

}  // namespace opbridge::emulator

template <class T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* from, size_t bytes, size_t offset = 0,
                               cudaMemcpyKind = cudaMemcpyHostToDevice) {
  using namespace opbridge::emulator;
  copy(within_symbol(symbol, offset, bytes), Side::kSymbol, from, Side::kEither, bytes);
  return cudaSuccess;
}
template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                 cudaMemcpyKind = cudaMemcpyDeviceToHost) {
  using namespace opbridge::emulator;
  copy(to, Side::kEither, within_symbol(symbol, offset, bytes), Side::kSymbol, bytes);
  return cudaSuccess;
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* from, size_t bytes,
                                    size_t offset = 0, cudaMemcpyKind = cudaMemcpyHostToDevice,
                                    cudaStream_t = nullptr) {
  return cudaMemcpyToSymbol(symbol, from, bytes, offset);
}
template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const T& symbol, size_t bytes, size_t offset = 0,
                                      cudaMemcpyKind = cudaMemcpyDeviceToHost,
                                      cudaStream_t = nullptr) {
  return cudaMemcpyFromSymbol(to, symbol, bytes, offset);
}
