#include "kernels/builder/compile_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <optional>
#include <set>

#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/base/file.h"
#include "kernels/builder/process.h"
#include "kernels/builder/toolchain.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

/// Holds an entry against other threads and processes. It is released by hand because a child
/// forked meanwhile shares the descriptor.
class EntryLock {
 public:
  explicit EntryLock(const fs::path& path)
      : file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), path.string()) {
    set(F_WRLCK);
  }
  EntryLock(const EntryLock&) = delete;
  EntryLock& operator=(const EntryLock&) = delete;
  ~EntryLock() { set(F_UNLCK); }

 private:
  void set(short type) const {
    struct flock lock{};
    lock.l_type = type;
    while (fcntl(file_.descriptor(), F_OFD_SETLKW, &lock) != 0 && errno == EINTR) {
    }
  }

  File file_;
};

/// A folder that no other build uses, not even the orphaned compiler of a killed one.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent) {
    std::string name = (parent / "build-XXXXXX").string();
    if (mkdtemp(name.data()) == nullptr) {
      throw fs::filesystem_error("mkdtemp", parent, {errno, std::generic_category()});
    }
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path operator/(const std::string& name) const { return path_ / name; }

 private:
  fs::path path_;
};

/// The paths in a Makefile rule, as compilers write it for -MMD with the target "x".
std::vector<std::string> rule_inputs(const std::string& rule) {
  std::vector<std::string> paths(1);
  for (std::size_t at = rule.find(':') + 1; at < rule.size(); ++at) {
    const char next = at + 1 < rule.size() ? rule[at + 1] : '\0';
    if ((rule[at] == '\\' && (next == ' ' || next == '#')) || (rule[at] == '$' && next == '$')) {
      paths.back() += rule[++at];
    } else if (rule[at] == ' ' || rule[at] == '\n' || (rule[at] == '\\' && next == '\n')) {
      paths.emplace_back();
    } else {
      paths.back() += rule[at];
    }
  }
  std::erase(paths, "");
  return paths;
}

std::string key_of(const BuildRequest& request) {
  std::ostringstream key;
  const auto add = [&](const Command& command) {
    for (const std::string& word : command) {
      key << word << '\0';
      // Covers the compiler, and any library that is named by its path.
      std::error_code not_a_file;
      const std::uintmax_t size = fs::file_size(word, not_a_file);
      if (!not_a_file) key << size << '@' << fs::last_write_time(word).time_since_epoch().count();
    }
  };
  for (const fs::path& source : request.sources) {
    add(compile_command(request, source));
    key << fs::absolute(source).string() << '\0' << digest_of(read_file(source));
  }
  add(link_command(request, {}, ""));
  if (request.has_relative_flags &&
      !(request.flags.empty() && request.cuda_flags.empty() && request.link_flags.empty())) {
    key << fs::current_path().string();
  }
  for (const char* variable : {"CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "LIBRARY_PATH"}) {
    if (const char* value = std::getenv(variable)) key << variable << '=' << value << '\0';
  }
  return digest_of(key.str());
}

// An index is NUL-terminated words: the module's digest, then each input's digest and path.
std::optional<fs::path> current_module(const fs::path& entry) {
  if (!fs::exists(entry / "index")) return std::nullopt;
  std::istringstream index(read_file(entry / "index"));
  const auto matches = [](const fs::path& path, const std::string& digest) {
    return fs::is_regular_file(path) && digest_of(read_file(path)) == digest;
  };
  std::string digest;
  std::getline(index, digest, '\0');
  fs::path module = entry / (digest + ".so");
  if (!matches(module, digest)) return std::nullopt;
  for (std::string path; std::getline(index, digest, '\0') && std::getline(index, path, '\0');) {
    if (!matches(path, digest)) return std::nullopt;
  }
  return module;
}

void run(const Command& command, const std::string& subject) {
  const ProcessResult result = run_process(command);
  if (!result.succeeded) {
    refuse(subject, ": the build failed.\n", result.output,
           "The command was: ", join(command, " "));
  }
}

void compile_sources(const BuildRequest& request, const std::vector<std::string>& objects) {
  run_on_all_cores(objects.size(), [&](std::size_t index) {
    const fs::path& source = request.sources[index];
    Command command = compile_command(request, source);
    command.insert(command.end(), {"-MMD", "-MT", "x", "-MF", objects[index] + ".d", "-c",
                                   fs::absolute(source).string(), "-o", objects[index]});
    run(command, source.string());
  });
}

fs::path build_entry(const BuildRequest& request, const fs::path& entry) {
  for (const fs::directory_entry& item : fs::directory_iterator(entry)) {
    std::error_code still_in_use;
    if (item.is_directory()) fs::remove_all(item, still_in_use);  // A killed build left it.
  }
  const ScratchFolder scratch(entry);
  const File index(open((scratch / "index").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600),
                   (scratch / "index").string());
  const fs::file_time_type started = fs::last_write_time(scratch / "index");

  std::vector<std::string> objects;
  for (std::size_t at = 0; at < request.sources.size(); ++at) {
    objects.push_back(scratch / concat(at, ".o"));
  }
  compile_sources(request, objects);
  run(link_command(request, objects, scratch / "module.so"), request.sources.front().string());
  const std::string digest = digest_of(read_file(scratch / "module.so"));
  fs::path module = entry / (digest + ".so");
  fs::rename(scratch / "module.so", module);

  std::set<fs::path> inputs;
  for (const std::string& object : objects) {
    for (const std::string& path : rule_inputs(read_file(object + ".d"))) {
      inputs.insert(fs::absolute(path));
    }
  }
  index.write(digest + '\0');
  for (const fs::path& input : inputs) {
    // The compiler may have read other text than is there now, so the result is not recorded.
    if (!fs::exists(input)) return module;
    const std::string text = read_file(input);
    const fs::file_time_type written = fs::last_write_time(input);
    if (written > started && written <= fs::file_time_type::clock::now()) return module;
    index.write(digest_of(text) + '\0' + input.string() + '\0');
  }
  fs::rename(scratch / "index", entry / "index");
  return module;
}

[[noreturn]] void refuse_cache(const fs::path& path, const fs::filesystem_error& error) {
  refuse(path.string(), ": cannot use the compile cache: ", error.code().message(),
         ". Set OPBRIDGE_CACHE_DIR to a folder that you can write.");
}

}  // namespace

