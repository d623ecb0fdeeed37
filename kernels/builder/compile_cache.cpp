#include "kernels/builder/compile_cache.h"

#include <fcntl.h>

#include <array>
#include <csignal>
#include <cstring>
#include <set>

#include "kernels/base/digest.h"
#include "kernels/base/draft.h"
#include "kernels/base/error.h"
#include "kernels/builder/build_inputs.h"
#include "kernels/builder/build_key.h"
#include "kernels/builder/cache_folder.h"
#include "kernels/builder/cuda_syntax.h"
#include "kernels/builder/entry_lock.h"
#include "kernels/builder/process.h"
#include "kernels/builder/toolchain.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestSize = 32;

/// `content`, after a digest that shows any damage to it.
std::string sealed(const std::string& key, const std::string& content) {
  return digest_of(key + content) + content;
}

/// Empty if the file is absent, unreadable or damaged.
std::optional<std::string> read_sealed(const std::string& key, const fs::path& path) {
  try {
    const std::string stored = read_file(path);
    std::string content = stored.substr(std::min(stored.size(), kDigestSize));
    if (stored.starts_with(digest_of(key + content))) return content;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it is a miss like any other.
  }
  return std::nullopt;
}

// An index is the module's digest, and then the record of its inputs.
std::optional<Source> current_module(const fs::path& entry) {
  const std::optional<std::string> index = read_sealed(entry.filename(), entry / "index");
  if (!index || !inputs_are_unchanged(std::string_view(*index).substr(kDigestSize))) {
    return std::nullopt;
  }
  const std::string digest = index->substr(0, kDigestSize);
  try {
    Source module = Source::open(entry / (digest + ".so"));
    if (digest_of(module.read_all()) != digest) return std::nullopt;
    CacheFolder::mark_used(entry);
    return module;
  } catch (const Error&) {
    return std::nullopt;
  }
}

constexpr const char* kEmulationHint =
    "With emulate=True, a header or a name of CUDA's that cannot be found is not emulated.\n";

void run_compiler(const Command& command, const std::string& subject, const char* hint = "") {
  const ProcessResult result = run_process(command);
  if (result.succeeded) return;
  std::string cause;
  if (result.signal != 0) {
    cause =
        concat(" The compiler was killed by signal ", result.signal, " (", strsignal(result.signal),
               ").", result.signal == SIGKILL ? " The system may have run out of memory." : "");
  }
  refuse(subject, ": the build failed.", cause, "\n", result.output, hint,
         "The command was: ", join(command, " "));
}

/// A folder that no other build uses, not even the orphaned compiler of a killed one.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& entry) : path_(draft_in(entry)) {
    // Until it holds this, another process may remove the entry's folder.
    std::error_code failed;
    for (int tries = 0; tries < 10; ++tries) {
      if (fs::create_directories(path_, failed)) return;
    }
    throw fs::filesystem_error("mkdir", path_, failed);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path operator/(const std::string& name) const { return path_ / name; }

  void write(const std::string& name, const std::string& text) const {
    const fs::path path = path_ / name;
    File(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666), path).write(text);
  }

 private:
  fs::path path_;
};

class Build {
 public:
  Build(const BuildRequest& request, const CacheFolder& cache, const fs::path& entry)
      : request_(request),
        cache_(cache),
        entry_(entry),
        scratch_(entry),
        sources_(request.sources) {
    scratch_.write("start", "");
    if (!request.generated) return;
    for (const std::string& text : request.generated->files) add_source(text, ".cpp");
    for (const std::string& text : request.generated->cuda_files) add_source(text, ".cu");
  }

  Source run() {
    for (std::size_t at = 0; at < sources_.size(); ++at) {
      objects_.push_back(scratch_ / concat(at, ".o"));
    }
    run_on_all_cores(sources_.size(), [&](std::size_t at) { compile(sources_[at], objects_[at]); });
    run_compiler(link_command(request_, objects_, scratch_ / "module"), sources_.front());
    const std::string digest = digest_of(read_file(scratch_ / "module"));
    const fs::path path = entry_ / (digest + ".so");
    Source module(File(open((scratch_ / "module").c_str(), O_RDONLY | O_CLOEXEC), path));
    if (const std::optional<std::string> inputs = record()) {
      scratch_.write("index", sealed(entry_.filename(), digest + *inputs));
      publish(path);
    }
    return module;
  }

 private:
  void add_source(const std::string& text, const char* extension) {
    const std::string name = concat(digest_of(text), extension);
    scratch_.write(name, text);
    sources_.push_back(scratch_ / name);
  }

