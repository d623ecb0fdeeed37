// The part of tvm-ffi's C interface that we use. Its layouts are stable since version 0.1.
#pragma once

#include <opbridge/abi.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace opbridge::ffi {

enum TypeIndex : std::int32_t { kNone = 0, kInt = 1, kFloat = 3, kFirstObject = 64, kTensor = 70 };

struct Any {
  std::int32_t type;
  std::uint32_t zero;
  OpbridgeValue value;
};

struct Bytes {
  const char* data;
  std::size_t size;

  [[nodiscard]] std::string_view view() const { return {data, size}; }
};

struct Object {
  /// The low half counts the strong ones.
  std::uint64_t references;
  std::int32_t type;
  std::uint32_t padding;
  void* deleter;
};

struct TensorObject : Object {
  DLTensor tensor;
};

struct ErrorObject : Object {
  Bytes kind;
  Bytes message;
};

using Function = int (*)(void* handle, const Any* arguments, std::int32_t count, Any* result);
using SetError = void (*)(void* context, const char* kind, const char* message);
using Allocator = int (*)(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                          SetError set_error);

/// libtvm_ffi, which stays loaded.
struct Runtime {
  void* handle;
  int (*release)(void* object);
  void (*take_error)(ErrorObject** error);
  void (*raise)(const char* kind, const char* message);
  int (*make_tensor)(DLManagedTensorVersioned* from, std::int32_t alignment, std::int32_t compact,
                     TensorObject** out);
  int (*set_stream)(std::int32_t device_type, std::int32_t device_id, void* stream,
                    void** previous);
  int (*set_allocator)(Allocator allocator, int global, Allocator* previous);
  int (*get_global)(const Bytes* name, void** function);
  int (*set_global)(const Bytes* name, void* function, int may_replace);
  int (*set_global_method)(const void* method, int may_replace);
};

/// Valid once `ffi_redirections` has returned.
[[nodiscard]] const Runtime& runtime();

/// Takes the error that tvm-ffi holds for this thread, and gives its text. Empty if there is none.
[[nodiscard]] std::string take_error();

/// A classic packed kernel whose `context` is the Function to call. It needs a current KernelCall.
int call_function(OpbridgeValue* values, int* codes, int count, OpbridgeValue* result,
                  int* result_code, void* context) noexcept;

}  // namespace opbridge::ffi
