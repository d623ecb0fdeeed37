#include "kernels/builder/toolchain.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>

#include "kernels/base/cpu.h"
#include "kernels/base/error.h"
#include "kernels/builder/process.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

bool is_cuda(const fs::path& source) { return source.extension() == ".cu"; }

void append(Command& command, const Command& more) {
  command.insert(command.end(), more.begin(), more.end());
}

/// A variable's value is a program's path, or words such as "ccache g++".
Command compiler(const char* variable, const std::string& default_name) {
  const char* setting = std::getenv(variable);
  const std::string name = setting == nullptr || *setting == '\0' ? default_name : setting;
  if (const auto program = find_program(name)) return {program->string()};
  std::istringstream words(name);
  Command command(std::istream_iterator<std::string>(words), {});
  const auto program = command.empty() ? std::nullopt : find_program(command.front());
  if (!program) {
    refuse("cannot find the compiler '", name, "'. Install it, or set ", variable, " to its path.");
  }
  command.front() = program->string();
  return command;
}

Command cuda_compiler() {
  const char* home = std::getenv("CUDA_HOME");
  return compiler("CUDACXX", home == nullptr ? "nvcc" : concat(home, "/bin/nvcc"));
}

}  // namespace

bool has_compiler() {
  try {
    return !compiler("CXX", "c++").empty();
  } catch (const Error&) {
    return false;
  }
}

Command compile_command(const BuildRequest& request, const fs::path& source) {
  const fs::path type = source.extension();
  if (type != ".c" && type != ".cc" && type != ".cpp" && type != ".cxx" && type != ".cu") {
    refuse(source.string(), ": a source must end in .c, .cc, .cpp, .cxx or .cu.");
  }
  Command command = is_cuda(source) ? cuda_compiler() : compiler("CXX", "c++");
  append(command, {"-O3", "-I", request.kit_include.string()});
  if (is_cuda(source)) {
    append(command, {"-std=c++20", "-Xcompiler=-fPIC,-fvisibility=hidden"});
    append(command, request.cuda_flags);
    return command;
  }
  append(command, type == ".c" ? Command{"-x", "c"} : Command{"-std=c++20"});
  // -Bsymbolic at the link does what hidden visibility would, and leaves plain kernels exported.
  append(command, {"-fPIC", "-fno-semantic-interposition", "-fno-math-errno"});
  if (type != ".c") command.emplace_back("-fvisibility-inlines-hidden");
  if (cpu_level() > 1) command.push_back(concat("-march=x86-64-v", cpu_level()));
  append(command, request.flags);
  return command;
}

Command link_command(const BuildRequest& request, const std::vector<std::string>& objects,
                     const std::string& output) {
  const bool cuda = std::any_of(request.sources.begin(), request.sources.end(), is_cuda);
  Command command = cuda ? cuda_compiler() : compiler("CXX", "c++");
  append(command, {"-shared", "-Xlinker", "-Bsymbolic", "-o", output});
  append(command, objects);
  append(command, request.link_flags);
  return command;
}

}  // namespace opbridge