  void compile(const fs::path& source, const std::string& object) const {
    Command command = compile_command(request_, source);
    std::erase(command, "-MMD");  // It would leave the system's headers out of the list.
    command.insert(command.end(),
                   {"-MD", "-MT", "x", "-MF", object + ".d", fs::absolute(source).string()});
    if (request_.emulates && is_cuda(source)) command = preprocess(command, source, object + ".ii");
    command.insert(command.end(), {"-c", "-o", object});
    run_compiler(command, source, request_.emulates ? kEmulationHint : "");
  }

  /// Macros and headers may hold CUDA's syntax too. Gives the command that compiles the result.
  [[nodiscard]] Command preprocess(Command command, const fs::path& source,
                                   const fs::path& output) const {
    command.insert(command.end(), {"-E", "-o", output});
    run_compiler(command, source, kEmulationHint);
    const std::string name = concat("plain", output.filename().string());
    scratch_.write(name, without_cuda_syntax(read_file(output)));
    command = compile_command(request_, source);
    command.insert(command.end(), {"-x", "c++-cpp-output", scratch_ / name});
    return command;
  }

  [[nodiscard]] std::optional<std::string> record() const {
    std::set<fs::path> files;
    std::set<fs::path> folders;
    for (std::size_t at = 0; at < sources_.size(); ++at) {
      for (const fs::path& file : rule_inputs(read_file(objects_[at] + ".d"))) {
        if (!is_draft(file.parent_path())) files.insert(file);
      }
      folders.merge(header_folders(compile_command(request_, sources_[at])));
    }
    return record_inputs(files, std::move(folders), scratch_ / "start");
  }

  void publish(const fs::path& module) const {
    std::error_code ignored;
    for (const fs::path& old : list_folder(entry_)) {
      const bool is_outdated = old.extension() == ".so" && old != module;
      const bool is_in_the_way = !is_draft(old) && fs::is_directory(old, ignored);
      if (is_outdated || is_in_the_way) fs::remove_all(old, ignored);
    }
    fs::rename(scratch_ / "module", module);
    fs::rename(scratch_ / "index", entry_ / "index");
    if (request_.generated) keep_sources();
  }

  void keep_sources() const {
    const fs::path folder = cache_.path() / "sources";
    std::error_code not_kept;
    fs::create_directory(folder, not_kept);
    for (const fs::path& source : sources_) {
      fs::rename(source, folder / source.filename(), not_kept);
      if (!not_kept) cache_.add(folder / source.filename());
    }
  }

  const BuildRequest& request_;
  const CacheFolder& cache_;
  const fs::path& entry_;
  ScratchFolder scratch_;
  std::vector<fs::path> sources_;
  std::vector<std::string> objects_;
};

Source build_entry(const BuildRequest& request, const CacheFolder& cache, const fs::path& entry) {
  std::error_code reported_by_the_build;
  // Counted now, since a build that fails leaves the folder too.
  if (fs::create_directories(entry, reported_by_the_build)) cache.add(entry);
  const EntryLock lock(entry / "lock");
  if (auto module = current_module(entry)) return *module;
  remove_abandoned_drafts(entry);
  Source module = Build(request, cache, entry).run();
  cache.add(entry);
  return module;
}

[[noreturn]] void refuse_cache(const fs::path& path, const fs::filesystem_error& error) {
  refuse(path.string(), ": cannot use the compile cache: ", error.code().message(),
         ". Set OPBRIDGE_CACHE_DIR to a folder that you can write.");
}

}  // namespace

std::string cached_bytes(const std::string& key, const std::function<std::string()>& make) {
  const CacheFolder cache;
  const fs::path path = cache.path() / "images" / digest_of(key);
  if (std::optional<std::string> bytes = read_sealed(key, path)) {
    CacheFolder::mark_used(path);
    return std::move(*bytes);
  }
  try {
    fs::create_directories(path.parent_path());
  } catch (const fs::filesystem_error& error) {
    refuse_cache(path, error);
  }
  std::string bytes = make();
  replace_file(path, std::array<std::string_view, 1>{sealed(key, bytes)}, OldDrafts::kLeave);
  cache.add(path);
  return bytes;
}

Source build_module(const BuildRequest& request) {
  if (request.sources.empty() && !request.generated) {
    refuse("there is nothing to build. Give at least one source file.");
  }
  const CacheFolder cache;
  const fs::path entry = cache.path() / key_of(request);
  if (auto module = current_module(entry)) return *module;
  try {
    return build_entry(request, cache, entry);
  } catch (const fs::filesystem_error& error) {
    refuse_cache(entry, error);
  }
}

}  // namespace opbridge
