#include "graph/executor/compiled_program.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "graph/executor/compiled_plan.h"
#include "graph/ir/edit.h"
#include "graph/ir/print.h"
#include "graph/ir/read.h"
#include "graph/passes/plan_memory.h"
#include "kernels/base/digest.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

constexpr std::string_view kJsonSection = "compiled/graph";
constexpr std::string_view kConstantsSection = "compiled/constants";
constexpr std::string_view kOpsSection = "compiled/ops";
constexpr std::size_t kMostPlans = 64;
/// A bundle with fewer bytes of constants is not worth keeping open.
constexpr std::size_t kMostHeldBytes = std::size_t{1} << 20;

/// Graphs seldom run inside each other, so they can all work in the same memory.
std::shared_ptr<ArenaPool> shared_arenas() {
  static std::mutex mutex;
  static std::weak_ptr<ArenaPool> known;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<ArenaPool> pool = known.lock();
  if (!pool) known = pool = std::make_shared<ArenaPool>();
  return pool;
}

CompiledProgram::Imported read_imported(const Bundle& bundle, const Host& host) {
  CompiledProgram::Imported imported{bundle.section(kJsonSection).read_all()};
  BinaryReader reader(bundle.section(kConstantsSection));
  for (std::size_t left = reader.count(sizeof(std::uint64_t), "the constants"); left != 0; --left) {
    const Source data = reader.skip_string("a constant");
    const std::shared_ptr<void> memory = allocate_constant(host, data.size());
    data.read(0, memory.get(), data.size());
    imported.constants.push_back({memory.get(), memory});
    imported.constant_bytes.push_back(data.size());
  }
  return imported;
}

void write_constants(const CompiledProgram::Imported& imported, BinaryWriter& constants) {
  constants.number(imported.constants.size());
  for (std::size_t at = 0; at < imported.constants.size(); ++at) {
    constants.number(imported.constant_bytes[at]);
    constants.borrow(
        {static_cast<const char*>(imported.constants[at].data), imported.constant_bytes[at]});
  }
}

Graph parse(const CompiledProgram::Imported& imported, const std::string& source) {
  return read_graph(imported.json, imported.constants, imported.constant_bytes, source);
}

/// Binds the graph to the current GPU, with copies of its constants there.
void move_to_gpu(Graph& graph, const Framework& framework) {
  if (!framework.start_gpus())
    refuse(graph.name, ": it was built for CUDA, but PyTorch sees no GPU.");
  const Host& host = framework.host();
  graph.device.device_id = host.current_gpu();
  const KernelCall call(host, graph.device);
  for (Value& value : graph.values) {
    if (!value.constant) continue;
    const std::size_t bytes = spanned_bytes(value, {});
    const auto copy = std::make_shared<const Buffer>(host.allocate(bytes, graph.device));
    copy_bytes(call, copy->data, graph.device, value.constant->data, kCpu, bytes);
    value.constant = {copy->data, copy};
  }
}

/// Folding has queued its work on this stream, and runs may come on any.
void wait_for_constants(const Graph& graph, const Host& host) {
  if (std::ranges::none_of(graph.values,
                           [](const Value& value) { return value.constant.has_value(); }))
    return;
  const CudaStream stream(graph.device.device_id, host.current_stream(graph.device));
  cuda_driver().wait_for_stream(stream.handle());
}

bool has_extents(const Extents& extents, std::span<const DLTensor> arguments) {
  for (std::size_t at = 0; at < extents.size(); ++at) {
    if (!std::equal(extents[at].begin(), extents[at].end(), arguments[at].shape)) return false;
  }
  return true;
}

}  // namespace

CompiledProgram::CompiledProgram(Imported imported, const Framework& framework,
                                 const PassWatcher& watch)
    : framework_(framework), imported_(std::move(imported)) {
  compile(parse(imported_, "opbridge.compile"), nullptr, watch);
}

