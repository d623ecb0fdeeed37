/* Kernels in TVM's calling convention, on float32. They reach the host through variables, as LLVM's
 * output does, or with UNDEFINED_NAMES through plain names, as C-target and system libraries do.
 * BLOB names a file to embed as the library's blob. */
#include <opbridge/abi.h>

typedef struct Group {
  void* sync_handle;
  int32_t task_count;
} Group;
typedef int (*Task)(int, Group*, void*);

/* NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are TVM's. */
#ifdef UNDEFINED_NAMES
#define DECLARE(name) name
#define CALL(name) name
#define ALIGNMENT 64
#else
#define DECLARE(name) (*__##name)
#define CALL(name) __##name
#define ALIGNMENT 128
#endif

void DECLARE(TVMAPISetLastError)(const char*);
int DECLARE(TVMBackendGetFuncFromEnv)(void*, const char*, void**);
int DECLARE(TVMFuncCall)(void*, OpbridgeValue*, int*, int, OpbridgeValue*, int*);
void* DECLARE(TVMBackendAllocWorkspace)(int, int, uint64_t, int, int);
int DECLARE(TVMBackendFreeWorkspace)(int, int, void*);
int DECLARE(TVMBackendParallelLaunch)(Task, void*, int);
#ifdef UNDEFINED_NAMES
int TVMBackendParallelBarrier(int, Group*);
int TVMBackendRegisterSystemLibSymbol(const char*, void*);
float __gnu_h2f_ieee(uint16_t);
uint16_t __gnu_f2h_ieee(float);
#endif

void* __tvm_module_ctx;

#ifdef BLOB
__asm__(
    ".pushsection .rodata\n.globl __tvm_dev_mblob\n.type __tvm_dev_mblob, %object\n"
    "__tvm_dev_mblob: .incbin \"" BLOB
    "\"\n"
    ".size __tvm_dev_mblob, . - __tvm_dev_mblob\n.popsection");
extern char __tvm_dev_mblob[];
#endif
/* NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming) */

static DLTensor* tensor(OpbridgeValue* arguments, int at) { return arguments[at].pointer; }
static float* floats(OpbridgeValue* arguments, int at) { return tensor(arguments, at)->data; }

static int64_t length(OpbridgeValue* arguments) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor(arguments, 0)->ndim; ++axis)
    count *= tensor(arguments, 0)->shape[axis];
  return count;
}

static int fail(const char* message) {
  CALL(TVMAPISetLastError)(message);
  return -1;
}

/* (x, y) */
int add_one(OpbridgeValue* arguments) {
  for (int at = 0; at < 2; ++at) {
    if ((uintptr_t)floats(arguments, at) % ALIGNMENT != 0) return fail("a tensor is not aligned");
    if (tensor(arguments, at)->strides != NULL) return fail("a tensor has strides");
  }
  for (int64_t at = 0, end = length(arguments); at < end; ++at)
    floats(arguments, 1)[at] = floats(arguments, 0)[at] + 1;
  return 0;
}

/* (a, b, y) */
int multiply(OpbridgeValue* arguments) {
  for (int64_t at = 0, end = length(arguments); at < end; ++at) {
    floats(arguments, 2)[at] = floats(arguments, 0)[at] * floats(arguments, 1)[at];
  }
  return 0;
}

int flat_multiply(OpbridgeValue* arguments) {
  for (int at = 0; at < 3; ++at) {
    if (tensor(arguments, at)->ndim != 1) return fail("a tensor is not flat");
  }
  return multiply(arguments);
}

/* (x, -x, x > 0) */
int negate_and_test(OpbridgeValue* arguments) {
  if (tensor(arguments, 2)->dtype.bits != 1) return fail("that is not TVM's bool");
  for (int64_t at = 0; at < length(arguments); ++at) {
    floats(arguments, 1)[at] = -floats(arguments, 0)[at];
    ((uint8_t*)tensor(arguments, 2)->data)[at] = floats(arguments, 0)[at] > 0;
  }
  return 0;
}

static int double_share(int task, Group* group, void* arguments) {
  for (int64_t at = task; at < length(arguments); at += group->task_count) {
    float* scratch = CALL(TVMBackendAllocWorkspace)(kDLCPU, 0, sizeof(float), kDLFloat, 32);
    if (scratch == NULL || (uintptr_t)scratch % 128 != 0) return fail("no aligned workspace");
    *scratch = floats(arguments, 0)[at];
    if (*scratch < 0) return fail("x is negative");
    floats(arguments, 1)[at] = 2 * *scratch;
    if (CALL(TVMBackendFreeWorkspace)(kDLCPU, 0, scratch) != 0) return fail("cannot free");
  }
  return 0;
}

