#include "kernels/loader/ffi_abi.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>

#include "kernels/base/error.h"
#include "kernels/loader/ffi_runtime.h"
#include "kernels/loader/tvm_abi.h"

namespace opbridge {
namespace {

constexpr std::string_view kExportPrefix = "__tvm_ffi_";

struct RuntimeLoader {
  std::mutex mutex;
  std::filesystem::path folder;
  ffi::Runtime runtime{};

  void load(const std::string& module) {
    constexpr const char* kName = "libtvm_ffi.so";
    const std::scoped_lock lock(mutex);
    if (runtime.handle != nullptr) return;
    // Global, since modules that TVM compiles do not name the library that they need.
    ffi::Runtime found{dlopen(kName, RTLD_NOW | RTLD_GLOBAL | RTLD_NOLOAD)};
    if (found.handle == nullptr && !folder.empty())
      found.handle = dlopen((folder / kName).c_str(), RTLD_NOW | RTLD_GLOBAL);
    if (found.handle == nullptr) found.handle = dlopen(kName, RTLD_NOW | RTLD_GLOBAL);
    if (found.handle == nullptr) {
      refuse(module, ": it is a tvm-ffi module, which needs ", kName,
             ". Run `pip install apache-tvm-ffi`.");
    }
    const auto bind = [&]<class Pointer>(Pointer& function, const char* name) {
      function = reinterpret_cast<Pointer>(dlsym(found.handle, name));
      if (function == nullptr)
        refuse(module, ": ", kName, " lacks ", name, ". Upgrade apache-tvm-ffi.");
    };
    bind(found.release, "TVMFFIObjectDecRef");
    bind(found.take_error, "TVMFFIErrorMoveFromRaised");
    bind(found.raise, "TVMFFIErrorSetRaisedFromCStr");
    bind(found.make_tensor, "TVMFFITensorFromDLPackVersioned");
    bind(found.set_stream, "TVMFFIEnvSetStream");
    bind(found.set_allocator, "TVMFFIEnvSetDLPackManagedTensorAllocator");
    bind(found.get_global, "TVMFFIFunctionGetGlobal");
    bind(found.set_global, "TVMFFIFunctionSetGlobal");
    bind(found.set_global_method, "TVMFFIFunctionSetGlobalFromMethodInfo");
    runtime = found;
  }
} runtime_loader;

// A rebuilt module registers its global functions again, and a refusal would end the process.
int replace_global(const ffi::Bytes* name, void* function, int /*may_replace*/) {
  return ffi::runtime().set_global(name, function, 1);
}

int replace_global_method(const void* method, int /*may_replace*/) {
  return ffi::runtime().set_global_method(method, 1);
}

/// Modules have no imports here, so only global functions are found. Callers keep them for ever.
int find_import(void* /*module*/, const char* name, void** function) noexcept {
  const ffi::Bytes bytes{name, std::string_view(name).size()};
  if (ffi::runtime().get_global(&bytes, function) == 0 && *function != nullptr) return 0;
  ffi::runtime().raise(
      "LookupError",
      concat("it calls '", name, "', which is not registered with tvm-ffi. Import tvm first.")
          .c_str());
  return -1;
}

void* ffi_service(std::string_view name) {
  if (name == "TVMFFIFunctionSetGlobal") return reinterpret_cast<void*>(replace_global);
  if (name == "TVMFFIFunctionSetGlobalFromMethodInfo")
    return reinterpret_cast<void*>(replace_global_method);
  if (name == "TVMFFIEnvModLookupFromImports") return reinterpret_cast<void*>(find_import);
  return name.starts_with("TVMBackend") ? tvm_service(name) : nullptr;
}

}  // namespace

const ffi::Runtime& ffi::runtime() { return runtime_loader.runtime; }

bool is_ffi_module(const ElfInfo& elf) {
  const auto first = elf.exports.lower_bound(kExportPrefix);
  return first != elf.exports.end() && first->first.starts_with(kExportPrefix);
}

void set_ffi_folder(const std::filesystem::path& folder) {
  const std::scoped_lock lock(runtime_loader.mutex);
  runtime_loader.folder = folder;
}

Redirections ffi_redirections(const LibraryImage& image) {
  if (image.elf().exports.contains("__tvm_ffi__library_bin")) {
    refuse(image.name(), ": it embeds device code or a Relax program, which needs TVM's own ",
           "runtime. Export plain kernels for the llvm target, or use TVM 0.19.");
  }
  runtime_loader.load(image.name());
  Redirections redirections;
  for (const ElfNeed& symbol : image.elf().imports) {
    if (const void* service = ffi_service(symbol.name))
      redirections.imports.push_back({symbol, service});
  }
  return redirections;
}

std::map<std::string, Kernel, std::less<>> ffi_kernels(const SharedLibrary& library) {
  std::map<std::string, Kernel, std::less<>> kernels;
  for (const auto& [name, symbol] : library.image().elf().exports) {
    if (symbol.is_function && name.starts_with(kExportPrefix)) {
      kernels[name.substr(kExportPrefix.size())] = {ffi::call_function, false,
                                                    library.symbol(name)};
    } else if (!symbol.is_function && name.starts_with("__TVMFFI") &&
               symbol.size == sizeof(void*)) {
      void* ours = ffi_service(name.substr(2));
      *static_cast<void**>(library.symbol(name)) =
          ours != nullptr ? ours : dlsym(ffi::runtime().handle, name.c_str() + 2);
    }
  }
  return kernels;
}

}  // namespace opbridge
