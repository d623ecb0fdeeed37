#include "graph/codegen/cuda/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <memory>

#include "kernels/base/error.h"
#include "kernels/base/fork_gate.h"
#include "kernels/builder/compile_cache.h"
#include "kernels/builder/process.h"

namespace opbridge {
namespace {

/// The one that PyTorch has loaded, if it has, since that suits the driver.
void* nvrtc_library() {
  const ForkGate gate;
  static void* const library = []() -> void* {
    for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
      for (const char* name : {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"}) {
        if (void* found = dlopen(name, RTLD_NOW | RTLD_LOCAL | only_if_loaded)) return found;
      }
    }
    return nullptr;
  }();
  return library;
}

/// Each argument has the type that nvrtc.h gives it, with `void*` for a program. 0 is success.
template <class... Arguments>
int attempt_nvrtc(const std::string& name, Arguments... arguments) {
  void* address = has_nvrtc() ? dlsym(nvrtc_library(), name.c_str()) : nullptr;
  if (address == nullptr)
    refuse("NVRTC is missing, or lacks ", name, ". Install a CUDA build of PyTorch.");
  return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
}

template <class... Arguments>
void call_nvrtc(const std::string& name, Arguments... arguments) {
  if (const int status = attempt_nvrtc(name, arguments...))
    refuse(name, " failed with NVRTC error ", status, ".");
}

/// `what` is CUBIN, PTX or ProgramLog.
std::string output_of(void* program, const std::string& what) {
  std::size_t size = 0;
  call_nvrtc("nvrtcGet" + what + "Size", program, &size);
  std::string bytes(size, '\0');
  call_nvrtc("nvrtcGet" + what, program, bytes.data());
  return bytes;
}

struct Architecture {
  explicit Architecture(int capability) {
    int count = 0;
    call_nvrtc("nvrtcGetNumSupportedArchs", &count);
    std::vector<int> known(static_cast<std::size_t>(count));  // In ascending order.
    call_nvrtc("nvrtcGetSupportedArchs", known.data());
    const auto after = std::ranges::upper_bound(known, capability);
    if (after == known.begin()) {
      refuse("this NVRTC cannot compile for sm_", capability,
             ". Use a PyTorch that supports the GPU.");
    }
    is_cubin = after[-1] == capability;
    option = concat("--gpu-architecture=", is_cubin ? "sm_" : "compute_", after[-1]);
  }

  bool is_cubin;
  std::string option;
};

std::string compile_one(const std::string& source, const Architecture& target,
                        std::span<const char*> options) {
  void* program = nullptr;
  const char* const* none = nullptr;
  call_nvrtc("nvrtcCreateProgram", &program, source.c_str(), "fused.cu", 0, none, none);
  const auto destroy = [](void* done) { attempt_nvrtc("nvrtcDestroyProgram", &done); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);
  if (attempt_nvrtc("nvrtcCompileProgram", program, static_cast<int>(options.size()),
                    options.data()) != 0) {
    refuse("NVRTC cannot compile a generated kernel:\n", output_of(program, "ProgramLog").c_str());
  }
  return output_of(program, target.is_cubin ? "CUBIN" : "PTX");
}

}  // namespace

bool has_nvrtc() { return nvrtc_library() != nullptr; }

std::vector<std::string> compile_cuda(std::span<const std::string> sources, int capability) {
  const Architecture target(capability);
  std::vector<const char*> options{target.option.c_str()};
  options.insert(options.end(), kCudaOptions.begin(), kCudaOptions.end());
  int major = 0;
  int minor = 0;
  call_nvrtc("nvrtcVersion", &major, &minor);
  const std::string setting = concat("NVRTC ", major, ".", minor, " ", join(options), "\n");
  std::vector<std::string> images(sources.size());
  run_on_all_cores(sources.size(), [&](std::size_t at) {
    images[at] = cached_bytes(setting + sources[at],
                              [&] { return compile_one(sources[at], target, options); });
  });
  return images;
}

}  // namespace opbridge
