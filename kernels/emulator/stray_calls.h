// Calls to CUDA from a global's constructor, or from a thread that a host function has started.
// An exception there would end the process. So they do nothing, and the module's ops then fail.
#pragma once

#include <link.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "kernels/emulator/fault.h"

namespace opbridge::emulator {

/// `code` is any address in a module.
class StrayCalls {
 public:
  void note(const void* code, const char* deed) {
    const std::scoped_lock lock(mutex_);
    deeds_.try_emplace(module_of(code), deed);
  }

  void check(const void* code) {
    const std::scoped_lock lock(mutex_);
    const auto found = deeds_.empty() ? deeds_.end() : deeds_.find(module_of(code));
    if (found == deeds_.end()) return;
    stop("the module ", found->second, " outside a function that OPBRIDGE_EXPORT_CUDA exports, or ",
         "on another thread, which is not emulated. Do that within the function");
  }

 private:
  /// The path, new for each load, of the last library that begins before `code`. dladdr would wait
  /// for a library that is being loaded, whose constructors may be waiting for the device.
  static std::string module_of(const void* code) {
    struct Search {
      std::uintptr_t code;
      std::uintptr_t begin = 0;
      const char* path = "";
    } search{reinterpret_cast<std::uintptr_t>(code)};
    const auto consider = [](dl_phdr_info* library, std::size_t /*size*/, void* state) {
      auto& [code, begin, path] = *static_cast<Search*>(state);
      if (library->dlpi_addr > code || library->dlpi_addr < begin) return 0;
      begin = library->dlpi_addr;
      path = library->dlpi_name;
      return 0;
    };
    dl_iterate_phdr(consider, &search);
    return search.path;
  }

  std::mutex mutex_;
  std::map<std::string, const char*> deeds_;
};

}  // namespace opbridge::emulator