CompiledProgram::CompiledProgram(const Bundle& bundle, const Framework& framework)
    : framework_(framework), imported_(read_imported(bundle, framework.host())) {
  Graph graph = parse(imported_, bundle.name());
  graph.name = bundle.name();
  // The passes then free each weight as they pack it, and a model is in memory only once.
  if (const StoredSection stored = bundle.stored(kConstantsSection);
      stored.source.is_in_file() && stored.source.size() > kMostHeldBytes) {
    stored_constants_ = stored;
    imported_.constants.clear();
  }
  load_ops(bundle);
  compile(std::move(graph), &bundle, {});
}

Graph CompiledProgram::outline(const Bundle& bundle) {
  BinaryReader reader(bundle.section(kConstantsSection));
  std::vector<std::size_t> bytes(reader.count(sizeof(std::uint64_t), "the constants"));
  for (std::size_t& size : bytes) size = reader.skip_string("a constant").size();
  return read_graph(bundle.section(kJsonSection).read_all(), std::vector<Constant>(bytes.size()),
                    bytes, bundle.name());
}

// Each module gets a namespace of its own, named after its content. So opening a bundle never
// replaces the ops that the process has loaded, and they never replace the bundle's.
void CompiledProgram::load_ops(const Bundle& bundle) {
  BinaryReader reader(bundle.section(kOpsSection));
  const std::size_t count = reader.count(2 * sizeof(std::uint64_t), "the modules");
  for (std::size_t number = 1; number <= count; ++number) {
    Framework::OpSource source{Module::open(bundle.module(number))};
    std::string identity = digest_of(source.module->library().image().bytes());
    const std::vector<std::string> texts = reader.names("a module's signatures");
    if (!texts.empty()) source.signatures.emplace();
    for (std::size_t at = 0; at + 1 < texts.size(); at += 2)
      source.signatures->emplace(texts[at], texts[at + 1]);
    const std::string space = "opbridge_bundled_" + digest_of(identity + join(texts));
    framework_.register_ops(source, space);
    for (const std::string& op : reader.names("a module's ops")) {
      ops_[op] = concat(space, "::", op.substr(op.rfind(':') + 1));
    }
  }
}

void CompiledProgram::compile(Graph graph, const Bundle* bundle, const PassWatcher& watch) {
  for (Node& node : graph.nodes) {
    std::string& op = std::get<Call>(node.work).op;
    if (!op.starts_with("aten::")) op = ops_.try_emplace(op, op).first->second;
  }
  const bool on_gpu = graph.device.device_type != kDLCPU;
  if (on_gpu) move_to_gpu(graph, framework_);
  graph_ = simplify(std::move(graph), framework_, watch);
  Graph fused = fuse_kernels(graph_, watch);
  std::optional<KernelSet> kernels;
  if (on_gpu) {
    kernels = KernelSet::for_gpu(fused, bundle);
    wait_for_constants(graph_, framework_.host());
  } else {
    if (bundle != nullptr) kernels = KernelSet::read(fused, *bundle);
    if (!kernels) kernels = KernelSet::build(fused, framework_.kit_include());
  }
  if (kernels) {
    graph_ = std::move(fused);
    kernels_ = std::move(*kernels);
  } else if (static std::atomic_flag said; !said.test_and_set()) {
    framework_.warn(concat(
        graph_.name,
        bundle == nullptr ? ": there" : ": it holds no code for this processor, and there",
        on_gpu ? " is no NVRTC, so graphs will run unfused. Put libnvrtc on the library path."
               : " is no C++ compiler, so graphs will run unfused. Install one, or set CXX to its "
                 "path."));
  }
  arenas_ = shared_arenas();
  describe();
}

void CompiledProgram::describe() {
  interface_.name = graph_.name;
  interface_.device = graph_.device;
  interface_.input_count = graph_.input_count;
  interface_.convention = graph_.convention;
  Extents extents;
  bool can_vary = false;
  for (const Graph::Argument& given : graph_.arguments) {
    const Value& value = graph_.values[given.value];
    Argument& argument =
        interface_.arguments.emplace_back(Argument{given.name, value.dtype, {}, given.on_cpu});
    for (const Size& extent : value.shape) {
      argument.shape.push_back(extent.constant().value_or(kAnySize));
      can_vary |= !extent.constant();
    }
    if (extents.size() < graph_.input_count) extents.push_back(argument.shape);
  }
  for (const ValueId id : graph_.outputs) {
    const Value& value = graph_.values[id];
    Output& output =
        interface_.outputs.emplace_back(Output{value.dtype, {}, dense_order(value).value()});
    for (const Size& extent : value.shape) output.shape.push_back(extent.expression());
  }
  if (!can_vary) only_executor_ = recent_.emplace_front(plan(std::move(extents))).executor;
}

