// The library that programs load. It uses only PyTorch's stable C functions, so it loads beside any
// release, and opens the core only beside the one that the core was built for.
//
// Nothing can throw out of dlopen. On failure it registers a `load_module` that says what is wrong.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <filesystem>
#include <stdexcept>
#include <string>

namespace {

std::string& problem() {
  static std::string text;
  return text;
}

void open_core() {
  const std::uint64_t version = aoti_torch_abi_version();
  const std::string running =
      std::to_string(version >> 56) + "." + std::to_string(version >> 48 & 0xff);
  if (running != OPBRIDGE_TORCH_VERSION) {
    problem() = "opbridge was built for PyTorch " OPBRIDGE_TORCH_VERSION ", but this is PyTorch " +
                running + ". Build opbridge against this PyTorch; kernel modules need no rebuild.";
    return;
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&open_core), &self);
  const auto core = std::filesystem::path(self.dli_fname).replace_filename("libopbridge_core.so");
  if (dlopen(core.c_str(), RTLD_NOW) == nullptr) {
    problem() = std::string("opbridge cannot load its core: ") + dlerror();
  }
}

__attribute__((constructor)) void start() {
  open_core();
  if (problem().empty()) return;
  TorchLibraryHandle library = nullptr;
  aoti_torch_library_init_fragment("opbridge", __FILE__, __LINE__, &library);
  aoti_torch_library_def(
      library, "load_module(str path, str namespace, Dict(str, str)? ops=None) -> Dict(str, str)");
  aoti_torch_library_impl(library, "load_module", [](StableIValue*, std::uint64_t, std::uint64_t) {
    throw std::runtime_error(problem());
  });
}

}  // namespace
