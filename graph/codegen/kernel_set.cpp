#include "graph/codegen/kernel_set.h"

#include <sys/utsname.h>

#include <algorithm>
#include <map>
#include <thread>

#include "graph/codegen/cpu_kernel.h"
#include "kernels/base/cpu.h"
#include "kernels/builder/toolchain.h"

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

}  // namespace

class KernelSet::Sources {
 public:
  Sources(const Graph& graph, int cpu_level) : by_node(graph.nodes.size()) {
    for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
      if (!std::holds_alternative<Fused>(graph.nodes[at].work)) continue;
      by_node[at] = generate_cpu_kernel(graph, graph.nodes[at], cpu_level);
      texts.try_emplace(by_node[at].symbol, std::exchange(by_node[at].text, {}));
    }
  }

  /// Shared evenly among files that can be compiled at the same time.
  [[nodiscard]] std::vector<std::string> files() const {
    std::size_t total = 0;
    for (const auto& [symbol, text] : texts) total += text.size();
    const std::size_t most =
        std::min<std::size_t>(std::thread::hardware_concurrency(), texts.size());
    std::vector<std::string> files(std::max<std::size_t>(std::min(total / kTextPerFile, most), 1),
                                   std::string(kCpuPreamble));
    for (const auto& [symbol, text] : texts) {
      *std::ranges::min_element(files, {}, &std::string::size) += text;
    }
    return files;
  }

  std::vector<KernelSource> by_node;
  /// By symbol.
  std::map<std::string, std::string> texts;
};

bool KernelSet::attach(const Sources& sources, std::unique_ptr<const LibraryImage> image) {
  library_ = std::make_shared<const SharedLibrary>(std::move(image));
  for (const KernelSource& source : sources.by_node) {
    void* address = library_->symbol(source.symbol);
    if (address == nullptr && !source.symbol.empty()) return false;
    entries_.push_back({{reinterpret_cast<OpbridgeKernel>(address), true}, source.sizes});
  }
  return true;
}

std::optional<KernelSet> KernelSet::build(const Graph& graph,
                                          const std::filesystem::path& kit_include) {
  KernelSet set;
  set.cpu_level_ = cpu_level();
  const Sources sources(graph, set.cpu_level_);
  if (sources.texts.empty()) return set;
  if (!has_compiler()) return std::nullopt;
  // No product is fused into a sum unless the code says so, and integers wrap, as PyTorch's do.
  BuildRequest request{.kit_include = kit_include,
                       .flags = {"-O2", "-fno-tree-vectorize", "-ffp-contract=off", "-fwrapv",
                                 "-fno-exceptions", "-w"},
                       .link_flags = {"-Wl,--as-needed", "-s"},
                       .has_relative_flags = false};
  for (const std::string& text : sources.files()) request.sources.push_back(cached_source(text));
  if (!set.attach(sources, LibraryImage::read(build_module(request)))) {
    refuse(graph.name, ": a generated kernel was not built, which is a bug in opbridge.");
  }
  return set;
}

std::optional<KernelSet> KernelSet::read(const Graph& graph, const Bundle& bundle) {
  if (!bundle.sections().contains(kTargetSection)) return std::nullopt;
  BinaryReader target(bundle.section(kTargetSection));
  const std::string built_for = target.name("the code's processor");
  const std::uint64_t level = target.number("the code's CPU level");
  if (built_for != machine() || std::cmp_greater(level, cpu_level())) return std::nullopt;
  KernelSet set;
  set.cpu_level_ = static_cast<int>(level);
  if (!set.attach(Sources(graph, set.cpu_level_), bundle.module(kModuleNumber)))
    return std::nullopt;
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
