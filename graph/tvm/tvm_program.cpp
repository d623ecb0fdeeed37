#include "graph/tvm/tvm_program.h"

#include <utility>

#include "graph/tvm/blob.h"
#include "graph/tvm/tvm_region.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

constexpr std::string_view kGraphSection = "tvm/graph";
constexpr std::string_view kNamesSection = "tvm/names";
constexpr std::string_view kCudaSection = "tvm/cuda";
constexpr std::string_view kRegionsSection = "tvm/regions";

/// TVM 0.8 can put weights in the library, which then gives their data by storage id.
const void* linked_data(const std::optional<Kernel>& lookup, std::int64_t storage_id) {
  constexpr int kPointerCode = 3;
  if (!lookup) return nullptr;
  OpbridgeValue argument{.integer = storage_id};
  OpbridgeValue result{};
  int code = kOpbridgeInt;
  int result_code = kOpbridgeNull;
  const int status = lookup->function(&argument, &code, 1, &result, &result_code, nullptr);
  return status == 0 && result_code == kPointerCode ? result.pointer : nullptr;
}

TvmArguments sort_arguments(const TvmGraph& graph, const TvmProgram::Text& text,
                            const TvmKernels& kernels) {
  const std::optional<Kernel> lookup = kernels.find("_lookup_linked_param");
  TvmArguments arguments;
  for (const std::uint32_t entry : graph.arguments) {
    if (text.weights.contains(graph.name_of(entry))) {
      arguments.weights.push_back(entry);
    } else if (const void* data = linked_data(lookup, graph.entries[entry].storage_id)) {
      arguments.linked.push_back({entry, data});
    } else {
      arguments.inputs.push_back(entry);
    }
  }
  return arguments;
}

Program::Interface interface_of(const TvmGraph& graph, const TvmArguments& arguments,
                                const Plan& plan) {
  Program::Interface interface{
      .name = plan.name,
      .device = plan.device.device_type == kDLCPU ? kCpu : Program::kAnyGpu,
      .input_count = arguments.inputs.size()};
  for (const auto* entries : {&arguments.inputs, &arguments.weights}) {
    for (const std::uint32_t entry : *entries) {
      const Plan::Value& value = plan[plan.arguments[interface.arguments.size()]];
      interface.arguments.push_back(
          {graph.name_of(entry), value.dtype, value.shape, plan[value.storage].on_cpu});
    }
  }
  for (const Plan::ValueId id : plan.outputs) {
    Program::Output& output = interface.outputs.emplace_back();
    output.dtype = plan[id].dtype;
    output.on_cpu = plan[plan[id].storage].on_cpu;
    output.shape.assign(plan[id].shape.begin(), plan[id].shape.end());
  }
  return interface;
}

}  // namespace

TvmProgram::Text TvmProgram::Text::read(const Bundle& bundle) {
  BinaryReader names(bundle.section(kNamesSection));
  Text text{read_graph_text(bundle.section(kGraphSection)), names.name("the module's name"), {}};
  for (std::string& name : names.names("the weights' names")) text.weights.insert(std::move(name));
  if (bundle.sections().contains(kRegionsSection))
    text.regions = bundle.section(kRegionsSection).read_all();
  return text;
}

TvmProgram::TvmProgram(Text text, std::shared_ptr<const Module> module, const std::string& name,
                       const Host& host, const Framework* framework)
    : host_(host), text_(std::move(text)), module_(std::move(module)) {
  const auto find = [&](const std::string& function) { return module_->find(function); };
  build({module_->name(), find, tvm_alignment(module_->library().image()),
         !module_->cuda_code().empty()},
        name, framework);
}

TvmProgram::TvmProgram(Text text, const TvmKernels& kernels, const std::string& name,
                       const Host& host, const Framework* framework)
    : host_(host), text_(std::move(text)) {
  build(kernels, name, framework);
}

void TvmProgram::build(TvmKernels kernels, const std::string& name, const Framework* framework) {
  if (!text_.regions.empty() && framework != nullptr) {
    const Blob blob = read_blob(Source(text_.regions, name));
    for (const auto& [symbol, json] : blob.regions) {
      kernels.regions[symbol] = std::make_shared<const TvmRegion>(
          json, blob.constants, concat(name, ": ", in_quotes(symbol)), *framework);
    }
    built_in_ = blob.constants;
  }
  const TvmGraph graph = parse_tvm_graph(text_.graph_json, name);
  const TvmArguments arguments = sort_arguments(graph, text_, kernels);
  Plan plan = plan_tvm_graph(graph, arguments, kernels, name);
  plan.owners.push_back(module_);
  for (const auto& [at, data] : arguments.linked) {
    const TvmGraph::Entry& entry = graph.entries[at];
    built_in_.push_back({graph.name_of(at), entry.dtype, entry.shape,
                         Source({static_cast<const char*>(data), entry.bytes}, name)});
  }
  interface_ = interface_of(graph, arguments, plan);
  text_.weights.clear();
  for (const Argument& weight : interface_.weights()) text_.weights.insert(weight.name);
  executor_ = std::make_shared<const Executor>(std::move(plan), host_);
}

std::shared_ptr<const Executor> TvmProgram::executor_for(
    std::span<const DLTensor> arguments) const {
  const int gpu = interface_.device.device_type == kDLCPU ? 0 : gpu_for(arguments, host_).device_id;
  if (gpu == 0) return executor_;
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<const Executor>& executor = other_gpus_[gpu];
  if (!executor) {
    Plan plan = executor_->plan();
    plan.device.device_id = gpu;
    executor = std::make_shared<const Executor>(std::move(plan), host_);
  }
  return executor;
}

std::shared_ptr<const Program> TvmProgram::read(const Bundle& bundle, const Framework& framework) {
  std::vector<TvmCudaCode> cuda;
  if (bundle.sections().contains(kCudaSection)) {
    BinaryReader reader(bundle.section(kCudaSection));
    while (reader.remaining() != 0) cuda.push_back(read_cuda_code(reader));
  }
  return std::make_shared<const TvmProgram>(Text::read(bundle),
                                            Module::open(bundle.module(0), std::move(cuda)),
                                            bundle.name(), framework.host(), &framework);
}

void TvmProgram::write(BundleWriter& writer) const {
  if (!module_) {
    refuse(interface_.name,
           ": its kernels are linked into this program, so it cannot be saved. "
           "Export it as a shared library instead.");
  }
  writer.section(kGraphSection).borrow(text_.graph_json);
  BinaryWriter& names = writer.section(kNamesSection);
  names.string(text_.module_name);
  names.number(text_.weights.size());
  for (const std::string& name : text_.weights) names.string(name);
  for (const TvmCudaCode& code : module_->cuda_code()) {
    writer.section(kCudaSection).borrow(code.record);
  }
  if (!text_.regions.empty()) writer.section(kRegionsSection).borrow(text_.regions);
  writer.add_module(0, module_->library().image());
}

std::string TvmProgram::explain() const {
  const Plan& plan = executor_->plan();
  std::string text = concat("TVM graph ", in_quotes(text_.module_name), ": ", plan.steps.size(),
                            " steps, an arena of ", plan.arena_bytes, " bytes\n");
  for (const Plan::Step& step : plan.steps) {
    std::vector<std::string> results;
    for (const Plan::ValueId id : step.results)
      results.push_back(type_text(name_of(plan[id].dtype), plan[id].shape));
    text += concat("  ", step.name, " -> ", join(results), "\n");
  }
  return text;
}

}  // namespace opbridge
