#include "bridge/host/torch_cuda.h"

#include <ATen/Context.h>
#include <dlfcn.h>

#include <filesystem>

#include "kernels/base/error.h"

namespace opbridge {

bool start_cuda() {
  if (!at::hasCUDA()) return false;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return true;
}

OpenCapturePool torch_capture_pools() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&torch_capture_pools), &self);
  const auto path = std::filesystem::path(self.dli_fname).replace_filename("libopbridge_cuda.so");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    refuse("cuda_graph needs a part of opbridge that cannot be loaded: ", dlerror(),
           ". Install opbridge again, with a CUDA build of PyTorch and the CUDA toolkit at hand.");
  }
  return reinterpret_cast<OpenCapturePool>(dlsym(library, "opbridge_open_capture_pool"));
}

}  // namespace opbridge
