#include "graph/offload/composite.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

float* copy_axis(const std::vector<std::int64_t>& shape, const std::vector<std::int64_t>& strides,
                 std::size_t axis, const float* from, float* to) {
  for (std::int64_t i = 0; i < shape[axis]; ++i, from += strides[axis]) {
    if (axis + 1 == shape.size()) {
      *to++ = *from;
    } else {
      to = copy_axis(shape, strides, axis + 1, from, to);
    }
  }
  return to;
}

std::string types_json(const std::vector<Value>& values) {
  std::vector<std::string> shapes;
  std::vector<std::string> dtypes;
  for (const Value& value : values) {
    std::vector<std::int64_t> extents;
    for (const Size& extent : value.shape) extents.push_back(extent.constant().value_or(-1));
    shapes.push_back(concat("[", join(extents), "]"));
    dtypes.push_back(concat('"', name_of(value.dtype), '"'));
  }
  return concat(R"("shape": [[)", join(shapes), R"(]], "dtype": [[)", join(dtypes), "]]");
}

}  // namespace

const Value* Composite::find(std::string_view role) const {
  const auto found = std::ranges::find(operands, role, &Operand::role);
  return found == operands.end() ? nullptr : &found->value;
}

std::optional<std::size_t> Composite::position(std::string_view role) const {
  std::size_t at = 0;
  for (const Operand& operand : operands) {
    if (operand.value.constant) continue;
    if (operand.role == role) return at;
    ++at;
  }
  return std::nullopt;
}

std::vector<std::int64_t> Composite::integers(std::string_view attribute) const {
  const std::vector<double>& numbers = attributes.at(std::string(attribute));
  return {numbers.begin(), numbers.end()};
}

bool Composite::is_cpu_float32() const {
  const auto is_float = [](const Value& value) { return value.dtype == DType::kFloat32; };
  return device.device_type == kDLCPU && std::ranges::all_of(results, is_float) &&
         std::ranges::all_of(operands, is_float, &Operand::value);
}

void Composite::add(const Graph& graph, std::string role, Value value) {
  value.constant.reset();
  if (role == "weight" || role == "bias") value = with_constant(graph, std::move(value));
  operands.push_back({std::move(role), std::move(value)});
}

void copy_floats(const Value& value, float* to) {
  std::vector<std::int64_t> shape = evaluate(value.shape, {});
  std::vector<std::int64_t> strides = evaluate(value.strides, {});
  if (shape.empty()) shape = strides = {1};
  copy_axis(shape, strides, 0, static_cast<const float*>(value.constant->data), to);
}

std::vector<float> floats_of(const Value& value) {
  std::vector<float> floats(*product(value.shape).constant());
  copy_floats(value, floats.data());
  return floats;
}

Value with_constant(const Graph& graph, Value value) {
  const auto is_known = [](const Size& size) { return size.constant().has_value(); };
  const bool is_static = std::ranges::all_of(value.shape, is_known) &&
                         std::ranges::all_of(value.strides, is_known) && is_known(value.offset);
  value.constant = is_static ? graph.values[value.base].constant : std::nullopt;
  if (value.constant) {
    value.constant->data = static_cast<const char*>(value.constant->data) +
                           *value.offset.constant() * size_of(value.dtype);
  }
  return value;
}

std::string region_json(const Composite& composite, std::string_view backend,
                        std::string_view symbol) {
  std::vector<std::string> nodes;
  std::vector<std::string> inputs;
  std::size_t constants = 0;
  for (const auto& [role, value] : composite.operands) {
    inputs.push_back(concat("[", nodes.size(), ", 0, 0]"));
    nodes.push_back(concat(R"({"op": ")", value.constant ? "const" : "input", R"(", "name": ")",
                           symbol, "_", value.constant ? concat("const_", constants++) : role,
                           R"(", "attrs": {)", types_json({value}), "}}"));
  }
  std::string attributes;
  for (const auto& [name, numbers] : composite.attributes) {
    std::vector<std::string> texts;
    for (const double number : numbers)
      texts.push_back(concat('"', std::setprecision(17), number, '"'));
    attributes += concat(", ", std::quoted(name), ": [[", join(texts), "]]");
  }
  std::vector<std::size_t> rows(nodes.size());
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<std::string> heads;
  for (std::size_t at = 0; at < composite.results.size(); ++at) {
    heads.push_back(concat("[", rows.size(), ", ", at, ", 0]"));
  }
  nodes.push_back(concat(R"({"op": "kernel", "name": ")", backend, ".", composite.name,
                         R"(", "inputs": [)", join(inputs), R"(], "attrs": {"num_inputs": ")",
                         inputs.size(), R"(", "num_outputs": ")", heads.size(), R"(", )",
                         types_json(composite.results), attributes, "}}"));
  return concat(R"({"symbol": ")", symbol, R"(", "nodes": [)", join(nodes), R"(], "arg_nodes": [)",
                join(rows), R"(], "heads": [)", join(heads), R"(], "node_row_ptr": [)", join(rows),
                ", ", rows.size(), ", ", rows.size() + heads.size(), "]}");
}

}  // namespace opbridge
