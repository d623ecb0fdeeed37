#include "kernels/loader/linked_libraries.h"

#include <dlfcn.h>

#include <map>
#include <ranges>

#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/loader/library_copy.h"

namespace opbridge {
namespace {

std::optional<std::filesystem::path> find_in_own_path(const LibraryImage& image,
                                                      const std::string& library) {
  for (const auto part : std::views::split(image.elf().search_path, ':')) {
    const std::filesystem::path folder = with_origin({part.begin(), part.end()}, image.folder());
    std::error_code absent;
    if (is_regular_file(folder / library, absent)) return folder / library;
  }
  return std::nullopt;
}

bool is_loaded(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (handle != nullptr) dlclose(handle);
  return handle != nullptr;
}

std::uint64_t checksum_of(const std::filesystem::path& path) {
  Xxh64 hash;
  Source::open(path).for_each_chunk([&](std::string_view chunk) { hash.add(chunk); });
  return hash.value();
}

}  // namespace

void check_linked_libraries(const LibraryImage& image) {
  static std::map<std::string, std::uint64_t> brought;
  for (const ElfNeed& library : image.elf().libraries) {
    const auto path = find_in_own_path(image, library.name);
    if (!path) continue;
    if (!is_loaded(library.name)) {
      brought[library.name] = checksum_of(*path);
    } else if (brought.contains(library.name) && brought[library.name] != checksum_of(*path)) {
      refuse(image.name(), ": it needs ", path->string(), ", but this process has already loaded ",
             "another library named ", library.name, ", which would run in its place. Link the ",
             "library statically, rename it, or start a new process.");
    }
  }
}

}  // namespace opbridge
