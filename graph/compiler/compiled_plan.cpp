#include "graph/compiler/compiled_plan.h"

#include <algorithm>

#include "graph/passes/plan_memory.h"

namespace opbridge {
namespace {

using Kind = Plan::Storage::Kind;

/// Such as `aten::mm`, `native.dense_bias` or `fused: mul, add`.
std::string kind_of_work(const Node& node) {
  if (const auto* fused = std::get_if<Fused>(&node.work)) return "fused: " + join(fused->ops);
  const auto* offloaded = std::get_if<Offloaded>(&node.work);
  return offloaded != nullptr ? offloaded->name : std::get<Call>(node.work).op;
}

class Builder {
 public:
  Builder(const Graph& graph, const std::shared_ptr<const KernelSet>& kernels,
          const Extents& extents, const Framework& framework)
      : graph_(graph),
        kernels_(kernels),
        extents_(extents),
        framework_(framework),
        memory_(plan_memory(graph, extents)),
        storages_(graph.values.size()),
        values_(graph.values.size()) {}

  Plan run() {
    plan_.name = graph_.name;
    plan_.device = graph_.device;
    plan_.alignment = 1;
    plan_.arena_bytes = memory_.arena_bytes;
    plan_.owners.push_back(kernels_);
    for (const Graph::Argument& argument : graph_.arguments) {
      add_storage(argument.value, {.kind = Kind::kArgument, .on_cpu = argument.on_cpu});
      plan_.arguments.push_back(value(argument.value));
    }
    for (const std::size_t at : graph_.writes) plan_.storages[at].is_written = true;
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) add_step(at);
    for (const ValueId id : graph_.results()) plan_.outputs.push_back(value(id));
    return std::move(plan_);
  }

 private:
  void add_storage(ValueId id, Plan::Storage storage) {
    storage.bytes = spanned_bytes(graph_.values[id], extents_);
    storages_[id] = plan_.add(storage);
  }

  Plan::ValueId value(ValueId id) {
    if (!values_[id]) values_[id] = add_value(graph_.values[id]);
    return *values_[id];
  }

  Plan::ValueId add_value(const Value& given) {
    const ValueId home = graph_.home_of(given.base);
    if (!storages_[home]) {
      const Constant& constant = graph_.values[home].constant.value();
      add_storage(home, {.kind = Kind::kConstant, .constant = constant.data});
      plan_.owners.push_back(constant.owner);
    }
    Plan::Value made{
        given.dtype,
        evaluate(given.shape, extents_),
        evaluate(given.strides, extents_),
        *storages_[home],
        static_cast<std::size_t>(given.offset.evaluate(extents_)) * size_of(given.dtype),
        home != given.base};
    const bool is_empty = std::ranges::find(made.shape, 0) != made.shape.end();
    if (is_empty) made.offset = 0;
    if (is_empty || made.strides == compact_strides(made.shape)) made.strides.clear();
    return plan_.add(std::move(made));
  }

  Plan::ValueId result(const Node& node, ValueId id) {
    const std::optional<std::size_t> offset = memory_.offsets[id];
    const Kind kind = offset                  ? Kind::kArena
                      : returns_results(node) ? Kind::kReturned
                                              : Kind::kOutput;
    if (!graph_.values[id].home)
      add_storage(id, {.kind = kind, .arena_offset = offset.value_or(0)});
    return value(id);
  }

  void add_step(std::size_t position) {
    const Node& node = graph_.nodes[position];
    Plan::Step step{.name = node.name, .op = kind_of_work(node), .modules = node.modules};
    std::vector<Plan::ValueId> operands;
    for (const ValueId id : node.operands) operands.push_back(value(id));
    for (const ValueId id : node.results) step.results.push_back(result(node, id));
    if (const auto* call = std::get_if<Call>(&node.work)) {
      step.call = Plan::BackendCall{framework_.step_for(*call, extents_), std::move(operands)};
    } else if (const auto* offloaded = std::get_if<Offloaded>(&node.work)) {
      step.call = Plan::BackendCall{offloaded->step, std::move(operands)};
    } else {
      kernels_->bind(step, position, std::move(operands), extents_);
    }
    plan_.steps.push_back(std::move(step));
  }

  const Graph& graph_;
  const std::shared_ptr<const KernelSet>& kernels_;
  const Extents& extents_;
  const Framework& framework_;
  MemoryPlan memory_;
  Plan plan_;
  /// Both by the graph's values.
  std::vector<std::optional<Plan::StorageId>> storages_;
  std::vector<std::optional<Plan::ValueId>> values_;
};

}  // namespace

Plan plan_compiled_graph(const Graph& graph, const std::shared_ptr<const KernelSet>& kernels,
                         const Extents& extents, const Framework& framework) {
  return Builder(graph, kernels, extents, framework).run();
}

}  // namespace opbridge
