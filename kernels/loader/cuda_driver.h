// NVIDIA's driver, opened when it is first needed, so that nothing here needs CUDA to build or
// load. The tests' stand-in for the driver is compiled against cuda.h, which checks these
// declarations.
#pragma once

#include <cstddef>
#include <string>

#include "kernels/loader/host.h"

namespace opbridge {

/// Throws Error if there is no driver, or if it lacks `name`.
[[nodiscard]] void* cuda_symbol(const char* name);
[[noreturn]] void refuse_cuda(const char* name, int status);

/// Handles and device addresses are `void*`, and enumerations `int`.
struct CudaDriver {
  template <class... Parameters>
  class Function {
   public:
    explicit Function(const char* name)
        : name_(name), address_(reinterpret_cast<Address>(cuda_symbol(name))) {}

    /// Throws Error, with the driver's own explanation, on failure.
    void operator()(Parameters... arguments) const {
      if (const int status = address_(arguments...); status != 0) refuse_cuda(name_, status);
    }
    int attempt(Parameters... arguments) const noexcept { return address_(arguments...); }

   private:
    using Address = int (*)(Parameters...);
    const char* name_;
    Address address_;
  };

  static constexpr int kComputeMajor = 75;
  static constexpr int kComputeMinor = 76;
  static constexpr int kMaxDynamicSharedBytes = 8;
  static constexpr unsigned kNonBlockingStream = 1;
  static constexpr unsigned kUntimedEvent = 2;
  static constexpr int kThreadLocalCapture = 1;
  static constexpr int kRelaxedCapture = 2;
  static constexpr int kNotCapturing = 0;
  static constexpr int kCapturing = 1;

  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<int*, int, int> get_device_attribute{"cuDeviceGetAttribute"};
  Function<void**, int> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  Function<void**> get_context{"cuCtxGetCurrent"};
  Function<void*> set_context{"cuCtxSetCurrent"};

  Function<void**, const void*> load_module{"cuModuleLoadData"};
  Function<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  Function<void**, std::size_t*, void*, const char*> get_global{"cuModuleGetGlobal_v2"};
  Function<void*, int, int> set_function_attribute{"cuFuncSetAttribute"};
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
           void**, void**>
      launch{"cuLaunchKernel"};

  Function<void*, const void*, std::size_t, void*> copy{"cuMemcpyAsync"};
  Function<void*, unsigned, std::size_t, void*> fill_words{"cuMemsetD32Async"};
  Function<void**, unsigned> create_stream{"cuStreamCreate"};
  Function<void*> wait_for_stream{"cuStreamSynchronize"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*, void*> record_event{"cuEventRecord"};
  Function<void*, void*, unsigned> wait_for_event{"cuStreamWaitEvent"};

  Function<void*, int*> get_capture_status{"cuStreamIsCapturing"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<void*, int> begin_capture{"cuStreamBeginCapture_v2"};
  Function<void*, void**> end_capture{"cuStreamEndCapture"};
  Function<void**, void*, unsigned long long> instantiate{"cuGraphInstantiateWithFlags"};
  Function<void*, void*> launch_graph{"cuGraphLaunch"};
  Function<void*> destroy_graph{"cuGraphDestroy"};
  Function<void*> destroy_instance{"cuGraphExecDestroy"};
};

/// Initialised. Throws Error if there is no driver or no GPU.
[[nodiscard]] const CudaDriver& cuda_driver();

/// A stream, on the device that the host has made current for this thread.
class CudaStream {
 public:
  /// A thread that has not used CUDA yet gets the device's primary context, which is PyTorch's.
  CudaStream(int device, void* handle);

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] void* handle() const { return handle_; }
  [[nodiscard]] int capture_status() const;

  /// Queues the copy. Either side may be on the CPU; the caller then waits for the stream.
  void copy(void* to, const void* from, std::size_t bytes) const;

 private:
  int device_;
  void* handle_;
};

/// Lets this thread do housekeeping that is no part of a capture, without spoiling one under way.
class OutsideCapture {
 public:
  OutsideCapture() { driver_.exchange_capture_mode.attempt(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { driver_.exchange_capture_mode.attempt(&mode_); }

 private:
  const CudaDriver& driver_ = cuda_driver();
  int mode_ = CudaDriver::kRelaxedCapture;
};

/// Throws Error, starting with `op`, if the host's current stream on this GPU is being captured.
void refuse_if_capturing(const std::string& op, const Host& host, DLDevice gpu);

/// Such as 90, for sm_90.
[[nodiscard]] int compute_capability(int device);

}  // namespace opbridge
