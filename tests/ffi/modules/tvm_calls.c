/* Kernels that reach their host as those of TVM 0.22 and later do. LOOK_UP is the look-up's name,
 * which changed in 0.26. The services are variables, as in LLVM's output, or with UNDEFINED_NAMES
 * plain names, as in the C target's. */
#include <opbridge/abi.h>

typedef struct Any {
  int32_t type, zero;
  void* pointer;
} Any;
typedef struct Group {
  void* sync_handle;
  int32_t task_count;
} Group;

/* NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the names are TVM's. */
#ifndef LOOK_UP
#define LOOK_UP TVMBackendGetFuncFromEnv
#endif
#ifdef UNDEFINED_NAMES
#define DECLARE(name) name
#define CALL(name) name
#else
#define VARIABLE(name) __##name
#define DECLARE(name) (*VARIABLE(name))
#define CALL(name) VARIABLE(name)
#endif

int DECLARE(LOOK_UP)(void*, const char*, void**);
int DECLARE(TVMFFIFunctionCall)(void*, Any*, int32_t, Any*);
int DECLARE(TVMBackendParallelLaunch)(int (*)(int, Group*, void*), void*, int);
void* __tvm_ffi__library_ctx;

static int call_by_name(const char* name, Any* arguments, int32_t count) {
  void* function = NULL;
  Any result = {0};
  if (CALL(LOOK_UP)(__tvm_ffi__library_ctx, name, &function) != 0) return -1;
  return CALL(TVMFFIFunctionCall)(function, arguments, count, &result);
}

int __tvm_ffi_forward(void* self, Any* arguments, int32_t count) {
  (void)self;
  return call_by_name("tests.forwarded", arguments, count);
}

int __tvm_ffi_lost(void) { return call_by_name("tests.absent", NULL, 0); }

static int lose_last_task(int task, Group* group, void* data) {
  (void)data;
  return task == group->task_count - 1 ? __tvm_ffi_lost() : 0;
}

int __tvm_ffi_lost_in_parallel(void) {
  return CALL(TVMBackendParallelLaunch)(lose_last_task, NULL, 2);
}
/* NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming) */
