#include "kernels/foreign/tvm/tvm_cuda.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/base/error.h"
#include "kernels/loader/cuda_module.h"

namespace opbridge {
namespace {

/// In the order of the numbers in a CudaGrid.
constexpr std::array<std::string_view, 7> kTags{"blockIdx.x",
                                                "blockIdx.y",
                                                "blockIdx.z",
                                                "threadIdx.x",
                                                "threadIdx.y",
                                                "threadIdx.z",
                                                "tir.use_dyn_shared_memory"};

/// As many pointers as fit in the 4 KiB that every GPU allows for a kernel's parameters.
constexpr std::size_t kMostParameters = 512;

CudaStream stream_of(const KernelCall& call) {
  if (call.device().device_type != kDLCUDA) refuse("it needs tensors on a GPU");
  return {call.device().device_id, call.stream};
}

class Launcher {
 public:
  Launcher(CudaModule& module, const TvmCudaCode::Function& function, const std::string& name)
      : function_(&module.function(function.name)), parameters_(function.parameters) {
    const auto fail = [&](const auto&... parts) {
      refuse(name, ": its CUDA kernel ", function.name, parts..., ", which opbridge cannot pass.");
    };
    if (parameters_.size() > kMostParameters) fail(" takes ", parameters_.size(), " parameters");
    for (const DLDataType type : parameters_) {
      if (type.code <= kDLOpaqueHandle && (type.bits == 32 || type.bits == 64) && type.lanes == 1) {
        continue;
      }
      fail(" takes a scalar of code ", +type.code, " and ", +type.bits, " bits");
    }
    for (const std::string& tag : function.tags) {
      const auto* found = std::ranges::find(kTags, tag);
      if (found == kTags.end()) fail(" has the launch parameter ", tag);
      places_.push_back(static_cast<std::size_t>(found - kTags.begin()));
    }
  }

  void operator()(KernelCall& call, PackedArguments arguments) const {
    const std::size_t count = parameters_.size();
    if (arguments.values.size() != count + places_.size()) {
      refuse("it takes ", count + places_.size(), " arguments, not ", arguments.values.size());
    }
    std::array<float, kMostParameters> narrowed;  // NOLINT(*-member-init)
    std::array<void*, kMostParameters> pointers;  // NOLINT(*-member-init)
    for (std::size_t at = 0; at < count; ++at) {
      // A 32-bit integer is the first half of its 64-bit form.
      pointers[at] = const_cast<OpbridgeValue*>(&arguments.values[at]);
      if (parameters_[at].code != kDLFloat || parameters_[at].bits != 32) continue;
      pointers[at] = &(narrowed[at] = static_cast<float>(arguments.values[at].real));
    }
    function_->launch(stream_of(call), grid_of(arguments.values.subspan(count)), pointers.data());
  }

 private:
  [[nodiscard]] CudaGrid grid_of(std::span<const OpbridgeValue> values) const {
    std::array<std::uint32_t, kTags.size()> n{1, 1, 1, 1, 1, 1, 0};
    for (std::size_t at = 0; at < places_.size(); ++at) {
      const std::int64_t value = values[at].integer;
      if (value < 0 || value > INT32_MAX) refuse(kTags[places_[at]], " cannot be ", value);
      // An empty tensor gives an extent of 0. The kernel checks its own bounds.
      if (value != 0) n[places_[at]] = static_cast<std::uint32_t>(value);
    }
    return {{n[0], n[1], n[2]}, {n[3], n[4], n[5]}, n[6]};
  }

  CudaModule::Function* function_;
  std::vector<DLDataType> parameters_;
  /// Positions in kTags.
  std::vector<std::size_t> places_;
};

}  // namespace

TvmImports::TvmImports(std::vector<TvmCudaCode> code, const std::string& name)
    : code_(std::move(code)) {
  const auto add = [&](const std::string& key, const auto& call) {
    functions_.try_emplace(key, TvmFunction{key, call});
  };
  for (const TvmCudaCode& part : code_) {
    CudaModule& module =
        CudaModule::of(std::string_view(part.record).substr(part.record.size() - part.image_bytes));
    for (const TvmCudaCode::Function& function : part.functions) {
      add(function.name, Launcher(module, function, name));
    }
    add("__tvm_prepare_global_barrier", [&module](KernelCall& call, PackedArguments /*none*/) {
      module.clear_word(stream_of(call), "__tvm_global_barrier_state");
    });
  }
}

const TvmFunction* TvmImports::find(std::string_view name) const {
  const auto found = functions_.find(name);
  return found == functions_.end() ? nullptr : &found->second;
}

void tvm_set_device(KernelCall& call, PackedArguments arguments) {
  const std::span<const OpbridgeValue> values = arguments.values;
  if (values.size() == 2 && values[0].integer == call.device().device_type &&
      values[1].integer == call.device().device_id) {
    return;
  }
  refuse("the kernel was built for another kind of device than its tensors are on");
}

}  // namespace opbridge
