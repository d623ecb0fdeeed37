#include "kernels/foreign/tvm/tvm_abi.h"

#include <opbridge/half.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>
#include <vector>

#include "kernels/base/error.h"
#include "kernels/foreign/tvm/tvm_parallel.h"
#include "kernels/foreign/tvm/tvm_sort.h"
#include "kernels/loader/call.h"

namespace opbridge {
namespace {

/// Libraries keep the handles for ever.
const TvmFunction* global_function(std::string_view name) {
  static const auto& functions = *new std::vector<TvmFunction>{
      {"tvm.contrib.sort.sort", tvm_sort},
      {"tvm.contrib.sort.argsort", tvm_argsort},
      {"tvm.contrib.sort.argsort_nms", tvm_argsort_nms},
      {"tvm.contrib.sort.topk", tvm_topk},
      {"__tvm_set_device", tvm_set_device},
  };
  const auto found = std::ranges::find(functions, name, &TvmFunction::name);
  return found == functions.end() ? nullptr : &*found;
}

void set_last_error(const char* message) noexcept {
  KernelCall* call = KernelCall::current();
  if (call != nullptr && message != nullptr) call->report(message);
}

int find_function(const TvmImports* imports, const char* name, const void** handle) noexcept {
  const TvmFunction* found = imports == nullptr ? nullptr : imports->find(name);
  if (found == nullptr) found = global_function(name);
  if (found != nullptr) {
    *handle = found;
    return 0;
  }
  set_last_error(concat("it calls '", name,
                        "', a function of TVM's runtime that opbridge does not have. "
                        "Build the model without that external library.")
                     .c_str());
  return -1;
}

int call_function(const void* handle, const OpbridgeValue* values, const int* codes, int count,
                  OpbridgeValue* /*result*/, int* result_code) noexcept {
  const TvmFunction& function = *static_cast<const TvmFunction*>(handle);
  KernelCall* call = KernelCall::current();
  if (call == nullptr) return -1;
  *result_code = kOpbridgeNull;
  try {
    function.call(*call, {{values, static_cast<std::size_t>(count)}, codes});
    return 0;
  } catch (const std::exception& error) {
    call->report(concat(function.name, ": ", error.what(), "."));
    return -1;
  }
}

void* allocate_workspace(int device_type, int /*device_id*/, std::uint64_t bytes, int /*code_hint*/,
                         int /*bits_hint*/) noexcept {
  KernelCall* call = KernelCall::current();
  if (call == nullptr) return nullptr;
  if (device_type == kDLCPU) return call->workspace(bytes, kCpu);
  if (device_type == call->device().device_type) return call->workspace(bytes);
  call->report(concat("it asks for a workspace on another device, of type ", device_type, "."));
  return nullptr;
}

int free_workspace(int /*device_type*/, int /*device_id*/, void* data) noexcept {
  KernelCall* call = KernelCall::current();
  return call != nullptr && call->free_workspace(data) ? 0 : -1;
}

int run_once(void** done, int (*action)(void*), void* data, int /*bytes*/) noexcept {
  static std::recursive_mutex mutex;
  const std::scoped_lock lock(mutex);
  if (*done != nullptr) return 0;
  const int status = action(data);
  if (status == 0) *done = static_cast<void*>(done);
  return status;
}

/// A system library that is loaded from a file exports all that it registers.
int ignore_registration(const char* /*name*/, void* /*address*/) noexcept { return 0; }

float widen_half(std::uint16_t bits) noexcept { return std::bit_cast<Half>(bits); }
std::uint16_t narrow_float(float value) noexcept { return Half(value).bits; }

#if defined(__x86_64__)
/// Up to LLVM 14 a half is returned in an integer register, and later in a vector one. This
/// structure is returned in one of each.
struct HalfInBothRegisters {
  std::uint64_t integer;
  double vector;
};

HalfInBothRegisters return_half(Half half) {
  return {half.bits, std::bit_cast<double>(std::uint64_t{half.bits})};
}

HalfInBothRegisters truncate_float(float value) noexcept { return return_half(value); }

/// The first of the two roundings goes to an odd float, so that the second is never a false tie.
HalfInBothRegisters truncate_double(double value) noexcept {
  const auto nearest = static_cast<float>(value);
  auto bits = std::bit_cast<std::uint32_t>(nearest);
  if (std::isfinite(nearest) && nearest != value) {
    bits = (std::abs(nearest) > std::abs(value) ? bits - 1 : bits) | 1U;
  }
  return return_half(std::bit_cast<float>(bits));
}

/// Only code that passes halves in vector registers uses this name.
float extend_half(float carrier) noexcept {
  return widen_half(static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(carrier)));
}
#endif

template <class Signature>
void* address(Signature* function) {
  return reinterpret_cast<void*>(function);
}

constexpr std::string_view kLaunch = "TVMBackendParallelLaunch";

void* service_for(const ElfInfo& elf, std::string_view name) {
  return name == kLaunch && !tvm_uses_barrier(elf) ? address(tvm_launch) : tvm_service(name);
}

bool belongs_to_tvm(std::string_view symbol) {
  return symbol.starts_with("TVM") ||
         (symbol.starts_with("_Z") && symbol.find("3tvm7runtime") != std::string_view::npos);
}

}  // namespace

