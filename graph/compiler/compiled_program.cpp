#include "graph/compiler/compiled_program.h"

#include <algorithm>
#include <utility>

#include "graph/compiler/compiled_plan.h"
#include "graph/compiler/explain.h"
#include "graph/compiler/extents.h"
#include "graph/ir/edit.h"
#include "graph/ir/read.h"
#include "kernels/base/brief_lock.h"
#include "kernels/base/digest.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

constexpr std::string_view kJsonSection = "compiled/graph";
constexpr std::string_view kConstantsSection = "compiled/constants";
constexpr std::string_view kOpsSection = "compiled/ops";
/// Followed by the alternative's number. Holds a bundle with only its code.
constexpr std::string_view kAlternativeSection = "compiled/alternative/";
constexpr std::size_t kMostPlans = 64;
/// A bundle with fewer bytes of constants is not worth keeping open.
constexpr std::size_t kMostHeldBytes = std::size_t{1} << 20;

/// The constants get memory, and are listed in `unread`.
CompiledProgram::Imported list_imported(std::string json, const Source& constants,
                                        UnreadConstants& unread, const Host& host) {
  CompiledProgram::Imported imported{std::move(json)};
  BinaryReader reader(constants);
  for (std::size_t left = reader.count(sizeof(std::uint64_t), "the constants"); left != 0; --left) {
    const Source data = reader.skip_string("a constant");
    const std::shared_ptr<void> memory = allocate_constant(host, data.size());
    unread.emplace(memory.get(), data);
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

/// A graph whose constants have no data.
Graph parse_without_data(std::string_view json, const std::vector<std::size_t>& constant_bytes,
                         const std::string& source) {
  return read_graph(json, std::vector<Constant>(constant_bytes.size()), constant_bytes, source);
}

/// All that is needed to tell which shapes the graph takes.
Graph sizes_of(const Graph& graph) {
  Graph sizes{.name = graph.name,
              .checks_small_sizes = graph.checks_small_sizes,
              .values = graph.values,
              .arguments = graph.arguments,
              .input_count = graph.input_count,
              .checks = graph.checks};
  for (Value& value : sizes.values) value.constant.reset();
  return sizes;
}

std::vector<Program::Argument> describe_arguments(const Graph& graph) {
  std::vector<Program::Argument> arguments;
  for (const Graph::Argument& given : graph.arguments) {
    const Value& value = graph.values[given.value];
    arguments.push_back({given.name, value.dtype, {}, given.on_cpu});
    for (const Size& extent : value.shape) {
      arguments.back().shape.push_back(extent.constant().value_or(Program::kAnySize));
    }
  }
  return arguments;
}

/// The passes make an output that is not dense contiguous.
std::vector<Program::Output> describe_outputs(const Graph& graph) {
  std::vector<Program::Output> outputs;
  for (const ValueId id : graph.results()) {
    const Value& value = graph.values[id];
    outputs.push_back(
        {value.dtype, value.shape, dense_order(value).value_or(std::vector<std::int64_t>())});
  }
  return outputs;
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
  compile(parse(imported_, "opbridge.compile"), {}, nullptr, watch);
}

CompiledProgram::CompiledProgram(const Bundle& bundle, const Framework& framework)
    : framework_(framework) {
  UnreadConstants unread;
  imported_ = list_imported(bundle.section(kJsonSection).read_all(),
                            bundle.section(kConstantsSection), unread, framework.host());
  Graph graph = parse(imported_, bundle.name());
  graph.name = bundle.name();
  // The passes then free each weight as they pack it, and a model is in memory only once.
  if (const StoredSection stored = bundle.stored(kConstantsSection);
      stored.source.is_in_file() && stored.source.size() > kMostHeldBytes) {
    stored_constants_ = stored;
    imported_.constants.clear();
  } else {
    for (const auto& [memory, source] : std::exchange(unread, {}))
      source.read(0, const_cast<void*>(memory), source.size());
  }
  load_ops(bundle);
  compile(std::move(graph), unread, &bundle, {});
}

// The idle arenas may be as large as they are only for this graph's sake.
CompiledProgram::~CompiledProgram() { arenas_->clear(); }

Graph CompiledProgram::outline(const Bundle& bundle) {
  BinaryReader reader(bundle.section(kConstantsSection));
  std::vector<std::size_t> bytes(reader.count(sizeof(std::uint64_t), "the constants"));
  for (std::size_t& size : bytes) size = reader.skip_string("a constant").size();
  return parse_without_data(bundle.section(kJsonSection).read_all(), bytes, bundle.name());
}

// Graphs seldom run inside each other, so they can all work in the same memory.
std::shared_ptr<ArenaPool> CompiledProgram::shared_arenas() {
  static const auto* const pool = new std::shared_ptr(std::make_shared<ArenaPool>());
  return *pool;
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

void CompiledProgram::compile(Graph graph, const UnreadConstants& unread, const Bundle* bundle,
                              const PassWatcher& watch) {
  if (graph.device.device_type != kDLCPU) {
    if (!framework_.start_gpus())
      refuse(graph.name, ": it was built for CUDA, but PyTorch sees no GPU.");
    graph.device.device_id = framework_.host().current_gpu();
  }
  interface_.name = graph.name;
  interface_.device = graph.device;
  interface_.arguments = describe_arguments(graph);
  interface_.input_count = graph.input_count;
  interface_.convention = graph.convention;
  interface_.writes = graph.writes;
  interface_.bumps_versions = graph.bumps_versions;
  list_ops(graph);
  for (std::string& json : std::exchange(graph.alternatives, {})) {
    add_alternative(std::move(json), bundle);
  }
  sizes_ = sizes_of(graph);
  graph = fetch_constants(localize(std::move(graph)), unread, framework_.host());
  main_ = prepare(std::move(graph), framework_, bundle, watch);
  interface_.outputs = describe_outputs(main_->graph);

  Extents extents;
  for (const Argument& input : interface_.inputs()) {
    if (std::ranges::find(input.shape, kAnySize) != input.shape.end()) return;
    extents.push_back(input.shape);
  }
  only_executor_ = recent_.emplace_front(plan(std::move(extents))).executor;
  sizes_ = {};
}

void CompiledProgram::list_ops(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    const std::string& op = std::get<Call>(node.work).op;
    if (!std::get<Call>(node.work).is_aten()) ops_.try_emplace(op, op);
  }
}

Graph CompiledProgram::localize(Graph graph) const {
  graph.name = interface_.name;
  graph.device = interface_.device;
  graph.writes = interface_.writes;
  for (Node& node : graph.nodes) {
    Call& call = std::get<Call>(node.work);
    if (!call.is_aten()) call.op = ops_.at(call.op);
  }
  return graph;
}

void CompiledProgram::add_alternative(std::string json, const Bundle* bundle) {
  Graph graph = parse_without_data(json, imported_.constant_bytes, interface_.name);
  graph.name = interface_.name;
  const std::vector<Argument> arguments = describe_arguments(graph);
  const auto is_alike = [](const Argument& a, const Argument& b) {
    const auto agree = [](std::int64_t own, std::int64_t main) {
      return own == main || main == kAnySize;
    };
    return a.dtype == b.dtype && a.on_cpu == b.on_cpu &&
           std::ranges::equal(a.shape, b.shape, agree);
  };
  graph.writes = interface_.writes;
  if (graph.input_count != interface_.input_count || graph.outputs.size() < graph.writes.size() ||
      !std::ranges::equal(arguments, interface_.arguments, is_alike)) {
    refuse(graph.name, ": one of its alternatives takes other arguments, so it is damaged.");
  }
  list_ops(graph);
  interface_.alternatives.push_back({arguments, describe_outputs(graph)});
  const std::string section = concat(kAlternativeSection, alternatives_.size());
  const bool has_code = bundle != nullptr && bundle->sections().contains(section);
  alternatives_.push_back(
      {std::move(json), sizes_of(graph), has_code ? bundle->section(section).read_all() : ""});
}

std::shared_ptr<const PreparedGraph> CompiledProgram::prepared(const Alternative& alternative,
                                                               bool keep) const {
  if (const auto lock = lock_briefly(this); alternative.prepared) return alternative.prepared;
  if (stored_constants_) check_unchanged(*stored_constants_);
  UnreadConstants unread;
  Graph graph = parse(
      stored_constants_
          ? list_imported(alternative.json, stored_constants_->source, unread, framework_.host())
          : Imported{alternative.json, imported_.constants, imported_.constant_bytes},
      interface_.name);
  std::optional<Bundle> code;
  if (!alternative.code.empty()) code.emplace(Source(alternative.code, interface_.name));
  graph = fetch_constants(localize(std::move(graph)), unread, framework_.host());
  auto made = prepare(std::move(graph), framework_, code ? &*code : nullptr, {});
  const auto lock = lock_briefly(this);
  if (keep && !alternative.prepared) alternative.prepared = made;
  return made;
}

std::shared_ptr<const PreparedGraph> CompiledProgram::graph_for(const Extents& extents) const {
  const std::optional<std::string> misfit = find_misfit(sizes_, extents);
  if (!misfit) {
    check_views(sizes_, extents);
    return main_;
  }
  for (const Alternative& alternative : alternatives_) {
    if (find_misfit(alternative.sizes, extents)) continue;
    check_views(alternative.sizes, extents);
    return prepared(alternative, /*keep=*/true);
  }
  refuse(interface_.name, ": ", *misfit);
}

CompiledProgram::Planned CompiledProgram::plan(Extents extents) const {
  std::shared_ptr<const PreparedGraph> chosen = graph_for(extents);
  Plan plan = plan_compiled_graph(chosen->graph, chosen->kernels, extents, framework_);
  plan.owners.push_back(chosen);
  return {std::move(extents), std::move(chosen),
          std::make_shared<const Executor>(std::move(plan), framework_.host(), arenas_)};
}

std::shared_ptr<const Executor> CompiledProgram::executor_for(
    std::span<const DLTensor> arguments) const {
  if (only_executor_) return only_executor_;
  {
    const auto lock = lock_briefly(this);
    for (auto at = recent_.begin(); at != recent_.end(); ++at) {
      if (!has_extents(at->extents, arguments)) continue;
      recent_.splice(recent_.begin(), recent_, at);
      return at->executor;
    }
  }
  Extents extents;
  for (const DLTensor& input : arguments.first(interface_.input_count)) {
    extents.emplace_back(input.shape, input.shape + input.ndim);
  }
  Planned planned = plan(std::move(extents));
  Planned oldest;  // Destroyed once the lock is free.
  const auto lock = lock_briefly(this);
  if (recent_.size() == kMostPlans) {
    oldest = std::move(recent_.back());
    recent_.pop_back();
  }
  return recent_.emplace_front(std::move(planned)).executor;
}

void CompiledProgram::write_spare_code(BundleWriter& writer) const {
  for (std::size_t at = 0; at < alternatives_.size(); ++at) {
    const std::shared_ptr<const PreparedGraph> graph = prepared(alternatives_[at], /*keep=*/false);
    BundleWriter code(kKind);
    if (graph->kernels) graph->kernels->write(code);
    writer.section(concat(kAlternativeSection, at)).copy(code.bytes());
  }
}

void CompiledProgram::write(BundleWriter& writer) const {
  writer.section(kJsonSection).borrow(imported_.json);
  if (stored_constants_) {
    writer.forward(kConstantsSection, *stored_constants_);
  } else {
    write_constants(imported_, writer.section(kConstantsSection));
  }
  if (main_->kernels) main_->kernels->write(writer);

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
  Planned last{.graph = main_};
  if (const auto lock = lock_briefly(this); !recent_.empty()) last = recent_.front();
  return explain_graph(*last.graph, last.executor ? &last.extents : nullptr, !only_executor_);
}

}  // namespace opbridge
