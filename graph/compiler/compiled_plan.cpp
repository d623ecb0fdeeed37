#include "graph/compiler/compiled_plan.h"

#include <algorithm>

#include "graph/passes/plan_memory.h"

namespace opbridge {
namespace {

using Kind = Plan::Storage::Kind;

class Builder {
 public:
  Builder(const Graph& graph, const KernelSet& kernels, const Extents& extents,
          const Framework& framework)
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
    plan_.owners.push_back(kernels_.owner());
    for (const Graph::Argument& argument : graph_.arguments) {
      add_storage(argument.value, {.kind = Kind::kArgument, .on_cpu = argument.on_cpu});
      plan_.arguments.push_back(value(argument.value));
    }
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) add_step(at);
    for (const ValueId id : graph_.outputs) plan_.outputs.push_back(value(id));
    return std::move(plan_);
  }

 private:
  void add_storage(ValueId id, Plan::Storage storage) {
    storage.bytes = spanned_bytes(graph_.values[id], extents_);
    storages_[id] = plan_.add(storage);
  }

  Plan::ValueId value(ValueId id) {
    if (values_[id]) return *values_[id];
    const Value& given = graph_.values[id];
    if (!storages_[given.base]) {
      const Constant& constant = graph_.base_of(id).constant.value();
      add_storage(given.base, {.kind = Kind::kConstant, .constant = constant.data});
      plan_.owners.push_back(constant.owner);
    }
    Plan::Value made{
        given.dtype, evaluate(given.shape, extents_), evaluate(given.strides, extents_),
        *storages_[given.base],
        static_cast<std::size_t>(given.offset.evaluate(extents_)) * size_of(given.dtype)};
    const bool is_empty = std::ranges::find(made.shape, 0) != made.shape.end();
    if (is_empty) made.offset = 0;
    if (is_empty || made.strides == compact_strides(made.shape)) made.strides.clear();
    return values_[id].emplace(plan_.add(std::move(made)));
  }

  void add_step(std::size_t position) {
    const Node& node = graph_.nodes[position];
    Plan::Step step{.name = node.name};
    std::vector<Plan::ValueId> operands;
    for (const ValueId id : node.operands) operands.push_back(value(id));
    for (const ValueId id : node.results) {
      const std::optional<std::size_t> offset = memory_.offsets[id];
      const Kind kind = offset                  ? Kind::kArena
                        : returns_results(node) ? Kind::kReturned
                                                : Kind::kOutput;
      add_storage(id, {.kind = kind, .arena_offset = offset.value_or(0)});
      step.results.push_back(value(id));
    }
    if (const auto* call = std::get_if<Call>(&node.work)) {
      step.call = Plan::BackendCall{framework_.step_for(*call, extents_), std::move(operands)};
    } else if (const auto* offloaded = std::get_if<Offloaded>(&node.work)) {
      step.call = Plan::BackendCall{offloaded->step, std::move(operands)};
    } else if (const auto& cuda = kernels_.cuda()) {
      step.call = Plan::BackendCall{cuda->step(position, extents_), std::move(operands)};
    } else {
      Plan::PackedCall packed{kernels_[position].kernel, {operands.begin(), operands.end()}};
      packed.arguments.insert(packed.arguments.end(), step.results.begin(), step.results.end());
      for (const Size& size : kernels_[position].sizes)
        packed.arguments.emplace_back(size.evaluate(extents_));
      step.call = std::move(packed);
    }
    plan_.steps.push_back(std::move(step));
  }

  const Graph& graph_;
  const KernelSet& kernels_;
  const Extents& extents_;
  const Framework& framework_;
  MemoryPlan memory_;
  Plan plan_;
  /// Both by the graph's values.
  std::vector<std::optional<Plan::StorageId>> storages_;
  std::vector<std::optional<Plan::ValueId>> values_;
};

}  // namespace

Plan plan_compiled_graph(const Graph& graph, const KernelSet& kernels, const Extents& extents,
                         const Framework& framework) {
  return Builder(graph, kernels, extents, framework).run();
}

}  // namespace opbridge