/* (x, y). Fails on a negative x. */
int parallel_double(OpbridgeValue* arguments) {
  return CALL(TVMBackendParallelLaunch)(double_share, arguments, 0);
}

static int call_by_name(const char* name, OpbridgeValue* values, int* codes, int count) {
  void* function = NULL;
  OpbridgeValue result;
  int result_code;
  if (CALL(TVMBackendGetFuncFromEnv)(__tvm_module_ctx, name, &function) != 0) return -1;
  return CALL(TVMFuncCall)(function, values, codes, count, &result, &result_code);
}

static int call_host(const char* name, OpbridgeValue* arguments) {
  OpbridgeValue values[] = {arguments[0], arguments[1], {.integer = -1}, {.integer = 1}};
  int codes[] = {kOpbridgeTensor, kOpbridgeTensor, kOpbridgeInt, kOpbridgeInt};
  return call_by_name(name, values, codes, 4);
}

int sort_rows(OpbridgeValue* arguments) { return call_host("tvm.contrib.sort.sort", arguments); }
int use_blas(OpbridgeValue* arguments) { return call_host("tvm.contrib.cblas.matmul", arguments); }

/* The kernel of tests/cuda/scale.cu, then blockIdx.x, threadIdx.y and its shared memory. */
static int launch_scale(void* to, void* from, double factor, int64_t count) {
  OpbridgeValue values[] = {{.pointer = to},
                            {.pointer = from},
                            {.real = factor},
                            {.integer = count},
                            {.integer = (count + 63) / 64},
                            {.integer = 64},
                            {.integer = 65536}};
  int codes[] = {3, 3, kOpbridgeFloat, kOpbridgeInt, kOpbridgeInt, kOpbridgeInt, kOpbridgeInt};
  return call_by_name("scale", values, codes, 7);
}

/* (x, y) on a GPU, through a workspace. */
int cuda_triple(OpbridgeValue* arguments) {
  const int gpu = tensor(arguments, 0)->device.device_id;
  const int64_t count = length(arguments);
  OpbridgeValue device[] = {{.integer = kDLCUDA}, {.integer = gpu}};
  int codes[] = {kOpbridgeInt, kOpbridgeInt};
  if (call_by_name("__tvm_set_device", device, codes, 2) != 0) return -1;
  void* scratch = CALL(TVMBackendAllocWorkspace)(kDLCUDA, gpu, 4 * count, kDLFloat, 32);
  if (scratch == NULL || launch_scale(scratch, floats(arguments, 0), 2, count) != 0 ||
      launch_scale(floats(arguments, 1), scratch, 1.5, count) != 0) {
    return -1;
  }
  return CALL(TVMBackendFreeWorkspace)(kDLCUDA, gpu, scratch);
}

int cuda_prepare_barrier(void) {
  return call_by_name("__tvm_prepare_global_barrier", NULL, NULL, 0);
}

/* Gives storage 77 the values 5 and 6. */
int _lookup_linked_param(OpbridgeValue* arguments, int* codes, int count,  // NOLINT
                         OpbridgeValue* result, int* result_code) {
  static _Alignas(128) float linked[] = {5, 6};
  if (count != 1 || codes[0] != kOpbridgeInt) return -1;
  result->pointer = linked;
  *result_code = arguments[0].integer == 77 ? 3 : kOpbridgeNull;
  return 0;
}

#ifdef UNDEFINED_NAMES
static int mirror_share(int task, Group* group, void* arguments) {
  const int64_t count = length(arguments);
  if (double_share(task, group, arguments) != 0) return -1;
  TVMBackendParallelBarrier(task, group);
  for (int64_t at = task; at < count; at += group->task_count) {
    floats(arguments, 2)[at] = floats(arguments, 1)[count - 1 - at];
  }
  return 0;
}

/* (x, 2 * x, the same reversed) */
int mirror(OpbridgeValue* arguments) {
  return TVMBackendParallelLaunch(mirror_share, arguments, 0);
}
int mirror_on_3(OpbridgeValue* arguments) {
  return TVMBackendParallelLaunch(mirror_share, arguments, 3);
}

int through_half(OpbridgeValue* arguments) {
  for (int64_t at = 0; at < length(arguments); ++at) {
    floats(arguments, 1)[at] = __gnu_h2f_ieee(__gnu_f2h_ieee(floats(arguments, 0)[at]));
  }
  return 0;
}

__attribute__((constructor)) static void register_symbols(void) {
  TVMBackendRegisterSystemLibSymbol("multiply", multiply);
  TVMBackendRegisterSystemLibSymbol("parallel_double", parallel_double);
#ifdef BLOB
  TVMBackendRegisterSystemLibSymbol("__tvm_dev_mblob", __tvm_dev_mblob);
#endif
}
#endif
