// The C++ source of one fused node, for the CPU.
#pragma once

#include <string>
#include <string_view>

#include "graph/ir/graph.h"

namespace opbridge {

/// A packed function that takes the node's operands, its results, and then `sizes`.
struct KernelSource {
  /// Made from the text and its setting, so kernels with one symbol are interchangeable.
  std::string symbol;
  std::string text;
  Sizes sizes;
};

/// What must come before the kernels in a source file.
inline constexpr std::string_view kCpuPreamble =
    "#include <opbridge/detail/fused.h>\n"
    "using namespace opbridge;\n"
    "using namespace opbridge::simd;\n"
    "using namespace opbridge::simd::fused;\n";

/// For the x86-64 level `cpu_level`. No name from the graph appears in the text. `setting` stands
/// for all else that decides what the text compiles to.
[[nodiscard]] KernelSource generate_cpu_kernel(const Graph& graph, const Node& node, int cpu_level,
                                               std::string_view setting);

}  // namespace opbridge
