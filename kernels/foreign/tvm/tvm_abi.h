// What a module without a manifest expects of its host: the services of TVM's runtime.
#pragma once

#include "kernels/base/dtype.h"
#include "kernels/foreign/tvm/tvm_cuda.h"
#include "kernels/loader/shared_library.h"

namespace opbridge {

/// A library's variable for the address of its TvmImports.
inline constexpr std::string_view kTvmContextSymbol = "__tvm_module_ctx";

/// TVM's codes differ from DLPack's for bool and for its two 8-bit floats.
constexpr DLDataType tvm_dtype(DType dtype) {
  if (dtype == DType::kBool) return {kDLUInt, 1, 1};
  if (dtype == DType::kFloat8E4M3FN) return {6, 8, 1};
  if (dtype == DType::kFloat8E5M2) return {7, 8, 1};
  return to_dlpack(dtype);
}

constexpr std::optional<DType> from_tvm(DLDataType type) {
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    const DLDataType known = tvm_dtype(static_cast<DType>(index));
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) {
      return static_cast<DType>(index);
    }
  }
  return std::nullopt;
}

/// Our function for a name in TVM's C interface, such as `TVMAPISetLastError`, or null.
[[nodiscard]] void* tvm_service(std::string_view name);

/// If not, the tasks of the library's parallel loops need not run at the same time.
[[nodiscard]] bool tvm_uses_barrier(const ElfInfo& elf);

/// Binds the names that C-target and system libraries leave undefined, and drops a dependency on
/// TVM's runtime. Throws Error, naming the symbol, if the library needs more of TVM than we have.
[[nodiscard]] Redirections tvm_redirections(const LibraryImage& image);

/// The alignment that the library's kernels may assume of tensors, in bytes.
[[nodiscard]] std::size_t tvm_alignment(const LibraryImage& image);

/// Points the library's service variables, such as `__TVMAPISetLastError`, at our functions.
/// `imports` must outlive its kernels' calls.
void provide_tvm_services(const SharedLibrary& library, const TvmImports& imports);

}  // namespace opbridge
