#include "kernels/builder/toolchain.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "kernels/base/cpu.h"
#include "kernels/base/error.h"
#include "kernels/builder/process.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

void append(Command& command, const Command& more) {
  command.insert(command.end(), more.begin(), more.end());
}

/// A variable's value is a program's path, or words such as "ccache g++".
Command compiler(const char* variable, const std::string& default_name) {
  const char* setting = std::getenv(variable);
  const std::string name = setting == nullptr || *setting == '\0' ? default_name : setting;
  Command command = find_programs(name).empty() ? split_at(name, " \t\n") : Command{name};
  const auto programs = find_programs(command.empty() ? "" : command.front());
  if (programs.empty()) {
    refuse("cannot find the compiler '", name, "'. Install it, or set ", variable, " to its path.");
  }
  command.front() = programs.front().string();
  return command;
}

Command cuda_compiler() {
  const char* home = std::getenv("CUDA_HOME");
  return compiler("CUDACXX", home == nullptr ? "nvcc" : concat(home, "/bin/nvcc"));
}

Command common_c_flags() {
  // -Bsymbolic at the link does what hidden visibility would, and leaves plain kernels exported.
  return {"-O3", "-fPIC", "-fno-semantic-interposition", "-fno-math-errno"};
}

Command target_flags([[maybe_unused]] const fs::path& kit_include) {
#ifdef __x86_64__
  return {cpu_level() == 1 ? "-march=x86-64" : concat("-march=x86-64-v", cpu_level()), "-include",
          kit_include / "opbridge/detail/cpu_needs.h"};
#else
  return {};
#endif
}

Command nvcc_flags() {
  return {"-O3", "-std=c++20",
          "-Xcompiler=-fPIC,-fno-semantic-interposition,-fvisibility-inlines-hidden"};
}

/// The sanitizers' flags only make the code report to the emulator; see emulator/hooks.cpp.
Command emulated_cuda_flags() {
  return {"-O1", "-w", "-D__CUDACC__", "-D__NVCC__", "-U_FORTIFY_SOURCE", "-includecuda_runtime.h",
          "-fsanitize=thread,alignment,bounds,integer-divide-by-zero",
          "-fsanitize=signed-integer-overflow,shift-exponent,float-cast-overflow,return",
          "--param=tsan-distinguish-volatile=1", "-fstack-protector-strong",
          "-ftrivial-auto-var-init=pattern", "-fno-lifetime-dse",
          // As device code is compiled.
          "-fno-strict-aliasing", "-fwrapv",
          // Or two builds of one kernel would share its static variables.
          "-fno-gnu-unique",
          // A kernel is known by the function that a return address lies in.
          "-fno-optimize-sibling-calls", "-fno-reorder-blocks-and-partition", "-x", "c++"};
}

}  // namespace

bool is_cuda(const fs::path& source) { return source.extension() == ".cu"; }

Command common_cpp_flags() {
  Command flags = common_c_flags();
  append(flags, {"-std=c++20", "-fvisibility-inlines-hidden"});
  return flags;
}

bool has_compiler() {
  try {
    return !compiler("CXX", "c++").empty();
  } catch (const Error&) {
    return false;
  }
}

std::vector<std::int64_t> nvcc_architectures() {
  constexpr std::string_view kPrefix = "compute_";
  std::vector<std::int64_t> numbers;
  try {
    Command command = cuda_compiler();
    command.emplace_back("--list-gpu-arch");
    for (const std::string& word : split_at(run_process(command).output, " \r\n")) {
      if (!word.starts_with(kPrefix)) continue;
      std::from_chars(word.data() + kPrefix.size(), word.data() + word.size(),
                      numbers.emplace_back());
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the build will say so.
  }
  return numbers;
}

Command compile_command(const BuildRequest& request, const fs::path& source) {
  const fs::path type = source.extension();
  if (type != ".c" && type != ".cc" && type != ".cpp" && type != ".cxx" && type != ".cu") {
    refuse(source.string(), ": a source must end in .c, .cc, .cpp, .cxx or .cu.");
  }
  Command command = is_cuda(source) && !request.emulates ? cuda_compiler() : compiler("CXX", "c++");
  append(command, {"-I", request.kit_include.string()});
  if (request.emulates) {
    append(command,
           {"-DOPBRIDGE_EMULATE", "-I", request.kit_include / "opbridge/emulator/toolkit"});
  }
  if (is_cuda(source)) {
    if (request.emulates) append(command, common_cpp_flags());
    append(command, request.emulates ? emulated_cuda_flags() : nvcc_flags());
    append(command, request.cuda_flags);
    return command;
  }
  if (type == ".c") append(command, {"-x", "c"});
  append(command, type == ".c" ? common_c_flags() : common_cpp_flags());
  append(command, target_flags(request.kit_include));
  append(command, request.flags);
  return command;
}

Command link_command(const BuildRequest& request, const std::vector<std::string>& objects,
                     const std::string& output) {
  const bool cuda = std::any_of(request.sources.begin(), request.sources.end(), is_cuda) ||
                    (request.generated && !request.generated->cuda_files.empty());
  Command command = cuda && !request.emulates ? cuda_compiler() : compiler("CXX", "c++");
  append(command, {"-shared", "-Xlinker", "-Bsymbolic", "-o", output});
  append(command, objects);
  if (request.emulates) {
    command.push_back(request.kit_include.parent_path() / "lib/libopbridge_emulator.so");
    for (const char* name :
         {"__stack_chk_fail", "memmove", "memcpy", "sincos", "sincosf", "modf", "modff", "frexp",
          "frexpf", "remquo", "remquof", "malloc", "_Znwm", "_Znam"}) {
      command.push_back(concat("-Wl,--wrap=", name));
    }
  }
  append(command, request.link_flags);
  return command;
}

}  // namespace opbridge