CompiledProgram::Planned CompiledProgram::plan(Extents extents) const {
  check_extents(graph_, extents);
  auto executor = std::make_shared<const Executor>(
      plan_compiled_graph(graph_, kernels_, extents, framework_), framework_.host(), arenas_);
  return {std::move(extents), std::move(executor)};
}

std::shared_ptr<const Executor> CompiledProgram::executor_for(
    std::span<const DLTensor> arguments) const {
  if (only_executor_) return only_executor_;
  {
    const std::scoped_lock lock(mutex_);
    for (auto at = recent_.begin(); at != recent_.end(); ++at) {
      if (!has_extents(at->extents, arguments)) continue;
      recent_.splice(recent_.begin(), recent_, at);
      return at->executor;
    }
  }
  Extents extents;
  for (const DLTensor& input : arguments.first(graph_.input_count)) {
    extents.emplace_back(input.shape, input.shape + input.ndim);
  }
  Planned planned = plan(std::move(extents));
  const std::scoped_lock lock(mutex_);
  if (recent_.size() == kMostPlans) recent_.pop_back();
  return recent_.emplace_front(std::move(planned)).executor;
}

void CompiledProgram::write(BundleWriter& writer) const {
  writer.section(kJsonSection).borrow(imported_.json);
  if (stored_constants_) {
    writer.forward(kConstantsSection, *stored_constants_);
  } else {
    write_constants(imported_, writer.section(kConstantsSection));
  }
  kernels_.write(writer);

  // The framework keeps every module that it has registered, so the writer may borrow them.
  std::vector<std::pair<Framework::OpSource, std::vector<std::string>>> modules;
  for (const auto& [op, called] : ops_) {
    const std::optional<Framework::OpSource> source = framework_.source_of(called);
    if (!source) continue;
    auto known =
        std::ranges::find_if(modules, [&](const auto& other) { return other.first == *source; });
    if (known == modules.end()) known = modules.insert(known, {*source, {}});
    known->second.push_back(op);
  }
  BinaryWriter& list = writer.section(kOpsSection);
  list.number(modules.size());
  for (std::size_t at = 0; at < modules.size(); ++at) {
    const auto& [source, ops] = modules[at];
    writer.add_module(at + 1, source.module->library().image());
    list.number(source.signatures ? 2 * source.signatures->size() : 0);
    for (const auto& [name, text] :
         source.signatures.value_or(std::map<std::string, std::string>())) {
      list.string(name);
      list.string(text);
    }
    list.number(ops.size());
    for (const std::string& op : ops) list.string(op);
  }
}

std::string CompiledProgram::explain() const {
  std::string steps;
  std::size_t fused = 0;
  for (const Node& node : graph_.nodes) {
    std::vector<std::string> types;
    for (const ValueId id : node.results) types.push_back(type_text(graph_.values[id]));
    steps += concat("  ", summary(node), " -> ", join(types), "\n");
    fused += std::holds_alternative<Fused>(node.work) ? 1 : 0;
  }
  std::string arena = "an arena that the first run will size";
  if (const std::scoped_lock lock(mutex_); !recent_.empty()) {
    const MemoryPlan memory = plan_memory(graph_, recent_.front().extents);
    arena = concat("an arena of ", memory.arena_bytes, " bytes (", memory.peak_bytes,
                   " live at most)", only_executor_ ? "" : " at the last shapes");
  }
  return concat("compiled graph ", in_quotes(graph_.name), ": ", graph_.nodes.size(), " steps, ",
                fused, " fused, ", arena, "\n", steps);
}

}  // namespace opbridge
