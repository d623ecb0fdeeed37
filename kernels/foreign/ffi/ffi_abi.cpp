#include "kernels/foreign/ffi/ffi_abi.h"

#include <dlfcn.h>

#include <mutex>

#include "kernels/base/error.h"
#include "kernels/base/text.h"
#include "kernels/foreign/ffi/ffi_runtime.h"
#include "kernels/foreign/tvm/tvm_abi.h"
#include "kernels/foreign/tvm/tvm_parallel.h"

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
  const std::string message = concat("it calls ", in_quotes(name),
                                     ", which is not registered with tvm-ffi. First import the "
                                     "package that registers it, such as tvm.");
  ffi::runtime().raise("LookupError", message.c_str());
  return -1;
}

/// tvm-ffi keeps an error on the thread that raised it, so each task hands its own to the call.
template <auto launch>
int launch_reporting(TvmTask task, void* data, int task_count) noexcept {
  std::pair job(task, data);
  const TvmTask run = [](int at, TvmTaskGroup* group, void* erased) {
    const auto& [body, closure] = *static_cast<decltype(job)*>(erased);
    const int status = body(at, group, closure);
    if (status != 0) KernelCall::current()->report(ffi::take_error());
    return status;
  };
  return launch(run, &job, task_count);
}

/// Our function for a name that a module needs, or null if that is left to libtvm_ffi.
void* ffi_service(const ElfInfo& elf, std::string_view name) {
  if (name == "TVMFFIFunctionSetGlobal") return reinterpret_cast<void*>(replace_global);
  if (name == "TVMFFIFunctionSetGlobalFromMethodInfo")
    return reinterpret_cast<void*>(replace_global_method);
  // Up to TVM 0.25 the look-up has its classic name, but its result goes to TVMFFIFunctionCall.
  if (name == "TVMFFIEnvModLookupFromImports" || name == "TVMBackendGetFuncFromEnv")
    return reinterpret_cast<void*>(find_import);
  if (name == "TVMBackendParallelLaunch") {
    return reinterpret_cast<void*>(tvm_uses_barrier(elf) ? launch_reporting<tvm_launch_together>
                                                         : launch_reporting<tvm_launch>);
  }
  return name.starts_with("TVMBackend") || name.starts_with("__gnu_") ? tvm_service(name) : nullptr;
}

/// LLVM's output calls a service through a variable, which has its name after two underscores.
bool is_service_variable(std::string_view name, const ElfSymbol& symbol) {
  return name.starts_with("__TVM") && !symbol.is_function && symbol.size == sizeof(void*);
}

void* value_for_variable(const ElfInfo& elf, const std::string& variable) {
  const std::string name = variable.substr(2);
  void* ours = ffi_service(elf, name);
  return ours != nullptr ? ours : dlsym(ffi::runtime().handle, name.c_str());
}

bool exports_prefix(const ElfInfo& elf, std::string_view prefix) {
  const auto first = elf.exports.lower_bound(prefix);
  return first != elf.exports.end() && first->first.starts_with(prefix);
}

/// TVM 0.21 used a draft of tvm-ffi, with other layouts and without the prefix on its functions.
bool is_from_tvm_0_21(const ElfInfo& elf) {
  return elf.exports.contains("__tvm_ffi_library_ctx") ||
         (exports_prefix(elf, "__TVMFFI") && !exports_prefix(elf, kExportPrefix));
}

void check_kind(const LibraryImage& image) {
  if (is_from_tvm_0_21(image.elf())) {
    refuse(image.name(), ": it was built by TVM 0.21, whose ABI no other release shares. Build it ",
           "with TVM 0.22 or later.");
  }
  if (image.elf().exports.contains("__tvm_ffi__library_bin")) {
    refuse(image.name(), ": it embeds device code or a Relax program, which needs TVM's own ",
           "runtime. Export plain kernels for the llvm target, or use TVM 0.19.");
  }
}

/// A variable that stayed null would crash the first kernel to call it.
void check_variables(const LibraryImage& image) {
  for (const auto& [name, symbol] : image.elf().exports) {
    if (!is_service_variable(name, symbol) || value_for_variable(image.elf(), name) != nullptr)
      continue;
    refuse(image.name(), ": it needs ", name.substr(2), ", which neither opbridge nor ",
           "libtvm_ffi.so has. Upgrade apache-tvm-ffi and opbridge.");
  }
}

}  // namespace

const ffi::Runtime& ffi::runtime() { return runtime_loader.runtime; }

bool is_ffi_module(const ElfInfo& elf) {
  return exports_prefix(elf, kExportPrefix) || is_from_tvm_0_21(elf);
}

void set_ffi_folder(const std::filesystem::path& folder) {
  const std::scoped_lock lock(runtime_loader.mutex);
  runtime_loader.folder = folder;
}

Redirections ffi_redirections(const LibraryImage& image) {
  check_kind(image);
  runtime_loader.load(image.name());
  check_variables(image);
  Redirections redirections;
  for (const ElfNeed& symbol : image.elf().imports) {
    if (const void* service = ffi_service(image.elf(), symbol.name))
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
    } else if (is_service_variable(name, symbol)) {
      *static_cast<void**>(library.symbol(name)) = value_for_variable(library.image().elf(), name);
    }
  }
  return kernels;
}

}  // namespace opbridge
