#include "graph/tvm/tvm_plan.h"

#include <algorithm>
#include <utility>

#include "graph/tvm/tvm_region.h"
#include "graph/tvm/tvm_type.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

using Kind = Plan::Storage::Kind;

/// Each argument and each kernel result gets a storage of its own, which `pools_` follows as the
/// nodes go by. Only at the end is it known which of them are outputs and which share the arena.
class Planner {
 public:
  Planner(const TvmGraph& graph, const TvmKernels& kernels, const std::string& name)
      : graph_(graph),
        kernels_(kernels),
        pools_(graph.pool_bytes.size()),
        values_(graph.entries.size()) {
    plan_.name = name;
    plan_.alignment = kernels.alignment;
  }

  Plan plan(const TvmArguments& arguments) && {
    check_support();
    choose_devices();
    for (const std::uint32_t entry : arguments.inputs) {
      plan_.arguments.push_back(add_argument(entry, Use::kInput, nullptr));
    }
    for (const std::uint32_t entry : arguments.weights) {
      plan_.arguments.push_back(add_argument(entry, Use::kWeight, nullptr));
    }
    for (const auto& [entry, data] : arguments.linked) add_argument(entry, Use::kWeight, data);
    for (const TvmGraph::Node& node : graph_.nodes) {
      if (node.function == "__nop") {
        add_views(node);
      } else if (!node.is_argument()) {
        add_step(node);
      }
    }
    for (const std::uint32_t entry : graph_.heads) add_output(entry);
    place_pools();
    return std::move(plan_);
  }

 private:
  enum class Use : std::uint8_t { kResults, kInput, kWeight };

