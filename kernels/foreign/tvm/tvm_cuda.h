// TVM's `cuda` modules. A library's own kernels run on the CPU, and launch these by name.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/foreign/tvm/tvm_sort.h"

namespace opbridge {

/// What a kernel can look up by name and call. It throws to fail.
struct TvmFunction {
  std::string name;
  std::function<void(KernelCall&, PackedArguments)> call;
};

struct TvmCudaCode {
  struct Function {
    std::string name;
    std::vector<DLDataType> parameters;
    /// What each number after the parameters is, such as `blockIdx.x`.
    std::vector<std::string> tags;
  };

  /// The whole module as TVM wrote it, which ends with the image.
  std::string record;
  std::size_t image_bytes = 0;
  std::vector<Function> functions;

  bool operator==(const TvmCudaCode& other) const { return record == other.record; }
};

/// The functions that one library finds through its `__tvm_module_ctx`.
class TvmImports {
 public:
  /// Needs no driver. Throws Error, naming `name`, for a function that could never be launched.
  TvmImports(std::vector<TvmCudaCode> code, const std::string& name);

  [[nodiscard]] const std::vector<TvmCudaCode>& code() const { return code_; }
  [[nodiscard]] const TvmFunction* find(std::string_view name) const;

 private:
  std::vector<TvmCudaCode> code_;
  std::map<std::string, TvmFunction, std::less<>> functions_;
};

/// `__tvm_set_device`. The call has already selected its tensors' device, so this only checks.
void tvm_set_device(KernelCall& call, PackedArguments arguments);

}  // namespace opbridge