void* tvm_service(std::string_view name) {
  static const std::map<std::string_view, void*> services{
      {"TVMAPISetLastError", address(set_last_error)},
      {"TVMBackendGetFuncFromEnv", address(find_function)},
      {"TVMFuncCall", address(call_function)},
      {"TVMBackendAllocWorkspace", address(allocate_workspace)},
      {"TVMBackendFreeWorkspace", address(free_workspace)},
      {kLaunch, address(tvm_launch_together)},
      {"TVMBackendParallelBarrier", address(tvm_barrier)},
      {"TVMBackendRunOnce", address(run_once)},
      {"TVMBackendRegisterSystemLibSymbol", address(ignore_registration)},
      {"__gnu_h2f_ieee", address(widen_half)},
      {"__gnu_f2h_ieee", address(narrow_float)},
#if defined(__x86_64__)
      {"__truncsfhf2", address(truncate_float)},
      {"__truncdfhf2", address(truncate_double)},
      {"__extendhfsf2", address(extend_half)},
#endif
  };
  const auto found = services.find(name);
  return found == services.end() ? nullptr : found->second;
}

bool tvm_uses_barrier(const ElfInfo& elf) {
  return elf.exports.contains("__TVMBackendParallelBarrier") ||
         std::ranges::count(elf.imports, "TVMBackendParallelBarrier", &ElfNeed::name) != 0;
}

Redirections tvm_redirections(const LibraryImage& image) {
  const ElfInfo& elf = image.elf();
  Redirections redirections;
  // Such a library belongs to TVM's later ABI, and to the runtime that serves it.
  const auto is_ffi = [](const ElfNeed& need) { return need.name.starts_with("TVMFFI"); };
  if (std::ranges::any_of(elf.imports, is_ffi)) return redirections;
  for (const ElfNeed& symbol : elf.imports) {
    if (const void* service = service_for(elf, symbol.name)) {
      redirections.imports.push_back({symbol, service});
    } else if (belongs_to_tvm(symbol.name)) {
      refuse(image.name(), ": it needs ", symbol.name,
             " from TVM's runtime, which opbridge does not have. Build the model for the llvm or c "
             "target, without external code generators.");
    }
  }
  for (const ElfNeed& library : elf.libraries) {
    if (library.name == "libtvm_runtime.so" || library.name == "libtvm.so") {
      redirections.dropped_libraries.push_back(library);
    }
  }
  return redirections;
}

std::size_t tvm_alignment(const LibraryImage& image) {
  // A library does not state its TVM version. Only LLVM's output assumes any alignment, and it is
  // told by its variables. Since TVM 0.11 it also carries its own half conversions.
  const auto& exports = image.elf().exports;
  const bool from_llvm = std::ranges::any_of(exports, [](const auto& symbol) {
    return !symbol.second.is_function &&
           (symbol.first.starts_with("__TVM") || symbol.first == "__tvm_main__");
  });
  return from_llvm && !exports.contains("__truncsfhf2") ? kWidestAlignment : kAlignment;
}

void provide_tvm_services(const SharedLibrary& library, const TvmImports& imports) {
  if (void* context = library.symbol(kTvmContextSymbol)) {
    *static_cast<const TvmImports**>(context) = &imports;
  }
  const ElfInfo& elf = library.image().elf();
  for (const auto& [name, symbol] : elf.exports) {
    if (!name.starts_with("__TVM") || symbol.is_function || symbol.size != sizeof(void*)) continue;
    if (void* service = service_for(elf, std::string_view(name).substr(2))) {
      *static_cast<void**>(library.symbol(name)) = service;
    }
  }
}

}  // namespace opbridge
