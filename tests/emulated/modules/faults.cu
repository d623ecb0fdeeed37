// Kernels that are right unless they are told to commit a fault. Each reverses 64 numbers.
#include <opbridge/cuda.h>

#include <algorithm>
#include <vector>

namespace {

using namespace opbridge;

constexpr int kCount = 64;

// test_faults.py reads these names.
enum Fault {
  kNone,
  kMisalignedLoad,
  kMisalignedStore,
  kMisalignedPack,
  kReadPastTheEnd,
  kWritePastTheEnd,
  kWriteBeforeTheStart,
  kWriteToAnInput,
  kNullPointer,
  kHostPointer,
  kPastAWorkspace,
  kPastStaticShared,
  kPastDynamicShared,
  kPastALocalArray,
  kPastALocalArrayByPointer,
  kPastAVariable,
  kWriteToAConstant,
  kCopyPastTheEnd,
  kStandardCopyPastTheEnd,
  kCosinePastTheEnd,
  kWholePartToAnInput,
  kUnwrittenMember,
  kUnwrittenShared,
  kUnwrittenDynamicShared,
  kUnwrittenWorkspace,
  kSharedOfAnEarlierBlock,
  kNoBarrierAfterWrites,
  kNoBarrierAfterReads,
  kNoBarrierAfterAtomics,
  kNoBarrierBeforeAdding,
  kNoBarrierBeforeAMaximum,
  kFenceForABarrier,
  kWarpInLockstep,
  kBarrierForOtherLanes,
  kOnlyAWarpBarrier,
  kSumWithoutAtomics,
  kBlocksWriteOnePlace,
  kReturnBeforeABarrier,
  kTwoBarriers,
  kTwoBarriersOnOneLine,
  kShuffleThatLanesSkip,
  kShuffleOutsideItsMask,
  kShuffleFromOutsideTheMask,
  kWaitForAnotherBlock,
  kShuffleForEver,
  kWriteForEver,
  kAssertion,
  kTrap,
  kNoReturn,
  kNew,
  kDivisionByZero,
  kLowestByMinusOne,
  kShiftTooFar,
  kCastTooLarge,
  kLargeLocalArray,
  kLargeStaticShared,
  kLaunchFromTheDevice,
  kHostReadsATensor,
  kHostWritesAVariable,
  kAddressOfAVariable,
  kAddressOfAHostVariable,
  kHostCopiesTooMuch,
  kHostMakesAVector,
  kHostFillsAVariable,
  kHostCopiesFromAVariable,
  kNoReturnOnTheHost,
  kWithinNoexcept,
  kCallWithoutALaunch,
  kCaughtByTheHost,
};

__device__ int flag;
__device__ float variable[2];
__constant__ float constant[2];
float host_variable;

__noinline__ __device__ void clear(float* to, int count) {
  for (int at = 0; at < count; ++at) to[at] = 0;
}

__noinline__ __device__ float overrun_a_local_array(int past) {
  float few[4];
  clear(few, 4 + past);
  return few[past % 4];
}

__host__ __device__ float without_a_return(int value) {
  if (value == 0) return 0;
}

struct Sum {
  __device__ Sum() {}
  float total;
};

#define EITHER_BARRIER(first) (first) ? __syncthreads() : __syncthreads()

__global__ void nothing() {}

__noinline__ __device__ float through_a_large_array(int at) {
  volatile float all[200'000];
  all[at] = 1;
  return all[at];
}

__global__ void use_memory(Fault fault, const float* x, const float* host, float* work, float* y) {
  __shared__ float fixed[kCount];
  extern __shared__ float sized[];
  const int own = threadIdx.x;
  const int mirror = kCount - 1 - own;
  float local[4] = {x[mirror]};
  if (fault != kUnwrittenShared &&
      (fault != kSharedOfAnEarlierBlock || atomicAdd(&flag, 1) < kCount))
    fixed[own] = 0;
  if (fault != kUnwrittenDynamicShared) sized[own] = 0;
  __syncthreads();
  if (blockIdx.x == 0 && fault != kSharedOfAnEarlierBlock) return;
  float* const to = blockIdx.x == 0 ? work : y;
  if (fault != kUnwrittenWorkspace && blockIdx.x == 1) work[kCount + own] = 0;
  to[own] = local[fault == kPastALocalArray ? own : 0] + fixed[mirror] + sized[mirror];
  if (blockIdx.x == 1) to[own] += work[kCount + own];
  if (fault == kSharedOfAnEarlierBlock && blockIdx.x == 0) work[own] = fixed[own];
  if (own != 5) return;

  float* const spare = work + 2 * kCount;
  float* volatile decayed = fixed;
  switch (fault) {
    case kMisalignedLoad:
      *spare = reinterpret_cast<const float4*>(x + 2)->y;
      break;
    case kMisalignedStore:
      *reinterpret_cast<float2*>(spare + 1) = {};
      break;
    case kMisalignedPack:
      cuda::Pack<float>::load(x + 1).store(spare);
      break;
    case kReadPastTheEnd:
      *spare = work[3 * kCount];
      break;
    case kWritePastTheEnd:
      y[kCount] = 0;
      break;
    case kWriteBeforeTheStart:
      y[-1] = 0;
      break;
    case kWriteToAnInput:
      const_cast<float*>(x)[0] = 7;
      break;
    case kNullPointer:
    case kHostPointer:
      *spare = *host;
      break;
    case kPastAWorkspace:
      spare[kCount] = 0;
      break;
    case kPastStaticShared:
      decayed[kCount] = 0;
      break;
    case kPastDynamicShared:
      sized[kCount] = 0;
      break;
    case kPastALocalArrayByPointer:
      *spare = overrun_a_local_array(x[8]);
      break;
    case kPastAVariable:
      clear(variable, 3);
      break;
    case kWriteToAConstant:
      clear(constant, 1);
      break;
    case kStandardCopyPastTheEnd:
      std::copy(x, x + own * kCount / 4, spare);
      break;
    case kShuffleForEver:
      while (true) __syncwarp(1 << own);
    case kWriteForEver:
      while (true) *static_cast<volatile float*>(spare) = 0;
    case kLowestByMinusOne:
      *spare = (INT_MIN + static_cast<int>(*x)) / (static_cast<int>(*x) - 1);
      break;
    case kShiftTooFar:
      *spare = 1 << (static_cast<int>(*x) + 32);
      break;
    case kCastTooLarge:
      *spare = static_cast<int>(*x + 3e9F);
      break;
    case kCopyPastTheEnd:
      memcpy(spare, x, own * kCount);
      break;
    case kAssertion:
      assert(own != 5);
      break;
    case kCosinePastTheEnd:
      sincosf(*x, spare, spare + kCount);
      break;
    case kWholePartToAnInput:
      *spare = modff(*x, const_cast<float*>(x));
      break;
    case kUnwrittenMember: {
      Sum sum;
      y[own] = sum.total + *x;
      break;
    }
    case kNoReturn:
      without_a_return(own);
      break;
    case kNew:
      decayed = new float[own];
      break;
    case kTrap:
      __trap();
    case kDivisionByZero:
      *spare = kCount / (own - static_cast<int>(blockIdx.x) - 4);
      break;
    case kLargeLocalArray:
      *spare = through_a_large_array(own);
      break;
    case kLaunchFromTheDevice:
      nothing<<<1, 1>>>();
      break;
    default:
      break;
  }
}

__global__ void cooperate(Fault fault, const float* x, float* work, float* y) {
  __shared__ float staged[kCount];
  __shared__ int arrivals;
  const int own = threadIdx.x;
  const int mirror = kCount - 1 - own;
  if (fault == kReturnBeforeABarrier && own == 40) return;

  if (own == 0) arrivals = 0;
  if (fault == kNoBarrierBeforeAdding) atomicAdd(&arrivals, 1);
  if (fault == kNoBarrierBeforeAMaximum) atomicMax(&arrivals, 0);
  staged[own] = x[own];
  if (fault == kTwoBarriers && own < 32) {
    __syncthreads();
  } else if (fault == kTwoBarriersOnOneLine) {
    EITHER_BARRIER(own < 32);
  } else if (fault == kFenceForABarrier) {
    __threadfence_block();
  } else if (fault == kOnlyAWarpBarrier) {
    __syncwarp();
  } else if (fault != kNoBarrierAfterWrites) {
    __syncthreads();
  }
  float value = staged[mirror];
  if (fault != kNoBarrierAfterReads) __syncthreads();
  staged[own] = value;
  if (fault == kBarrierForOtherLanes) {
    __syncwarp(0x55555555U << own % 2);
  } else if (fault != kWarpInLockstep) {
    __syncwarp(3U << (own % 32 & ~1));
  }
  value = static_cast<volatile float*>(staged)[own ^ 1];

  if (fault == kShuffleThatLanesSkip && own % 32 > 15) __syncthreads();
  const unsigned half = own % 32 < 16 ? 0xFFFF : 0xFFFF0000;
  if (fault == kShuffleFromOutsideTheMask) value = __shfl_xor_sync(half, value, 16);
  value = __shfl_xor_sync(fault == kShuffleOutsideItsMask ? 0xFFFF : ~0U, value, 1);

  fault == kSumWithoutAtomics ? arrivals++ : atomicAdd(&arrivals, 1);
  if (fault != kNoBarrierAfterAtomics) __syncthreads();
  value *= arrivals / kCount;
  if (blockIdx.x == 0) y[own] = value;
  if (fault == kBlocksWriteOnePlace && own == 0) *work = blockIdx.x;
}

__global__ void wait_for_the_other_block(volatile int* arrivals) {
  atomicAdd(const_cast<int*>(arrivals), 1);
  __threadfence();
  while (*arrivals < 2) {
  }
}

__global__ void use_much_shared(float* y) {
  __shared__ float first[8192];
  __shared__ float second[4097];
  *y = (first[threadIdx.x] = 1) + (second[threadIdx.x] = 2);
}

void launch_too_many() noexcept { nothing<<<1, 2000>>>(); }

void commit_on_the_host(Fault fault, In<float, 1> x, float* work, float* y) {
  if (fault == kHostReadsATensor && x[0] == 1) nothing<<<1, 1>>>();
  if (fault == kHostWritesAVariable) constant[0] = 1;
  if (fault == kAddressOfAVariable) use_much_shared<<<1, 1>>>(variable);
  if (fault == kAddressOfAHostVariable) use_much_shared<<<1, 1>>>(&host_variable);
  if (fault == kHostCopiesTooMuch) cudaMemcpy(y, work, 8 * kCount, cudaMemcpyDeviceToDevice);
  if (fault == kHostMakesAVector) host_variable = std::vector(x.data(), x.data() + x.numel()).at(9);
  if (fault == kHostFillsAVariable) cudaMemset(&flag, 0, sizeof(flag));
  if (fault == kHostCopiesFromAVariable) cudaMemcpy(y, constant, 4, cudaMemcpyDefault);
  if (fault == kNoReturnOnTheHost) without_a_return(fault);
  if (fault == kWithinNoexcept) launch_too_many();
  if (fault == kCallWithoutALaunch) nothing();
  if (fault == kLargeStaticShared) use_much_shared<<<1, 1>>>(y);
  if (fault == kWaitForAnotherBlock) {
    cudaMemset(work, 0, sizeof(int));
    wait_for_the_other_block<<<2, 1>>>(reinterpret_cast<int*>(work));
  }
  try {
    nothing<<<1, fault == kCaughtByTheHost ? 2000 : 1>>>();
  } catch (...) {
  }
}

void reverse(Context context, In<float, 1> x, int64_t number, Out<float, 1> y,
             Out<float, 1> other) {
  const auto fault = static_cast<Fault>(number);
  float* work = context.workspace<float>(3 * kCount);
  const std::vector<float> host(fault == kNullPointer ? 0 : 1);
  cudaMemset(other.data(), 0, sizeof(float) * kCount);
  commit_on_the_host(fault, x, work, y.data());
  const int zero = 0;
  cudaMemcpyToSymbol(flag, &zero, sizeof(zero));
  if (fault >= kNoBarrierAfterWrites && fault <= kShuffleFromOutsideTheMask) {
    cooperate<<<2, kCount>>>(fault, x.data(), work, y.data());
    return;
  }
  use_memory<<<2, kCount, sizeof(float) * kCount>>>(fault, x.data(), host.data(), work, y.data());
  if (fault == kNone) cooperate<<<2, kCount>>>(fault, x.data(), work, other.data());
  if (fault == kSharedOfAnEarlierBlock) {
    cudaMemcpy(other.data(), work, sizeof(float) * kCount, cudaMemcpyDeviceToDevice);
  }
}

__global__ void __launch_bounds__(128) bounded() {}

__global__ void use_both_kinds_of_shared(float* y) {
  __shared__ float fixed[256];
  *y = fixed[threadIdx.x] = 1;
}

void launch(Context, In<float, 1>, int64_t kernel, int64_t x, int64_t y, int64_t z, int64_t width,
            int64_t height, int64_t depth, int64_t shared, int64_t allowed, Out<float, 0> one) {
  const dim3 blocks(x, y, z);
  const dim3 threads(width, height, depth);
  if (allowed != 0) {
    cudaFuncSetAttribute(bounded, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed);
  }
  if (kernel < 2) (kernel == 0 ? nothing : bounded)<<<blocks, threads, shared>>>();
  use_both_kinds_of_shared<<<1, 1, kernel == 2 ? shared : 0>>>(one.data());
}

/// Each thread notes its number when its turn comes.
__global__ void take_turns(int* next, int64_t* turns) {
  turns[atomicAdd(next, 1)] = cuda::thread_index();
}

void turns(Context context, In<float, 1>, int64_t blocks, int64_t threads, Out<int64_t, 2> order) {
  int* next = context.workspace<int>(1);
  cudaMemsetAsync(next, 0, sizeof(int));
  take_turns<<<blocks, threads>>>(next, order.data());
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(reverse,
                     "(x: float32[64], fault: int) -> (y: float32[64], other: float32[64])");
OPBRIDGE_EXPORT_CUDA(launch,
                     "(any: float32[N], kernel: {plain, bounded, with_shared} = plain,"
                     " blocks: int[3] = 1, threads: int[3] = 1, shared: int = 0, allowed: int = 0)"
                     " -> (one: float32[])");
OPBRIDGE_EXPORT_CUDA(
    turns, "(any: float32[N], blocks: int, threads: int) -> (order: int64[blocks, threads])");
