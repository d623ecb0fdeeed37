#include "graph/codegen/cuda/cuda_target.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "graph/codegen/cuda/cuda_kernel.h"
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

class CudaKernels final : public KernelSet {
 public:
  CudaKernels(const Graph& graph, int capability)
      : capability_(capability), kernels_(graph.nodes.size()) {
    for (std::size_t at = 0; at < graph.nodes.size(); ++at) {
      if (!std::holds_alternative<Fused>(graph.nodes[at].work)) continue;
      CudaKernel& kernel = kernels_[at] = generate_cuda_kernel(graph, graph.nodes[at]);
      texts_.try_emplace(kernel.symbol, std::exchange(kernel.text, {}));
      images_.try_emplace(kernel.symbol);
    }
  }

  /// Takes those of its images that were built for the same GPU, and that the driver accepts. It
  /// may be older than the toolkit that built them.
  void read(const Bundle& bundle, const CudaStream& stream) {
    if (!bundle.sections().contains(kCudaSection)) return;
    BinaryReader reader(bundle.section(kCudaSection));
    if (std::cmp_not_equal(reader.number("the code's GPU"), capability_)) return;
    for (std::size_t left = reader.count(2 * sizeof(std::uint64_t), "the kernels"); left != 0;
         --left) {
      const auto wanted = images_.find(reader.name("a kernel's symbol"));
      const Source image = reader.skip_string("a kernel's code");
      if (wanted == images_.end()) continue;
      std::string code = image.read_all();
      if (CudaModule::of(code).function(wanted->first).loads(stream))
        wanted->second = std::move(code);
    }
  }

  /// False if an image is missing and there is no NVRTC.
  bool build_the_rest() {
    std::vector<std::string> sources;
    for (const auto& [symbol, text] : std::exchange(texts_, {})) {
      if (images_[symbol].empty()) sources.push_back(concat(cuda_preamble(), text));
    }
    if (sources.empty()) return true;
    if (!has_nvrtc()) return false;
    std::vector<std::string> built = compile_cuda(sources, capability_);
    auto next = built.begin();
    for (auto& [symbol, image] : images_) {
      if (image.empty()) image = std::move(*next++);
    }
    return true;
  }

  void bind(Plan::Step& step, std::size_t node, std::vector<Plan::ValueId> operands,
            const Extents& extents) const override {
    const CudaKernel& kernel = kernels_[node];
    CudaModule& module = CudaModule::of(images_.at(kernel.symbol));
    step.call = Plan::BackendCall{
        std::make_shared<const LaunchStep>(module.function(kernel.symbol), kernel, extents),
        std::move(operands)};
  }

  [[nodiscard]] std::size_t launches(std::size_t node, const Extents& extents) const override {
    return kernels_[node].tiling.launches(extents).grids.size();
  }

  void write(BundleWriter& writer) const override {
    BinaryWriter& section = writer.section(kCudaSection);
    section.number(capability_);
    section.number(images_.size());
    for (const auto& [symbol, image] : images_) {
      section.string(symbol);
      section.number(image.size());
      section.borrow(image);
    }
  }

 private:
  int capability_;
  /// By node.
  std::vector<CudaKernel> kernels_;
  /// Both by symbol.
  std::map<std::string, std::string> texts_;
  std::map<std::string, std::string> images_;
};

/// A row's sums must fit in the registers of one team. There should be enough teams to fill a GPU.
Size gpu_rows_per_block(const Size& rows, const Size& row_length) {
  constexpr std::int64_t kLongestRow = 8192;
  if (row_length.constant().value_or(kLongestRow + 1) > kLongestRow) return 0;
  return least(greatest(pieces_of(rows, 512), 4), 64);
}

class CudaTarget final : public Target {
 public:
  explicit CudaTarget(const CudaStream& stream) : stream_(stream) {}

  [[nodiscard]] FusionPolicy policy() const override { return cuda_fusion_policy(); }

  [[nodiscard]] std::shared_ptr<const KernelSet> build(const Graph& graph,
                                                       const Bundle* bundle) const override {
    const auto kernels = std::make_shared<CudaKernels>(graph, compute_capability(stream_.device()));
    if (bundle != nullptr) kernels->read(*bundle, stream_);
    return kernels->build_the_rest() ? kernels : nullptr;
  }

  [[nodiscard]] std::string_view compiler() const override { return "NVRTC"; }
  [[nodiscard]] std::string_view how_to_install() const override {
    return "Put libnvrtc on the library path.";
  }

 private:
  CudaStream stream_;
};

nlohmann::json kernel_json(const Graph& graph, const Node& node, const Extents& extents) {
  const CudaKernel kernel = generate_cuda_kernel(graph, node);
  const CudaLaunches launches = kernel.tiling.launches(extents);
  nlohmann::json grids = nlohmann::json::array();
  for (const CudaGrid& grid : launches.grids) {
    grids.push_back({grid.blocks[0], grid.blocks[1], grid.threads[0], grid.threads[1]});
  }
  return {{"symbol", kernel.symbol},
          {"text", kernel.text},
          {"sizes", evaluate(kernel.sizes, extents)},
          {"shares", launches.shares},
          {"workspace_bytes", launches.workspace_bytes},
          {"grids", grids}};
}

}  // namespace

FusionPolicy cuda_fusion_policy() { return {.rows_per_block = gpu_rows_per_block}; }

std::unique_ptr<const Target> cuda_target(const CudaStream& stream) {
  return std::make_unique<const CudaTarget>(stream);
}

std::string list_cuda_steps(const Graph& graph, const Extents& extents) {
  nlohmann::json steps = nlohmann::json::array();
  for (const Node& node : graph.nodes) {
    nlohmann::json& step = steps.emplace_back(nlohmann::json{
        {"name", node.name}, {"operands", node.operands}, {"results", node.results}});
    if (std::holds_alternative<Fused>(node.work)) step.update(kernel_json(graph, node, extents));
  }
  nlohmann::json values = nlohmann::json::array();
  for (const Value& value : graph.values) {
    values.push_back({{"dtype", name_of(value.dtype)},
                      {"shape", evaluate(value.shape, extents)},
                      {"strides", evaluate(value.strides, extents)},
                      {"offset", value.offset.evaluate(extents)},
                      {"home", graph.home_of(value.base)}});
  }
  return nlohmann::json{{"preamble", cuda_preamble()},
                        {"steps", steps},
                        {"values", values},
                        {"outputs", graph.outputs}}
      .dump();
}

}  // namespace opbridge
