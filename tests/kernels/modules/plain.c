/* A module as others build them: packed functions, no manifest. It also proves that abi.h is C. */
#include <opbridge/abi.h>

_Static_assert(sizeof(OpbridgeValue) == 8, "the ABI is fixed");
_Static_assert(offsetof(OpbridgeContext, stream) == 8, "the ABI is fixed");
_Static_assert(offsetof(OpbridgeContext, thread_count) == 16, "the ABI is fixed");
_Static_assert(offsetof(OpbridgeContext, parallel_for) == 24, "the ABI is fixed");
_Static_assert(offsetof(OpbridgeContext, allocate_workspace) == 32, "the ABI is fixed");
_Static_assert(offsetof(OpbridgeContext, set_error) == 40, "the ABI is fixed");

/* NOLINTBEGIN(bugprone-reserved-identifier, misc-unused-parameters): TVM's name, a fixed ABI. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define KERNEL(name)                                                                           \
  OPBRIDGE_VISIBLE int name(OpbridgeValue* args, int* codes, int count, OpbridgeValue* result, \
                            int* result_code, void* context)
#define TENSOR(index) ((DLTensor*)args[index].pointer)
#define FLOATS(index) ((float*)TENSOR(index)->data)

OPBRIDGE_VISIBLE void (*__TVMAPISetLastError)(const char*);

KERNEL(vaddfloat32_1float32_1float32_1) {
  for (int64_t i = 0; i < TENSOR(2)->shape[0]; ++i) FLOATS(2)[i] = FLOATS(0)[i] + FLOATS(1)[i];
  return context != NULL || TENSOR(0)->strides != NULL || *result_code != kOpbridgeNull;
}

/* (y, x, factor, negate, length) */
KERNEL(foreign_scale) {
  const double factor = args[3].integer ? -args[2].real : args[2].real;
  for (int64_t i = 0; i < args[4].integer; ++i) FLOATS(0)[i] = (float)(FLOATS(1)[i] * factor);
  return count != 5 || codes[2] != kOpbridgeFloat || codes[3] != kOpbridgeInt;
}

KERNEL(dtype_bits) {
  FLOATS(1)[0] = TENSOR(0)->dtype.bits;
  return 0;
}

KERNEL(complain) {
  __TVMAPISetLastError("the shape is not to my liking");
  return -1;
}

KERNEL(sulk) { return 7; }
/* NOLINTEND(bugprone-reserved-identifier, misc-unused-parameters) */
