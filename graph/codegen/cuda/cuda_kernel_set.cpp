#include "graph/codegen/cuda/cuda_kernel_set.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "graph/codegen/cuda/nvrtc.h"

namespace opbridge {
namespace {

constexpr std::string_view kCudaSection = "compiled/cuda";

class LaunchStep final : public BackendStep {
 public:
  LaunchStep(CudaModule::Function& function, const CudaKernel& kernel, const Extents& extents)
      : function_(function),
        sizes_(evaluate(kernel.sizes, extents)),
        launches_(kernel.tiling.launches(extents)) {}

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> /*returned*/) const override {
    KernelCall& call = *KernelCall::current();
    const CudaStream stream(call.device().device_id, call.stream);
    Buffer workspace;
    if (launches_.workspace_bytes != 0)
      workspace = call.host().allocate(launches_.workspace_bytes, call.device());
    std::int64_t phase = 0;

    // The driver reads as many as the kernel takes.
    static thread_local std::vector<const void*> arguments;
    arguments.clear();
    for (const auto tensors : {operands, results}) {
      for (const DLTensor* tensor : tensors) arguments.push_back(&tensor->data);
    }
    for (const std::int64_t& size : sizes_) arguments.push_back(&size);
    arguments.insert(arguments.end(), {&workspace.data, &launches_.shares, &phase});

    for (const CudaGrid& grid : launches_.grids) {
      function_.launch(stream, grid, const_cast<void**>(arguments.data()));
      ++phase;
    }
  }

 private:
  CudaModule::Function& function_;
  std::vector<std::int64_t> sizes_;
  CudaLaunches launches_;
};

}  // namespace

void CudaKernelSet::read(const Bundle& bundle) {
  if (!bundle.sections().contains(kCudaSection)) return;
  BinaryReader reader(bundle.section(kCudaSection));
  if (std::cmp_not_equal(reader.number("the code's GPU"), capability_)) return;
  for (std::size_t left = reader.count(2 * sizeof(std::uint64_t), "the kernels"); left != 0;
       --left) {
    const auto wanted = images_.find(reader.name("a kernel's symbol"));
    const Source image = reader.skip_string("a kernel's code");
    if (wanted != images_.end()) wanted->second = image.read_all();
  }
}

std::optional<CudaKernelSet> CudaKernelSet::build(const Graph& graph, int capability,
                                                  const Bundle* bundle) {
  CudaKernelSet set;
  set.capability_ = capability;
  set.kernels_.resize(graph.nodes.size());
  std::map<std::string, std::string> texts;
  for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
    if (!std::holds_alternative<Fused>(graph.nodes[at].work)) continue;
    CudaKernel& kernel = set.kernels_[at] = generate_cuda_kernel(graph, graph.nodes[at]);
    texts.try_emplace(kernel.symbol, std::exchange(kernel.text, {}));
    set.images_.try_emplace(kernel.symbol);
  }
  if (bundle != nullptr) set.read(*bundle);

  std::vector<std::string> sources;
  for (const auto& [symbol, image] : set.images_) {
    if (image.empty()) sources.push_back(concat(cuda_preamble(), texts[symbol]));
  }
  if (sources.empty()) return set;
  if (!has_nvrtc()) return std::nullopt;
  std::vector<std::string> built = compile_cuda(sources, capability);
  auto next = built.begin();
  for (auto& [symbol, image] : set.images_) {
    if (image.empty()) image = std::move(*next++);
  }
  return set;
}

void CudaKernelSet::write(BundleWriter& writer) const {
  BinaryWriter& section = writer.section(kCudaSection);
  section.number(capability_);
  section.number(images_.size());
  for (const auto& [symbol, image] : images_) {
    section.string(symbol);
    section.number(image.size());
    section.borrow(image);
  }
}

std::shared_ptr<const BackendStep> CudaKernelSet::step(std::size_t node,
                                                       const Extents& extents) const {
  const CudaKernel& kernel = kernels_[node];
  CudaModule& module = CudaModule::of(images_.at(kernel.symbol));
  return std::make_shared<const LaunchStep>(module.function(kernel.symbol), kernel, extents);
}

std::string CudaKernelSet::list(const Graph& graph, const Extents& extents) {
  nlohmann::json kernels = nlohmann::json::array();
  for (const Node& node : graph.nodes) {
    if (!std::holds_alternative<Fused>(node.work)) continue;
    const CudaKernel kernel = generate_cuda_kernel(graph, node);
    const CudaLaunches launches = kernel.tiling.launches(extents);
    nlohmann::json& out = kernels.emplace_back(nlohmann::json{
        {"name", node.name},
        {"symbol", kernel.symbol},
        {"text", kernel.text},
        {"operands", node.operands},
        {"results", node.results},
        {"sizes", evaluate(kernel.sizes, extents)},
        {"shares", launches.shares},
        {"workspace_bytes", launches.workspace_bytes},
        {"grids", nlohmann::json::array()},
    });
    for (const CudaGrid& grid : launches.grids) {
      out["grids"].push_back({grid.blocks[0], grid.blocks[1], grid.threads[0], grid.threads[1]});
    }
  }
  return nlohmann::json{{"preamble", cuda_preamble()}, {"kernels", kernels}}.dump();
}

}  // namespace opbridge
