// A shared library of kernels, opened once and searched by name.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/foreign/tvm/tvm_cuda.h"
#include "kernels/loader/call.h"
#include "kernels/loader/manifest.h"
#include "kernels/loader/shared_library.h"

namespace opbridge {

/// Immutable, and safe to use from any thread.
class Module {
 public:
  /// Throws Error if `path` cannot be loaded or needs a newer ABI. While a module is alive, opening
  /// the same bytes again returns it; other bytes at the same path give a new one.
  static std::shared_ptr<const Module> open(const std::filesystem::path& path);
  /// `cuda` is the device code that TVM embedded in the library.
  static std::shared_ptr<const Module> open(std::unique_ptr<const LibraryImage> image,
                                            std::vector<TvmCudaCode> cuda = {});

  [[nodiscard]] const SharedLibrary& library() const { return library_; }
  [[nodiscard]] const std::string& name() const { return library_.image().name(); }
  [[nodiscard]] const std::optional<Manifest>& manifest() const { return manifest_; }
  [[nodiscard]] const std::vector<TvmCudaCode>& cuda_code() const { return imports_.code(); }

  /// By full, mangled name. Among builds for several CPU levels, the best that can run here.
  [[nodiscard]] std::optional<Kernel> find(std::string_view name) const;

  /// The names that `find` knows and that start with `prefix`, sorted.
  [[nodiscard]] std::vector<std::string> kernel_names(std::string_view prefix = {}) const;

 private:
  Module(std::unique_ptr<const LibraryImage> image, const Redirections& redirections,
         std::vector<TvmCudaCode> cuda);
  void add_manifest_kernels(const Manifest& manifest);

  TvmImports imports_;
  SharedLibrary library_;
  std::optional<Manifest> manifest_;
  std::map<std::string, Kernel, std::less<>> kernels_;
};

}  // namespace opbridge
