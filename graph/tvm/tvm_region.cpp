#include "graph/tvm/tvm_region.h"

#include <algorithm>
#include <cstring>

#include "graph/compiler/compiled_plan.h"
#include "graph/ir/edit.h"
#include "graph/passes/pipeline.h"
#include "graph/tvm/relay/attributes.h"
#include "graph/tvm/relay/ops.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

ValueId add_constant(Graph& graph, const Region::Node& node,
                     std::span<const StoredTensor> constants, const Host& host) {
  const auto stored = std::ranges::find(constants, node.name, &StoredTensor::name);
  if (stored == constants.end() || from_tvm(stored->dtype) != DType::kFloat32 ||
      stored->shape != node.shapes[0]) {
    refuse("the constant ", in_quotes(node.name), " is missing, or has another type.");
  }
  const NewFloats made = add_floats(graph, host, {stored->shape.begin(), stored->shape.end()});
  stored->data.read(0, made.data, stored->data.size());
  return made.id;
}

ValueId compact(Graph& graph, ValueId id) {
  const Sizes shape = graph.values[id].shape;
  if (has_strides(graph.values[id], contiguous_strides(shape))) return id;
  const ValueId copy = graph.add(DType::kFloat32, shape, contiguous_strides(shape));
  const Attribute format{Attribute::Named{"memory_format", "contiguous_format"}};
  graph.nodes.push_back(
      make_call(graph, "output", "aten::clone", {{"self", id}}, {{"memory_format", format}}, copy));
  return copy;
}

void check_node(const Region::Node& node, const Region& region) {
  for (const std::string& dtype : node.dtypes) {
    if (dtype != "float32")
      refuse("node ", in_quotes(node.name), " is ", in_quotes(dtype), ", not float32.");
  }
  if (node.op != "kernel") relay::Attributes(node).check_all_read();
  if (!region.has_symbol &&
      (node.name == "nn.conv3d_transpose" || node.name.starts_with("dnnl.deconv3d"))) {
    refuse(in_quotes(node.name),
           " is from a TVM before 0.12, whose kernel_layout exchanges I and O.");
  }
}

Graph import_region(const Region& region, std::span<const StoredTensor> constants,
                    const Host& host) {
  Graph graph;
  std::vector<std::vector<ValueId>> values;
  const auto entries = [&](const std::vector<Region::Entry>& list) {
    std::vector<ValueId> ids;
    for (const Region::Entry& entry : list) ids.push_back(values[entry.node].at(entry.output));
    return ids;
  };
  for (const Region::Node& node : region.nodes) {
    std::vector<ValueId> made;
    check_node(node, region);
    if (node.op == "kernel") made = add_relay_kernel(graph, node, entries(node.inputs));
    if (node.op == "const") made = {add_constant(graph, node, constants, host)};
    for (const std::vector<std::int64_t>& extents : node.shapes) {
      const Sizes shape(extents.begin(), extents.end());
      if (node.op == "input")
        made.push_back(graph.add(DType::kFloat32, shape, contiguous_strides(shape)));
    }
    const bool is_listed = std::ranges::count(region.arguments, values.size()) == 1;
    if (made.size() != node.shapes.size() || (node.op == "input" && !is_listed)) {
      refuse("node ", in_quotes(node.name), " is no argument, constant or kernel.");
    }
    values.push_back(std::move(made));
  }
  for (const std::size_t at : region.arguments) {
    if (region.nodes[at].op != "input") continue;
    for (const ValueId id : values[at]) graph.arguments.push_back({region.nodes[at].name, id});
  }
  graph.input_count = graph.arguments.size();
  for (const ValueId id : entries(region.heads)) graph.outputs.push_back(compact(graph, id));
  return graph;
}

}  // namespace

TvmRegion::TvmRegion(const Source& json, std::span<const StoredTensor> constants,
                     const std::string& name, const Framework& framework) {
  Graph graph;
  try {
    graph = import_region(read_region(json.read_all()), constants, framework.host());
  } catch (const Error& error) {
    refuse(name, ": ", error.what(), " Build the model without offloading that part.");
  }
  graph.name = name;
  graph = leave_unfused(simplify(std::move(graph), framework, {}), {});
  executor_ = std::make_unique<const Executor>(plan_compiled_graph(graph, nullptr, {}, framework),
                                               framework.host());
}

void TvmRegion::check_call(std::span<const Plan::Value> values, std::size_t input_count) const {
  const Plan& plan = executor_->plan();
  const auto fits = [&](const Plan::Value& value, Plan::ValueId id) {
    return value.dtype == plan[id].dtype && value.shape == plan[id].shape;
  };
  if (!std::ranges::equal(values.first(input_count), plan.arguments, fits) ||
      !std::ranges::equal(values.subspan(input_count), plan.outputs, fits)) {
    refuse(plan.name,
           ": the graph calls it with other tensors than it takes. Pass the library that was built "
           "with this graph.");
  }
}

void TvmRegion::run(std::span<const DLTensor* const> operands,
                    std::span<const DLTensor* const> results,
                    std::span<Buffer> /*returned*/) const {
  std::vector<const void*> arguments;
  for (const DLTensor* operand : operands) arguments.push_back(operand->data);
  std::vector<Buffer> outputs(results.size());
  executor_->run(arguments, outputs);
  const Plan& plan = executor_->plan();
  for (std::size_t at = 0; at < results.size(); ++at) {
    std::memcpy(results[at]->data, outputs[at].data, spanned_bytes(plan[plan.outputs[at]]));
  }
}

std::string TvmRegion::explain() const {
  std::vector<std::string_view> names;
  for (const Plan::Step& step : executor_->plan().steps) names.push_back(step.name);
  return join(names);
}

}  // namespace opbridge
