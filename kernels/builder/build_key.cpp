#include "kernels/builder/build_key.h"

#include <array>
#include <cstdlib>
#include <fstream>
#include <set>

#include "kernels/base/digest.h"
#include "kernels/base/error.h"
#include "kernels/base/file.h"
#include "kernels/builder/process.h"
#include "kernels/builder/toolchain.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

constexpr std::array kCompilerVariables{
    "CPATH",           "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH",    "LIBRARY_PATH",
    "LD_RUN_PATH",     "COMPILER_PATH",      "GCC_EXEC_PREFIX",   "NVCC_CCBIN",
    "CCACHE_COMPILER", "CCACHE_CC",          "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS"};
/// A script that runs a script that runs the compiler.
constexpr int kMostScripts = 2;
constexpr std::size_t kMostScriptBytes = std::size_t{1} << 16;

/// Empty if the program is not one.
std::string script_text(const fs::path& program) {
  std::ifstream file(program, std::ios::binary);
  if (file.get() != '#' || file.get() != '!') return "";
  std::string text(kMostScriptBytes, '\0');
  text.resize(file.read(text.data(), kMostScriptBytes).gcount());
  return text;
}

class Key {
 public:
  void add(const std::string& text) { (text_ += text) += '\0'; }
  [[nodiscard]] std::string digest() const { return digest_of(text_); }
  [[nodiscard]] bool says_native() const { return text_.find("=native") != std::string::npos; }

  void add_command(const Command& command) {
    for (const std::string& word : command) add_file(word);
    const Command words = unfolded(command);
    // A launcher such as ccache, linked under a compiler's name, runs the next one of that name.
    add_programs(fs::path(command.front()).filename());
    for (const std::string& word : words) {
      add(word);
      add_programs(word);
      if (word.ends_with(".a") || word.ends_with(".o")) add_file(word);
    }
    for (const fs::path& folder : header_folders(command)) add(folder);
    add_libraries(library_folders(command), values_of(words, "-l"));
  }

  /// Every program that `name` can mean, and those that they name in turn if they are scripts.
  void add_programs(const std::string& name, int scripts = 0) {
    if (name.starts_with('-') || !names_.insert(name).second) return;
    for (const fs::path& found : find_programs(name)) {
      std::error_code gone;
      const fs::path program = fs::canonical(found, gone);
      if (gone || !programs_.insert(program).second) continue;
      add_file(program);
      const std::string script = scripts < kMostScripts ? script_text(program) : "";
      add(script);
      for (const std::string& word : split_at(script, " \t\n\"'`;|&()<>={}")) {
        add_programs(word, scripts + 1);
      }
    }
  }

 private:
  void add_file(const fs::path& path) {
    std::error_code not_a_file;
    const std::uintmax_t size = fs::file_size(path, not_a_file);
    if (not_a_file) return;
    const auto written = fs::last_write_time(path, not_a_file).time_since_epoch().count();
    add(concat(path.string(), " ", size, "@", written));
  }

  void add_libraries(const std::set<fs::path>& folders, const Command& names) {
    for (const fs::path& folder : folders) {
      for (const std::string& name : names) {
        if (name.starts_with(':')) add_file(folder / name.substr(1));
        add_file(folder / concat("lib", name, ".a"));
        add_file(folder / concat("lib", name, ".so"));
      }
    }
  }

  std::string text_;
  std::set<std::string> names_;
  std::set<fs::path> programs_;
};

/// The macros that the compiler defines, which name the processor and each of its extensions.
std::string native_target(const BuildRequest& request, const fs::path& source) {
  if (is_cuda(source) && !has_compiler()) return "";
  const BuildRequest for_host{.kit_include = request.kit_include, .flags = {"-march=native"}};
  Command command =
      is_cuda(source) ? compile_command(for_host, "host.cpp") : compile_command(request, source);
  const char* language = source.extension() == ".c" ? "c" : "c++";
  command.insert(command.end(), {"-E", "-dM", "-x", language, "/dev/null"});
  return run_process(command).output;
}

}  // namespace

std::string key_of(const BuildRequest& request) {
  Key key;
  std::set<fs::path> kinds;
  for (const fs::path& source : request.sources) {
    const fs::path kind = source.extension();
    if (kinds.insert(kind).second) key.add_command(compile_command(request, source));
    if (is_cuda(source)) key.add_programs("gcc");  // nvcc runs it.
    key.add(fs::absolute(source));
    key.add(digest_of(read_file(source)));
  }
  if (request.generated) {
    kinds.insert(".cpp");
    key.add_command(compile_command(request, "generated.cpp"));
    key.add(request.generated->identity);
    if (!request.generated->cuda_files.empty()) {
      kinds.insert(".cu");
      key.add_command(compile_command(request, "generated.cu"));
      key.add_programs("gcc");
    }
  } else if (!request.flags.empty() || !request.cuda_flags.empty() || !request.link_flags.empty()) {
    key.add(fs::current_path());  // A flag may hold a relative path.
  }
  key.add_command(link_command(request, {}, ""));
  for (const char* variable : kCompilerVariables) {
    const char* value = std::getenv(variable);
    if (value == nullptr) continue;
    key.add(concat(variable, "=", value));
    key.add_programs(value);
  }
  if (key.says_native()) {
    for (const fs::path& kind : kinds) key.add(native_target(request, "any" + kind.string()));
  }
  return key.digest();
}

}  // namespace opbridge
