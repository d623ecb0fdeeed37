#include "graph/codegen/cpu/cpu_target.h"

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

class Sources {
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

class CpuKernels final : public KernelSet {
 public:
  /// Null if the library lacks a kernel. `image` may be null if there is none.
  static std::shared_ptr<const KernelSet> attach(const Sources& sources, int level,
                                                 std::unique_ptr<const LibraryImage> image) {
    for (const auto& [symbol, text] : sources.texts) {
      if (!image->elf().exports.contains(symbol)) return nullptr;
    }
    const auto set = std::make_shared<CpuKernels>();
    set->cpu_level_ = level;
    if (!image) return set;
    set->library_ = std::make_shared<const SharedLibrary>(std::move(image));
    for (const KernelSource& source : sources.by_node) {
      void* address = set->library_->symbol(source.symbol);
      set->entries_.push_back({{reinterpret_cast<OpbridgeKernel>(address), true}, source.sizes});
    }
    return set;
  }

  void bind(Plan::Step& step, std::size_t node, std::vector<Plan::ValueId> operands,
            const Extents& extents) const override {
    Plan::PackedCall packed{entries_[node].kernel, {operands.begin(), operands.end()}};
    packed.arguments.insert(packed.arguments.end(), step.results.begin(), step.results.end());
    for (const Size& size : entries_[node].sizes)
      packed.arguments.emplace_back(size.evaluate(extents));
    step.call = std::move(packed);
  }

  [[nodiscard]] std::size_t launches(std::size_t /*node*/,
                                     const Extents& /*extents*/) const override {
    return 1;
  }

  void write(BundleWriter& writer) const override {
    if (!library_) return;
    BinaryWriter& target = writer.section(kTargetSection);
    target.string(machine());
    target.number(cpu_level_);
    writer.add_module(kModuleNumber, library_->image());
  }

 private:
  struct Entry {
    Kernel kernel;
    Sizes sizes;
  };

  int cpu_level_ = 0;
  std::shared_ptr<const SharedLibrary> library_;
  /// By node.
  std::vector<Entry> entries_;
};

/// Few enough that a float32 sum of them loses little, and that threads have blocks to share.
Size cpu_rows_per_block(const Size& rows, const Size& /*row_length*/) {
  return least(greatest(pieces_of(rows, 16), 4), 32);
}

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(std::filesystem::path kit_include) : kit_include_(std::move(kit_include)) {}

  [[nodiscard]] FusionPolicy policy() const override {
    return {.rows_per_block = cpu_rows_per_block};
  }

  [[nodiscard]] std::shared_ptr<const KernelSet> build(const Graph& graph,
                                                       const Bundle* bundle) const override {
    if (auto stored = bundle == nullptr ? nullptr : read(graph, *bundle)) return stored;
    const Sources sources(graph, cpu_level(), kit_include_);
    if (sources.texts.empty()) return CpuKernels::attach(sources, cpu_level(), nullptr);
    if (!has_compiler()) return nullptr;
    BuildRequest request = request_for(kit_include_);
    request.generated = sources.files();
    auto built =
        CpuKernels::attach(sources, cpu_level(), LibraryImage::read(build_module(request), {}));
    if (!built)
      refuse(graph.name, ": a generated kernel was not built, which is a bug in opbridge.");
    return built;
  }

  [[nodiscard]] std::string_view compiler() const override { return "C++ compiler"; }
  [[nodiscard]] std::string_view how_to_install() const override {
    return "Install one, or set CXX to its path.";
  }

 private:
  /// Code that this processor cannot run is never loaded.
  [[nodiscard]] std::shared_ptr<const KernelSet> read(const Graph& graph,
                                                      const Bundle& bundle) const {
    if (!bundle.sections().contains(kTargetSection)) return nullptr;
    BinaryReader target(bundle.section(kTargetSection));
    const std::string built_for = target.name("the code's processor");
    const std::uint64_t stored_level = target.number("the code's CPU level");
    if (built_for != machine() || std::cmp_greater(stored_level, cpu_level())) return nullptr;
    const auto level = static_cast<int>(stored_level);
    std::unique_ptr<const LibraryImage> image = bundle.module(kModuleNumber);
    if (unmet_cpu_needs(*image)) return nullptr;
    return CpuKernels::attach(Sources(graph, level, kit_include_), level, std::move(image));
  }

  std::filesystem::path kit_include_;
};

}  // namespace

std::unique_ptr<const Target> cpu_target(std::filesystem::path kit_include) {
  return std::make_unique<const CpuTarget>(std::move(kit_include));
}

}  // namespace opbridge
