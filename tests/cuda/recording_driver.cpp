// The functions' names and types come from cuda.h, so a wrong declaration of ours shows here.
#include "tests/cuda/recording_driver.h"

#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>

#include "kernels/base/error.h"

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
struct CUmod_st {
  int gpu;
};

struct CUfunc_st {
  std::string name;
  int gpu;
  unsigned shared_limit = 48 << 10;
};

struct CUgraph_st {
  std::vector<std::function<void()>> work;
  bool spoiled = false;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUevent_st {
  CUstream recorded_on = nullptr;
};

opbridge::testing::RecordingDriver& opbridge::testing::recording_driver() {
  static RecordingDriver driver;
  return driver;
}

namespace {

using opbridge::concat;
using Lock = std::scoped_lock<std::mutex>;

auto& driver = opbridge::testing::recording_driver();
std::mutex mutex;
std::map<CUstream, CUgraph_st> captures;
std::list<char> created_streams;
thread_local CUcontext context = nullptr;
thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult note(const std::string& line) {
  driver.log.push_back(line);
  if (context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (driver.next_failure.empty() || !line.starts_with(driver.next_failure)) return CUDA_SUCCESS;
  driver.next_failure.clear();
  return CUDA_ERROR_UNKNOWN;
}

std::string on(CUstream stream) {
  const auto is_it = [&](char& own) { return reinterpret_cast<CUstream>(&own) == stream; };
  return " on " +
         (std::ranges::any_of(created_streams, is_it) ? "capture" : driver.stream_names.at(stream));
}

CUresult queue(const std::string& line, CUstream stream, const std::function<void()>& work) {
  if (const CUresult status = note(line)) return status;
  if (const auto capture = captures.find(stream); capture != captures.end()) {
    capture->second.work.push_back(work);
  } else {
    work();
  }
  return CUDA_SUCCESS;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

CUresult cuInit(unsigned flags) { return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

/// NVRTC asks, to reach the driver's cache.
CUresult cuGetExportTable(const void** /*table*/, const CUuuid* /*id*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetErrorString(CUresult /*status*/, const char** text) {
  *text = "the stand-in refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? 8
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 6
                                                                       : -1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice /*device*/) {
  *primary = reinterpret_cast<CUcontext>(&driver);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* current) {
  *current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext current) {
  context = current;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  static std::list<CUmod_st> modules;
  const Lock lock(mutex);
  *module = &modules.emplace_back(CUmod_st{driver.current_gpu()});
  return note(concat("load ", static_cast<const char*>(image), " on GPU ", (*module)->gpu));
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  static std::list<CUfunc_st> functions;
  const Lock lock(mutex);
  *function = &functions.emplace_back(
      CUfunc_st{std::string_view(name).starts_with("fused_") ? "fused_" : name, module->gpu});
  return driver.kernels.contains((*function)->name) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetGlobal(CUdeviceptr* address, size_t* bytes, CUmodule /*module*/,
                           const char* name) {
  static unsigned word = 1;
  const Lock lock(mutex);
  *address = reinterpret_cast<CUdeviceptr>(&word);
  *bytes = sizeof(word);
  return note(concat("find ", name));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  const Lock lock(mutex);
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->shared_limit = static_cast<unsigned>(value);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra) {
  const Lock lock(mutex);
  if (function->gpu != driver.current_gpu()) return CUDA_ERROR_INVALID_HANDLE;
  if (shared_bytes > function->shared_limit || extra != nullptr) return CUDA_ERROR_INVALID_VALUE;
  return queue(concat("launch ", function->name, on(stream), ": ", blocks_x, "x", blocks_y, "x",
                      blocks_z, " blocks of ", threads_x, "x", threads_y, "x", threads_z, ", ",
                      shared_bytes, " shared bytes"),
               stream, driver.kernels.at(function->name)(arguments));
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  const Lock lock(mutex);
  return queue(concat("copy ", bytes, on(stream)), stream,
               [=] { std::memcpy(pointer(to), pointer(from), bytes); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  const Lock lock(mutex);
  return queue(concat("fill ", count, " with ", value, on(stream)), stream,
               [=] { std::fill_n(static_cast<unsigned*>(pointer(to)), count, value); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  const Lock lock(mutex);
  *stream = reinterpret_cast<CUstream>(&created_streams.emplace_back());
  // Capturing a blocking stream would put the default one out of use for every thread.
  return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamSynchronize(CUstream stream) {
  const Lock lock(mutex);
  if (!captures.contains(stream)) return note("wait" + on(stream));
  captures[stream].spoiled = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  static std::list<CUevent_st> events;
  const Lock lock(mutex);
  *event = &events.emplace_back();
  return flags == CU_EVENT_DISABLE_TIMING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  const Lock lock(mutex);
  event->recorded_on = stream;
  return note("mark" + on(stream));
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  const Lock lock(mutex);
  if (flags != CU_EVENT_WAIT_DEFAULT) return CUDA_ERROR_INVALID_VALUE;
  if (event->recorded_on == nullptr) return CUDA_SUCCESS;
  return note("hold back work" + on(stream) + " until the mark" +
              on(std::exchange(event->recorded_on, nullptr)));
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const Lock lock(mutex);
  *status = !captures.contains(stream) ? CU_STREAM_CAPTURE_STATUS_NONE
            : captures[stream].spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                       : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* other) {
  std::swap(mode, *other);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode kind) {
  const Lock lock(mutex);
  if (kind != CU_STREAM_CAPTURE_MODE_THREAD_LOCAL || mode != CU_STREAM_CAPTURE_MODE_GLOBAL ||
      !captures.try_emplace(stream).second) {
    return CUDA_ERROR_ILLEGAL_STATE;
  }
  return note("begin" + on(stream));
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const Lock lock(mutex);
  const CUgraph_st captured = std::move(captures.extract(stream).mapped());
  *graph = captured.spoiled ? nullptr : new CUgraph_st(captured);
  driver.live_graphs += captured.spoiled ? 0 : 1;
  const CUresult status = note("end" + on(stream));
  return captured.spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : status;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph,
                                     unsigned long long /*flags*/) {
  const Lock lock(mutex);
  if (const CUresult status = note("instantiate")) return status;
  *instance = new CUgraphExec_st{*graph};
  ++driver.live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  const Lock lock(mutex);
  return queue("replay" + on(stream), stream, [=] {
    for (const auto& work : instance->work) work();
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  const Lock lock(mutex);
  delete graph;
  --driver.live_graphs;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  const Lock lock(mutex);
  delete instance;
  --driver.live_graphs;
  return mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : note("unguarded destruction");
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
