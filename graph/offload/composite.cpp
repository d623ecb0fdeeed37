#include "graph/offload/composite.h"

#include <opbridge/half.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <map>
#include <numeric>

#include "kernels/base/error.h"

namespace opbridge {
namespace {

template <class From, class To>
To* copy_axis(const std::vector<std::int64_t>& shape, const std::vector<std::int64_t>& strides,
              std::size_t axis, const From* from, To* to) {
  for (std::int64_t i = 0; i < shape[axis]; ++i, from += strides[axis]) {
    if (axis + 1 == shape.size()) {
      *to++ = static_cast<To>(*from);
    } else {
      to = copy_axis(shape, strides, axis + 1, from, to);
    }
  }
  return to;
}

/// `place(from)` gives where the elements go, as a pointer of the type that they are to have.
template <class Place>
void copy_constant(const Value& value, const Place& place) {
  std::vector<std::int64_t> shape = evaluate(value.shape, {});
  std::vector<std::int64_t> strides = evaluate(value.strides, {});
  if (shape.empty()) shape = strides = {1};
  const auto copy = [&](const auto* from) { copy_axis(shape, strides, 0, from, place(from)); };
  const void* data = value.constant->data;
  if (value.dtype == DType::kInt8) return copy(static_cast<const std::int8_t*>(data));
  if (value.dtype == DType::kBFloat16) return copy(static_cast<const BFloat16*>(data));
  copy(static_cast<const float*>(data));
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

using Numbers = std::vector<double>;

/// A root in TVM's terms.
struct Described {
  std::string name;
  std::map<std::string, Numbers> attributes;
};

struct Describer {
  static Numbers numbers(const std::vector<std::int64_t>& list) {
    return {list.begin(), list.end()};
  }

  Described operator()(const Convolution& root) const {
    return {concat("conv", root.strides.size(), "d"),
            {{"strides", numbers(root.strides)},
             {"padding", numbers(root.padding)},
             {"dilation", numbers(root.dilation)},
             {"groups", numbers({root.groups})}}};
  }
  Described operator()(const Dense& /*root*/) const { return {"dense"}; }
  Described operator()(const BatchMatmul& /*root*/) const { return {"batch_matmul"}; }
  Described operator()(const MaxPool& root) const {
    return {"max_pool2d",
            {{"pool_size", numbers(root.size)},
             {"strides", numbers(root.strides)},
             {"padding", numbers(root.padding)},
             {"dilation", numbers(root.dilation)},
             {"ceil_mode", numbers({root.ceil_mode ? 1 : 0})}}};
  }
  Described operator()(const Attention& root) const {
    Described described{"attention", {{"is_causal", numbers({root.is_causal ? 1 : 0})}}};
    if (root.scale) described.attributes["scale"] = {*root.scale};
    return described;
  }
  Described operator()(const AttentionBackward& root) const {
    return {"attention_backward", (*this)(root.forward).attributes};
  }
  Described operator()(const OtherOp& root) const {
    Described described{root.call.op};
    for (const auto& [name, given] : root.call.arguments) {
      for (const Attribute& item : given.items()) {
        if (item.number()) described.attributes[name].push_back(*item.number());
      }
    }
    return described;
  }
};

std::string_view name_of(const cpu::Activation& activation) {
  constexpr std::array kNames{"",          "clip",        "sigmoid", "tanh", "silu",
                              "hardswish", "hardsigmoid", "gelu",    "gelu"};
  if (activation.kind == cpu::Activation::Kind::kClamp && activation.low == 0) {
    if (std::isinf(activation.high)) return "relu";
    if (activation.high == 6) return "relu6";
  }
  return kNames.at(static_cast<std::size_t>(activation.kind));
}

std::string_view name_of(Role role) {
  constexpr std::array kNames{"data",     "weight",   "bias", "residual", "query",
                              "key",      "value",    "mask", "output",   "log_sum_exp",
                              "gradient", "argument", "scale"};
  return kNames.at(static_cast<std::size_t>(role));
}

std::map<std::string, Numbers> attributes_of(const Composite& composite) {
  std::map<std::string, Numbers> attributes = std::visit(Describer(), composite.root).attributes;
  const cpu::Activation& activation = composite.activation;
  if (name_of(activation) == "clip") {
    attributes.insert({{"a_min", {activation.low}}, {"a_max", {activation.high}}});
  }
  if (activation.kind == cpu::Activation::Kind::kGeluTanh) attributes["approximate"] = {1};
  return attributes;
}

}  // namespace

std::string Composite::name() const {
  return concat(std::visit(Describer(), root).name, find(Role::kBias) != nullptr ? "_bias" : "",
                find(Role::kResidual) != nullptr ? "_add" : "",
                name_of(activation).empty() ? "" : "_", name_of(activation),
                precision == DType::kFloat32 ? "" : concat(".", name_of(precision)));
}

bool Composite::has_epilogue() const {
  return find(Role::kScale) != nullptr || find(Role::kBias) != nullptr ||
         find(Role::kResidual) != nullptr || activation.kind != cpu::Activation::Kind::kNone;
}

const Value* Composite::find(Role role) const {
  const auto found = std::ranges::find(operands, role, &Operand::role);
  return found == operands.end() ? nullptr : &found->value;
}

std::optional<std::size_t> Composite::position(Role role) const {
  std::size_t at = 0;
  for (const Operand& operand : operands) {
    if (operand.value.constant) continue;
    if (operand.role == role) return at;
    ++at;
  }
  return std::nullopt;
}

bool Composite::is_all(DType dtype) const {
  const auto has_it = [&](const Value& value) { return value.dtype == dtype; };
  return std::ranges::all_of(results, has_it) &&
         std::ranges::all_of(operands, has_it, &Operand::value);
}

bool Composite::is_cpu_float32() const {
  return device.device_type == kDLCPU && precision == DType::kFloat32 && is_all(DType::kFloat32);
}

void Composite::add(const Graph& graph, Role role, Value value) {
  value.constant.reset();
  if (role == Role::kWeight || role == Role::kBias || role == Role::kScale)
    value = with_constant(graph, std::move(value));
  operands.push_back({role, std::move(value)});
}

void copy_elements(const Value& value, void* to) {
  copy_constant(value, [&]<class T>(const T* /*from*/) { return static_cast<T*>(to); });
}

void copy_floats(const Value& value, float* to) {
  copy_constant(value, [&](const void* /*from*/) { return to; });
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
                           symbol, "_",
                           value.constant ? concat("const_", constants++) : concat(name_of(role)),
                           R"(", "attrs": {)", types_json({value}), "}}"));
  }
  std::string attributes;
  for (const auto& [name, numbers] : attributes_of(composite)) {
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
  nodes.push_back(concat(R"({"op": "kernel", "name": ")", backend, ".", composite.name(),
                         R"(", "inputs": [)", join(inputs), R"(], "attrs": {"num_inputs": ")",
                         inputs.size(), R"(", "num_outputs": ")", heads.size(), R"(", )",
                         types_json(composite.results), attributes, "}}"));
  return concat(R"({"symbol": ")", symbol, R"(", "nodes": [)", join(nodes), R"(], "arg_nodes": [)",
                join(rows), R"(], "heads": [)", join(heads), R"(], "node_row_ptr": [)", join(rows),
                ", ", rows.size(), ", ", rows.size() + heads.size(), "]}");
}

}  // namespace opbridge
