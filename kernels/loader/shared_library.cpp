#include "kernels/loader/shared_library.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "kernels/base/error.h"
#include "kernels/base/fork_gate.h"
#include "kernels/loader/library_copy.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

/// How many libraries may keep a descriptor for a debugger's sake.
constexpr int kMostDebugged = 16;
std::atomic<int> debugged_count = 0;

/// A path to an open file that this process has not used. The dynamic linker matches libraries and
/// folders by name first, and a descriptor's number is used again. It names the process by id so
/// that a debugger, for which "self" is another process, can follow it too.
std::string fresh_path(const File& file) {
  static std::atomic<std::uint64_t> counter = 1;
  std::string path = fs::canonical("/proc/self") / "fd";
  for (std::uint64_t bits = counter++; bits != 0; bits >>= 1) path += bits & 1 ? "/." : "//.";
  return path + "/" + std::to_string(file.descriptor());
}

}  // namespace

SharedLibrary::SharedLibrary(std::unique_ptr<const LibraryImage> image,
                             const Redirections& redirections)
    : image_(std::move(image)) {
  const ForkGate gate;
  const ElfInfo& elf = image_->elf();
  File plain = std::move(*image_->file_);
  if (redirections.imports.empty() && redirections.dropped_libraries.empty() &&
      elf.origin_paths.empty() && elf.unique_variables.empty()) {
    load(std::move(plain));
    return;
  }
  // g++ makes inline variables, and the statics of templates and inline functions, unique in the
  // process, so a rebuilt module would get those of its first build. Only those that a library it
  // links also defines are meant to be shared.
  const Handle linked = elf.unique_variables.empty() ? Handle() : load_linked(redirections);
  LibraryCopy copy = adapted_copy(redirections);
  for (const ElfNeed& variable : elf.unique_variables) {
    if (!linked || dlsym(linked.get(), variable.name.c_str()) == nullptr) copy.unshare(variable);
  }
  load(std::move(copy).take());
}

SharedLibrary::~SharedLibrary() {
  if (debugged_) --debugged_count;
}

void SharedLibrary::Unload::operator()(void* handle) const {
  const ForkGate gate;
  dlclose(handle);
}

LibraryCopy SharedLibrary::adapted_copy(const Redirections& redirections) {
  LibraryCopy copy(*image_);
  copy.redirect(redirections);
  if (image_->elf().origin_paths.empty() || !image_->has_file()) return copy;
  const std::string folder = image_->folder_;
  if (!origin_ && folder.find_first_of(":$") != std::string::npos) {
    origin_.emplace(open(folder.c_str(), O_PATH | O_CLOEXEC), folder);
  }
  copy.set_origin(origin_ ? fresh_path(*origin_) : folder);
  return copy;
}

SharedLibrary::Handle SharedLibrary::load_linked(const Redirections& redirections) {
  LibraryCopy copy = adapted_copy(redirections);
  copy.hollow_out();
  const File file = std::move(copy).take();
  return Handle(dlopen(fresh_path(file).c_str(), RTLD_NOW | RTLD_LOCAL));
}

void SharedLibrary::load(File file) {
  const std::string path = fresh_path(file);
  handle_.reset(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!handle_) {
    std::string_view reason = dlerror();
    if (reason.starts_with(path + ": ")) reason.remove_prefix(path.size() + 2);
    refuse(image_->name(), ": cannot load it: ", reason, ".\n  Link the module against what it ",
           "needs, and put those libraries on the search path.");
  }
  if (image_->elf().section(".debug_info") == nullptr || debugged_count >= kMostDebugged) return;
  debugged_.emplace(std::move(file));
  ++debugged_count;
}

void* SharedLibrary::symbol(std::string_view name) const {
  const auto& exports = image_->elf().exports;
  const auto found = exports.find(name);
  return found == exports.end() ? nullptr : dlsym(handle_.get(), found->first.c_str());
}

}  // namespace opbridge
