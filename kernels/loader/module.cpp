#include "kernels/loader/module.h"

#include "kernels/base/cpu.h"
#include "kernels/base/error.h"
#include "kernels/base/fork_gate.h"
#include "kernels/foreign/ffi/ffi_abi.h"
#include "kernels/foreign/tvm/tvm_abi.h"
#include "kernels/loader/cpu_needs.h"
#include "kernels/loader/linked_libraries.h"

namespace opbridge {
namespace {

void check_processor(const LibraryImage& image) {
  const std::optional<std::string> reason = unmet_cpu_needs(image);
  if (!reason) return;
  if (image.has_file()) refuse(image.name(), ": ", *reason, ". Rebuild the module for it.");
  refuse(image.name(), ": a module in it cannot run here: ", *reason,
         ". Rebuild the module for this processor, and save the graph again.");
}

}  // namespace

std::shared_ptr<const Module> Module::open(const std::filesystem::path& path) {
  return open(LibraryImage::read(path));
}

std::shared_ptr<const Module> Module::open(std::unique_ptr<const LibraryImage> image,
                                           std::vector<TvmCudaCode> cuda) {
  const ForkGate one_at_a_time;
  check_linked_libraries(*image);
  static std::vector<std::weak_ptr<const Module>> known;
  std::erase_if(known, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : known) {
    auto module = weak.lock();
    if (module && module->library_.image().pieces() == image->pieces() &&
        module->cuda_code() == cuda) {
      return module;
    }
  }
  check_processor(*image);
  const bool is_ffi = is_ffi_module(image->elf());
  const Redirections redirections = is_ffi ? ffi_redirections(*image)
                                    : image->elf().exports.contains("opbridge_manifest")
                                        ? Redirections{}
                                        : tvm_redirections(*image);
  std::shared_ptr<const Module> module(new Module(std::move(image), redirections, std::move(cuda)));
  known.emplace_back(module);
  // tvm-ffi keeps what a module's constructors registered, so such code can never be unloaded.
  static auto& pinned = *new std::vector<std::shared_ptr<const Module>>;
  if (is_ffi) pinned.push_back(module);
  return module;
}

Module::Module(std::unique_ptr<const LibraryImage> image, const Redirections& redirections,
               std::vector<TvmCudaCode> cuda)
    : imports_(std::move(cuda), image->name()), library_(std::move(image), redirections) {
  if (is_ffi_module(library_.image().elf())) {
    provide_tvm_services(library_, imports_);
    kernels_ = ffi_kernels(library_);
    return;
  }
  void* describe = library_.symbol("opbridge_manifest");
  for (const auto& [symbol, facts] : library_.image().elf().exports) {
    if (!facts.is_function || symbol == "opbridge_manifest" || symbol == "opbridge_entry") continue;
    kernels_[symbol] = {reinterpret_cast<OpbridgeKernel>(library_.symbol(symbol)),
                        describe != nullptr};
  }
  if (describe != nullptr) {
    const char* text = reinterpret_cast<decltype(&opbridge_manifest)>(describe)();
    add_manifest_kernels(manifest_.emplace(parse_manifest(text == nullptr ? "" : text, name())));
  } else {
    provide_tvm_services(library_, imports_);
  }
}

void Module::add_manifest_kernels(const Manifest& manifest) {
  const auto entry = reinterpret_cast<decltype(&opbridge_entry)>(library_.symbol("opbridge_entry"));
  std::map<std::string, int> best_level;
  for (const Manifest::Variant& variant : manifest.variants) {
    const OpbridgeKernel kernel = entry == nullptr ? nullptr : entry(variant.entry);
    if (kernel == nullptr) {
      refuse(name(), ": its manifest lists ", variant.symbol, ", but opbridge_entry(",
             variant.entry, ") does not give it.");
    }
    int& best = best_level[variant.symbol];
    if (variant.cpu_level > cpu_level() || variant.cpu_level <= best) continue;
    best = variant.cpu_level;
    kernels_[variant.symbol] = {kernel, true};
  }
  for (const Manifest::Variant& variant : manifest.variants) {
    if (best_level[variant.symbol] != 0) continue;
    refuse(name(), ": ", variant.symbol, " needs x86-64-v", variant.cpu_level,
           ", but this processor is x86-64-v", cpu_level(), ". Rebuild the module for it.");
  }
}

std::optional<Kernel> Module::find(std::string_view name) const {
  const auto found = kernels_.find(name);
  if (found == kernels_.end()) return std::nullopt;
  return found->second;
}

std::vector<std::string> Module::kernel_names(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto at = kernels_.lower_bound(prefix); at != kernels_.end(); ++at) {
    if (!at->first.starts_with(prefix)) break;
    names.push_back(at->first);
  }
  return names;
}

}  // namespace opbridge
