// What a module without a manifest expects of its host: the services of TVM's runtime.
#pragma once

#include "kernels/base/dtype.h"
#include "kernels/loader/shared_library.h"

namespace opbridge {

/// TVM's codes differ from DLPack's for bool and for its two 8-bit floats.
constexpr DLDataType tvm_dtype(DType dtype) {
  if (dtype == DType::kBool) return {kDLUInt, 1, 1};
  if (dtype == DType::kFloat8E4M3FN) return {6, 8, 1};
  if (dtype == DType::kFloat8E5M2) return {7, 8, 1};
  return to_dlpack(dtype);
}

/// Points the library's service variables, such as `__TVMAPISetLastError`, at our functions.
void provide_tvm_services(const SharedLibrary& library);

}  // namespace opbridge