  struct Pool {
    Use use = Use::kResults;
    /// The entry that was last written there.
    std::optional<std::uint32_t> holder;
    std::optional<std::int64_t> device_type;
  };

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(plan_.name, ": ", parts...);
  }

  [[nodiscard]] std::string label(std::uint32_t entry) const {
    return concat("nodes[", graph_.entries[entry].node, "] (", in_quotes(graph_.name_of(entry)),
                  ")");
  }

  void check_support() const {
    if (!graph_.special_scope.empty()) {
      fail("it uses the storage scope ", in_quotes(graph_.special_scope),
           ", which opbridge does not have. Build the model for llvm, c or cuda.");
    }
    for (std::uint32_t at = 0; at < graph_.entries.size(); ++at) {
      const TvmGraph::Entry& entry = graph_.entries[at];
      if (!from_tvm(entry.dtype)) {
        fail(label(at), " has dtype ", tvm_dtype_name(entry.dtype),
             ", which PyTorch does not have.");
      }
    }
  }

  void choose_devices() {
    for (std::uint32_t at = 0; at < graph_.entries.size(); ++at) {
      std::int64_t type = graph_.entries[at].device_type;
      if (type == 0) type = kernels_.has_cuda ? kDLCUDA : kDLCPU;
      if (type != kDLCPU && type != kDLCUDA) {
        fail(label(at), " is on device type ", type, ". Build the model for llvm, c or cuda.");
      }
      if (std::exchange(pools_[graph_.entries[at].pool].device_type, type).value_or(type) != type) {
        fail(label(at),
             " has the storage id of a value on another device. Export the graph again.");
      }
      if (type == kDLCUDA) plan_.device = {kDLCUDA, 0};
    }
  }

  [[nodiscard]] bool is_on_cpu(std::uint32_t pool) const {
    return pools_[pool].device_type != plan_.device.device_type;
  }

  Plan::ValueId view(std::uint32_t at, Plan::StorageId storage) {
    const TvmGraph::Entry& entry = graph_.entries[at];
    if (entry.bytes > plan_[storage].bytes) {
      fail(label(at), " has ", entry.bytes, " bytes, but is a view of ", plan_[storage].bytes,
           ". Export the graph again.");
    }
    return plan_.add({from_tvm(entry.dtype).value_or(DType{}), entry.shape, {}, storage});
  }

  Plan::ValueId define(std::uint32_t at, Kind kind, const void* constant = nullptr) {
    const TvmGraph::Entry& entry = graph_.entries[at];
    storage_pools_.push_back(entry.pool);
    pools_[entry.pool].holder = at;
    return values_[at] =
               view(at, plan_.add({kind, entry.bytes, 0, constant, is_on_cpu(entry.pool)}));
  }

  Plan::ValueId add_argument(std::uint32_t at, Use use, const void* constant) {
    Pool& pool = pools_[graph_.entries[at].pool];
    if (pool.holder) {
      fail(label(*pool.holder), " and ", label(at),
           " are arguments with the same storage id. Export the graph again.");
    }
    if (constant != nullptr && pool.device_type != kDLCPU) {
      fail(label(at),
           " is linked into the library, but is needed on a GPU. Build the model without "
           "link-params.");
    }
    pool.use = use;
    return define(at, constant == nullptr ? Kind::kArgument : Kind::kConstant, constant);
  }

  Plan::ValueId read(std::uint32_t at) {
    const TvmGraph::Entry& entry = graph_.entries[at];
    const Pool& pool = pools_[entry.pool];
    const std::uint32_t holder = pool.holder.value_or(at);
    const Plan::StorageId current = plan_[values_[holder]].storage;
    if (plan_[values_[at]].storage == current || entry.bytes == 0) return values_[at];
    // A kernel has assigned to an input, whose later readers see the new value.
    if (graph_.nodes[entry.node].is_argument()) return view(at, current);
    fail(label(at), " is read after ", label(holder), ", which has the same storage id (",
         entry.storage_id, "), has overwritten it. Export the graph again.");
  }

  Plan::ValueId write(std::uint32_t at) {
    const Pool& pool = pools_[graph_.entries[at].pool];
    if (pool.use == Use::kWeight) {
      fail(label(at), " assigns to the weight ", label(pool.holder.value_or(at)),
           ". A graph cannot change its weights: make that one an input and an output.");
    }
    if (pool.holder && graph_.entries[*pool.holder].node == graph_.entries[at].node &&
        graph_.entries[*pool.holder].bytes != 0) {
      fail("two outputs of ", label(at), " have the same storage id. Export the graph again.");
    }
    return define(at, Kind::kArena);
  }

  void add_views(const TvmGraph::Node& node) {
    std::vector<std::pair<std::uint32_t, std::uint32_t>> by_pool;
    for (const std::uint32_t input : node.inputs)
      by_pool.emplace_back(graph_.entries[input].pool, input);
    std::ranges::sort(by_pool);
    for (std::uint32_t at = node.first_output; at < node.first_output + node.output_count; ++at) {
      const std::uint32_t pool = graph_.entries[at].pool;
      const auto base = std::ranges::lower_bound(by_pool, std::pair(pool, 0U));
      if (base == by_pool.end() || base->first != pool) {
        fail(label(at),
             " is a __nop whose output has the storage id of none of its inputs, so "
             "nothing would write it. Export the graph again.");
      }
      const Plan::ValueId source = read(base->second);
      values_[at] = view(at, plan_[source].storage);
    }
  }

  Plan::ValueId flattened(Plan::ValueId id) {
    Plan::Value value = plan_[id];
    value.shape = {static_cast<std::int64_t>(spanned_bytes(value) / size_of(value.dtype))};
    return plan_.add(std::move(value));
  }

  void add_step(const TvmGraph::Node& node) {
    std::vector<Plan::ValueId> tensors;
    for (const std::uint32_t input : node.inputs) tensors.push_back(read(input));
    for (std::uint32_t at = 0; at < node.output_count; ++at)
      tensors.push_back(write(node.first_output + at));
    if (node.function == "__copy") return add_copy(node, tensors);
    const auto on_cpu = [&](Plan::ValueId id) { return plan_[plan_[id].storage].on_cpu; };
    if (std::ranges::any_of(tensors, on_cpu) && !std::ranges::all_of(tensors, on_cpu)) {
      fail("node ", in_quotes(node.name),
           " has tensors on two devices, and is no __copy. Export the graph again.");
    }
    if (kernels_.regions.contains(node.function)) return add_region(node, tensors);

    const std::optional<Kernel> kernel = kernels_.find(node.function);
    if (!kernel) {
      fail("node ", in_quotes(node.name), " calls ", in_quotes(node.function), ", which ",
           kernels_.name, " does not have. Pass the library that was built with this graph.");
    }
    Plan::PackedCall call{*kernel, {}};
    call.arguments.reserve(tensors.size());
    for (const Plan::ValueId id : tensors)
      call.arguments.emplace_back(node.flatten ? flattened(id) : id);
    plan_.steps.push_back({node.name,
                           std::move(call),
                           {tensors.end() - node.output_count, tensors.end()},
                           node.function});
  }

  void add_region(const TvmGraph::Node& node, const std::vector<Plan::ValueId>& tensors) {
    const std::shared_ptr<const TvmRegion>& region = kernels_.regions.at(node.function);
    std::vector<Plan::Value> values;
    values.reserve(tensors.size());
    for (const Plan::ValueId id : tensors) values.push_back(plan_[id]);
    region->check_call(values, node.inputs.size());
    if (plan_.device.device_type != kDLCPU) {
      fail("it uses both a GPU and a region for a CPU's library. Build the model for one of them.");
    }
    const auto outputs = tensors.end() - node.output_count;
    plan_.steps.push_back({concat(node.name, " (", region->explain(), ")"),
                           Plan::BackendCall{region, {tensors.begin(), outputs}},
                           {outputs, tensors.end()}});
  }

  void add_copy(const TvmGraph::Node& node, const std::vector<Plan::ValueId>& tensors) {
    if (node.inputs.size() != 1 || node.output_count != 1 ||
        spanned_bytes(plan_[tensors[0]]) != spanned_bytes(plan_[tensors[1]])) {
      fail("node ", in_quotes(node.name),
           " is a __copy, but not from one tensor to another of its size.");
    }
    plan_.steps.push_back(copy_step(node.name, tensors[0], tensors[1]));
  }

  void add_output(std::uint32_t entry) {
    const Plan::ValueId head = read(entry);
    const std::size_t bytes = graph_.entries[entry].bytes;
    Plan::Storage& storage = plan_.storages[static_cast<std::size_t>(plan_[head].storage)];
    if (storage.kind == Kind::kArena && storage.bytes == bytes) {
      storage.kind = Kind::kOutput;
      plan_.outputs.push_back(head);
      return;
    }
    const Plan::ValueId copy =
        view(entry, plan_.add({Kind::kOutput, bytes, 0, nullptr, storage.on_cpu}));
    plan_.steps.push_back(copy_step(concat("copy_to_output_", plan_.outputs.size()), head, copy));
    plan_.outputs.push_back(copy);
  }

  void place_pools() {
    std::vector<std::size_t> places(pools_.size());
    for (std::size_t at = 0; at < storage_pools_.size(); ++at) {
      if (plan_.storages[at].kind != Kind::kArena) continue;
      places[storage_pools_[at]] = std::max(places[storage_pools_[at]], plan_.storages[at].bytes);
    }
    for (std::uint32_t pool = 0; pool < places.size(); ++pool) {  // Each size becomes an offset.
      std::size_t& end = is_on_cpu(pool) ? plan_.cpu_arena_bytes : plan_.arena_bytes;
      const std::size_t bytes = std::exchange(places[pool], end);
      end += (bytes + plan_.alignment - 1) / plan_.alignment * plan_.alignment;
    }
    for (std::size_t at = 0; at < storage_pools_.size(); ++at) {
      plan_.storages[at].arena_offset = places[storage_pools_[at]];
    }
  }

  const TvmGraph& graph_;
  const TvmKernels& kernels_;
  Plan plan_;
  std::vector<Pool> pools_;
  /// By entry.
  std::vector<Plan::ValueId> values_;
  /// By storage. The outputs' copies come last, and have no pool.
  std::vector<std::uint32_t> storage_pools_;
};

}  // namespace

Plan plan_tvm_graph(const TvmGraph& graph, const TvmArguments& arguments, const TvmKernels& kernels,
                    const std::string& name) {
  return Planner(graph, kernels, name).plan(arguments);
}

}  // namespace opbridge
