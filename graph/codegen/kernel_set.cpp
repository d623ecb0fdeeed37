#include "graph/codegen/kernel_set.h"

#include <sys/utsname.h>

#include <algorithm>
#include <map>

#include "fused_headers_text.h"
#include "graph/codegen/cpu/cpu_kernel.h"
#include "kernels/base/cpu.h"
#include "kernels/base/digest.h"
#include "kernels/builder/toolchain.h"
#include "kernels/loader/cpu_needs.h"

namespace opbridge {
namespace {

constexpr std::string_view kTargetSection = "compiled/target";
constexpr std::size_t kModuleNumber = 0;
/// Less text than this compiles faster than another compiler starts.
constexpr std::size_t kTextPerFile = 8000;

std::string machine() {
  utsname names{};
  uname(&names);
  return names.machine;
}

BuildRequest request_for(const std::filesystem::path& kit_include) {
  // No product is fused into a sum unless the code says so, and integers wrap, as PyTorch's do.
  return {.kit_include = kit_include,
          .flags = {"-O2", "-fno-tree-vectorize", "-ffp-contract=off", "-fwrapv", "-fno-exceptions",
                    "-w"},
          .link_flags = {"-Wl,--as-needed", "-s"}};
}

/// A digest of the flags and headers that every kernel is built with. A program that only opens
/// bundles may come without the headers, and then those that it was built with count.
std::string setting_for(const std::filesystem::path& kit_include) {
  const BuildRequest request = request_for(kit_include);
  std::string text =
      concat(join(common_cpp_flags()), join(request.flags), join(request.link_flags), kCpuPreamble);
  for (const auto& [name, built_with] : kFusedHeaders) {
    std::error_code absent;
    text += exists(kit_include / name, absent) ? read_file(kit_include / name) : built_with;
  }
  return digest_of(text);
}

}  // namespace

class KernelSet::Sources {
 public:
  Sources(const Graph& graph, int cpu_level, const std::filesystem::path& kit_include)
      : by_node(graph.nodes.size()) {
    const std::string setting = setting_for(kit_include);
    for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
      if (!std::holds_alternative<Fused>(graph.nodes[at].work)) continue;
      by_node[at] = generate_cpu_kernel(graph, graph.nodes[at], cpu_level, setting);
      texts.try_emplace(by_node[at].symbol, std::exchange(by_node[at].text, {}));
    }
  }

  /// Shared evenly among files that can be compiled at the same time.
  [[nodiscard]] BuildRequest::Generated files() const {
    BuildRequest::Generated code;
    std::size_t total = 0;
    for (const auto& [symbol, text] : texts) {
      total += text.size();
      code.identity += symbol;
    }
    const std::size_t count = std::min({total / kTextPerFile, usable_cores(), texts.size()});
    code.files.resize(std::max<std::size_t>(count, 1), std::string(kCpuPreamble));
    for (const auto& [symbol, text] : texts) {
      *std::ranges::min_element(code.files, {}, &std::string::size) += text;
    }
    return code;
  }

  std::vector<KernelSource> by_node;
  /// By symbol.
  std::map<std::string, std::string> texts;
};

bool KernelSet::attach(const Sources& sources, std::unique_ptr<const LibraryImage> image) {
  for (const auto& [symbol, text] : sources.texts) {
    if (!image->elf().exports.contains(symbol)) return false;
  }
  library_ = std::make_shared<const SharedLibrary>(std::move(image));
  for (const KernelSource& source : sources.by_node) {
    void* address = library_->symbol(source.symbol);
    entries_.push_back({{reinterpret_cast<OpbridgeKernel>(address), true}, source.sizes});
  }
  return true;
}

std::optional<KernelSet> KernelSet::build(const Graph& graph,
                                          const std::filesystem::path& kit_include) {
  KernelSet set;
  set.cpu_level_ = cpu_level();
  const Sources sources(graph, set.cpu_level_, kit_include);
  if (sources.texts.empty()) return set;
  if (!has_compiler()) return std::nullopt;
  BuildRequest request = request_for(kit_include);
  request.generated = sources.files();
  if (!set.attach(sources, LibraryImage::read(build_module(request), {}))) {
    refuse(graph.name, ": a generated kernel was not built, which is a bug in opbridge.");
  }
  return set;
}

std::optional<KernelSet> KernelSet::read(const Graph& graph, const Bundle& bundle,
                                         const std::filesystem::path& kit_include) {
  if (!bundle.sections().contains(kTargetSection)) return std::nullopt;
  BinaryReader target(bundle.section(kTargetSection));
  const std::string built_for = target.name("the code's processor");
  const std::uint64_t level = target.number("the code's CPU level");
  if (built_for != machine() || std::cmp_greater(level, cpu_level())) return std::nullopt;
  KernelSet set;
  set.cpu_level_ = static_cast<int>(level);
  std::unique_ptr<const LibraryImage> image = bundle.module(kModuleNumber);
  if (unmet_cpu_needs(*image) ||
      !set.attach(Sources(graph, set.cpu_level_, kit_include), std::move(image))) {
    return std::nullopt;
  }
  return set;
}

std::optional<KernelSet> KernelSet::for_gpu(const Graph& graph, const Bundle* bundle) {
  KernelSet set;
  set.cuda_ = CudaKernelSet::build(graph, compute_capability(graph.device.device_id), bundle);
  return set.cuda_ ? std::optional(std::move(set)) : std::nullopt;
}

void KernelSet::write(BundleWriter& writer) const {
  if (cuda_) cuda_->write(writer);
  if (!library_) return;
  BinaryWriter& target = writer.section(kTargetSection);
  target.string(machine());
  target.number(cpu_level_);
  writer.add_module(kModuleNumber, library_->image());
}

}  // namespace opbridge
