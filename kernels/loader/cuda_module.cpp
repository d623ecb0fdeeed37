#include "kernels/loader/cuda_module.h"

#include "kernels/base/error.h"

namespace opbridge {

CudaModule& CudaModule::of(std::string_view image) {
  static std::mutex mutex;
  // Never destroyed: threads may outlive main.
  static auto& known = *new std::map<std::string, CudaModule, std::less<>>;
  const std::scoped_lock lock(mutex);
  auto found = known.find(image);
  if (found == known.end()) {
    found = known.try_emplace(std::string(image)).first;
    found->second.image_ = found->first.c_str();  // PTX must end in a null.
  }
  return found->second;
}

CudaModule::Function& CudaModule::function(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  return functions_.try_emplace(name, *this, name).first->second;
}

void* CudaModule::handle_on(const CudaStream& stream) {
  if (const auto found = handles_.find(stream.device()); found != handles_.end()) {
    return found->second;
  }
  void* handle = nullptr;
  try {
    cuda_driver().load_module(&handle, image_);
  } catch (const Error& error) {
    refuse(error.what(), ". Build the model for this GPU, which is sm_",
           compute_capability(stream.device()), ", with a toolkit no newer than the driver");
  }
  return handles_[stream.device()] = handle;
}

void CudaModule::clear_word(const CudaStream& stream, const char* name) {
  void* address = nullptr;
  std::size_t bytes = 0;
  {
    const std::scoped_lock lock(mutex_);
    if (clearing_streams_.try_emplace(stream.device(), stream.handle()).first->second !=
        stream.handle()) {
      refuse("its kernels share the global ", name, ", so they must always run on one stream");
    }
    const OutsideCapture outside;
    cuda_driver().get_global(&address, &bytes, handle_on(stream), name);
  }
  if (bytes != sizeof(std::uint32_t)) refuse(name, " has ", bytes, " bytes, not 4");
  cuda_driver().fill_words(address, 0, 1, stream.handle());
}

void CudaModule::Function::prepare(const CudaStream& stream, OnDevice& state,
                                   std::uint32_t shared_bytes) {
  const std::scoped_lock lock(module_.mutex_);
  const OutsideCapture outside;
  void* handle = state.handle;
  if (handle == nullptr) {
    cuda_driver().get_function(&handle, module_.handle_on(stream), name_.c_str());
    state.handle = handle;
  }
  // The default limit is 48 KiB less the kernel's static share, so any amount may need a raise.
  if (shared_bytes <= state.shared_limit) return;
  cuda_driver().set_function_attribute(handle, CudaDriver::kMaxDynamicSharedBytes,
                                       static_cast<int>(shared_bytes));
  state.shared_limit = shared_bytes;
}

CudaModule::Function::OnDevice& CudaModule::Function::state_on(const CudaStream& stream) {
  if (stream.device() >= kMostDevices) refuse("opbridge can use the first 64 GPUs only");
  return devices_[static_cast<std::size_t>(stream.device())];
}

bool CudaModule::Function::loads(const CudaStream& stream) {
  try {
    prepare(stream, state_on(stream), 0);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void CudaModule::Function::launch(const CudaStream& stream, const CudaGrid& grid,
                                  void** arguments) {
  OnDevice& state = state_on(stream);
  if (state.handle == nullptr || grid.shared_bytes > state.shared_limit) {
    prepare(stream, state, grid.shared_bytes);
  }
  cuda_driver().launch(state.handle, grid.blocks[0], grid.blocks[1], grid.blocks[2],
                       grid.threads[0], grid.threads[1], grid.threads[2], grid.shared_bytes,
                       stream.handle(), arguments, nullptr);
}

}  // namespace opbridge