fs::path cache_folder() {
  for (const auto& [variable, below] : {std::pair{"OPBRIDGE_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "opbridge"},
                                        {"HOME", ".cache/opbridge"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::absolute(value) / below;
  }
  refuse("there is no folder for the compile cache. Set OPBRIDGE_CACHE_DIR.");
}

fs::path cached_source(const std::string& text) {
  fs::path path = cache_folder() / "sources" / (digest_of(text) + ".cpp");
  try {
    if (fs::exists(path) && read_file(path) == text) return path;
    fs::create_directories(path.parent_path());
  } catch (const fs::filesystem_error& error) {
    refuse_cache(path, error);
  }
  replace_file(path, std::array<std::string_view, 1>{text});
  return path;
}

// The file is the digest of its key and content, and then the content.
std::string cached_bytes(const std::string& key, const std::function<std::string()>& make) {
  const fs::path path = cache_folder() / "images" / digest_of(key);
  try {
    const std::string stored = fs::exists(path) ? read_file(path) : "";
    const std::size_t start = std::min(stored.size(), path.filename().string().size());
    std::string bytes = stored.substr(start);
    if (stored.starts_with(digest_of(key + bytes))) return bytes;
    fs::create_directories(path.parent_path());
  } catch (const fs::filesystem_error& error) {
    refuse_cache(path, error);
  }
  std::string bytes = make();
  const std::string digest = digest_of(key + bytes);
  replace_file(path, std::array<std::string_view, 2>{digest, bytes});
  return bytes;
}

fs::path build_module(const BuildRequest& request) {
  if (request.sources.empty()) refuse("there is nothing to build. Give at least one source file.");
  const fs::path entry = cache_folder() / key_of(request);
  try {
    if (auto module = current_module(entry)) return *module;
    fs::create_directories(entry);
    const EntryLock lock(entry / "lock");
    if (auto module = current_module(entry)) return *module;
    return build_entry(request, entry);
  } catch (const fs::filesystem_error& error) {
    refuse_cache(entry, error);
  }
}

}  // namespace opbridge
