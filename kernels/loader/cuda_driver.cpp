#include "kernels/loader/cuda_driver.h"

#include <dlfcn.h>

#include "kernels/base/error.h"
#include "kernels/loader/call.h"

namespace opbridge {
namespace {

void* open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) refuse("NVIDIA's driver cannot be loaded: ", dlerror(), ". Install it.");
  return library;
}

int device_handle(int ordinal) {
  int handle = 0;
  cuda_driver().get_device(&handle, ordinal);
  return handle;
}

}  // namespace

void* cuda_symbol(const char* name) {
  static void* const library = open_driver();
  void* address = dlsym(library, name);
  if (address == nullptr) refuse("NVIDIA's driver is too old to have ", name, ". Upgrade it.");
  return address;
}

void refuse_cuda(const char* name, int status) {
  const char* reason = nullptr;
  CudaDriver::Function<int, const char**>("cuGetErrorString").attempt(status, &reason);
  refuse(name, " failed: ", reason == nullptr ? "unknown error" : reason, " (CUDA error ", status,
         ")");
}

const CudaDriver& cuda_driver() {
  static const CudaDriver driver = [] {
    const CudaDriver functions;
    functions.init(0);
    return functions;
  }();
  return driver;
}

CudaStream::CudaStream(int device, void* handle) : device_(device), handle_(handle) {
  const CudaDriver& driver = cuda_driver();
  void* context = nullptr;
  driver.get_context(&context);
  if (context != nullptr) return;
  driver.retain_primary_context(&context, device_handle(device));
  driver.set_context(context);
}

int CudaStream::capture_status() const {
  int status = CudaDriver::kNotCapturing;
  cuda_driver().get_capture_status(handle_, &status);
  return status;
}

void CudaStream::copy(void* to, const void* from, std::size_t bytes) const {
  if (bytes != 0) cuda_driver().copy(to, from, bytes, handle_);
}

void refuse_if_capturing(const std::string& op, const Host& host, DLDevice gpu) {
  const KernelCall on_gpu(host, gpu);
  if (CudaStream(gpu.device_id, on_gpu.stream).capture_status() == CudaDriver::kNotCapturing)
    return;
  refuse(op, ": it cannot be captured in a CUDA graph, since each replay would repeat this call's ",
         "numbers and decisions. Call it outside the capture.");
}

int compute_capability(int device) {
  int major = 0;
  int minor = 0;
  cuda_driver().get_device_attribute(&major, CudaDriver::kComputeMajor, device_handle(device));
  cuda_driver().get_device_attribute(&minor, CudaDriver::kComputeMinor, device_handle(device));
  return 10 * major + minor;
}

}  // namespace opbridge
