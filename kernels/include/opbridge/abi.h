/* The binary interface between a kernel module and its host. Plain C; nothing here needs linking.
 *
 * Within one major version this file only grows: fields are appended and nothing changes meaning.
 */
#ifndef OPBRIDGE_ABI_H
#define OPBRIDGE_ABI_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#define OPBRIDGE_ABI_MAJOR 1
#define OPBRIDGE_ABI_MINOR 1

#define OPBRIDGE_VISIBLE __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C. */

/* One argument. Its type code says which member holds it. */
typedef union OpbridgeValue {
  int64_t integer;
  double real;
  void* pointer;
} OpbridgeValue;

/* The numbers are those of TVM's classic packed functions. */
enum OpbridgeTypeCode {
  kOpbridgeInt = 0,   /* `integer`. A bool is 0 or 1, and a choice is its index. */
  kOpbridgeFloat = 2, /* `real` */
  kOpbridgeList = 3,  /* `pointer` is an OpbridgeList, borrowed like its tensors. */
  kOpbridgeNull = 4,  /* An optional tensor or scalar that is absent. */
  kOpbridgeTensor = 7 /* `pointer` is a DLTensor, borrowed until the kernel returns. */
};

typedef struct OpbridgeList {
  const DLTensor* const* items;
  int64_t count; /* At least 1. */
} OpbridgeList;

/* Handles the items [begin, end). Returns 0, or calls `set_error` and returns anything else. */
typedef int (*OpbridgeRangeBody)(void* closure, int64_t begin, int64_t end);

/* The host's services, valid until the kernel returns, on every thread that works for it. */
typedef struct OpbridgeContext {
  /* In bytes. Compare it with a field's offset before using one from a later minor version. */
  size_t size;

  /* The cudaStream_t to launch on. Null for the default stream and on the CPU. */
  void* stream;

  /* The most threads that `parallel_for` would use. At least 1. */
  int (*thread_count)(struct OpbridgeContext* self);

  /* Covers [0, count) with disjoint ranges of about `grain` items or more, and waits for them.
   * Returns nonzero if any body did. */
  int (*parallel_for)(struct OpbridgeContext* self, int64_t count, int64_t grain,
                      OpbridgeRangeBody body, void* closure);

  /* Uninitialised memory on the call's device, aligned to 64 bytes. The host frees it when the
   * kernel returns; work already queued on `stream` may go on using it. On failure the error is
   * set and the result is null. */
  void* (*allocate_workspace)(struct OpbridgeContext* self, size_t bytes);

  /* Copies the UTF-8 text that explains a nonzero return. The first message wins. */
  void (*set_error)(struct OpbridgeContext* self, const char* message);

  /* An output with `dyn` extents arrives with those at 0. This gives it one size for
   * each, allocates it, and updates `*output`. Call it once for each such output, from the thread
   * that called the kernel. On failure the error is set and the result is nonzero. */
  int (*allocate_output)(struct OpbridgeContext* self, DLTensor* output, const int64_t* sizes,
                         int count);
} OpbridgeContext;

/* Receives the signature's parameters, then its outputs, and returns 0 on success. `result` and
 * `result_code` are left alone. `context` is an OpbridgeContext if the module has a manifest, and
 * null otherwise. */
typedef int (*OpbridgeKernel)(OpbridgeValue* arguments, int* codes, int count,
                              OpbridgeValue* result, int* result_code, void* context);

/* A module that exports this describes itself. The JSON text, laid out in docs/kernel-abi.md,
 * belongs to the module and lasts as long as it does. */
OPBRIDGE_VISIBLE const char* opbridge_manifest(void);

/* The kernel for a manifest's variant with this `entry`, or null if there is none. A module whose
 * kernels are all exported symbols need not have it. */
OPBRIDGE_VISIBLE OpbridgeKernel opbridge_entry(int entry);

/* NOLINTEND(modernize-*, performance-enum-size) */

#ifdef __cplusplus
}
#endif

#endif
