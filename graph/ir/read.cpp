#include "graph/ir/read.h"

#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "graph/ir/match.h"
#include "graph/ir/rewrite.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 4;
constexpr int kMostDepth = 200;

DType read_dtype(const Json& json) {
  const auto name = json.get<std::string>();
  const std::optional<DType> dtype = dtype_named(name);
  if (!dtype) refuse("the dtype ", in_quotes(name), " is unknown.");
  return *dtype;
}

/// An integer, or a list of an operation and its operands.
Size read_size(const Json& json) {
  static const std::map<std::string, Size::Op, std::less<>> kOps{{"+", Size::Op::kAdd},
                                                                 {"*", Size::Op::kMultiply},
                                                                 {"//", Size::Op::kFloorDivide},
                                                                 {"min", Size::Op::kMin},
                                                                 {"max", Size::Op::kMax}};
  if (!json.is_array()) return json.get<std::int64_t>();
  if (json.at(0) == "extent") return Size::extent(json.at(1), json.at(2));
  if (json.at(0) == "scale") return Size::scaled(read_size(json.at(1)), json.at(2).get<double>());
  const Size::Op op = kOps.at(json.at(0).get<std::string>());
  Size result = read_size(json.at(1));
  for (std::size_t at = 2; at < json.size(); ++at) {
    result = Size::apply(op, result, read_size(json[at]));
  }
  return result;
}

Sizes read_sizes(const Json& json) {
  Sizes sizes;
  for (const Json& item : json) sizes.push_back(read_size(item));
  return sizes;
}

double read_real(const Json& json) {
  if (json.is_number()) return json.get<double>();
  if (json == "nan") return std::numeric_limits<double>::quiet_NaN();
  return std::numeric_limits<double>::infinity() * (json == "-inf" ? -1 : 1);
}

Attribute read_attribute(const Json& json, std::size_t operand_count) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return {json.get<bool>()};
  if (json.is_number_integer()) return {read_size(json)};
  if (json.is_string()) return {json.get<std::string>()};
  if (json.is_array()) {
    Attribute::List items;
    for (const Json& item : json) items.push_back(read_attribute(item, operand_count));
    return {std::move(items)};
  }
  if (json.size() != 1) refuse("an argument is malformed.");
  const std::string& kind = json.begin().key();
  const Json& value = json.begin().value();
  if (kind == "size") return {read_size(value)};
  if (kind == "float") return {read_real(value)};
  if (kind == "complex") return {std::complex(read_real(value.at(0)), read_real(value.at(1)))};
  if (kind != "tensor" && kind != "written") return {Attribute::Named{kind, value}};
  const std::size_t position = value.is_array() ? value.at(0) : value;
  const std::size_t whole = value.is_array() ? value.at(1) : value;
  if (std::max(position, whole) >= operand_count) refuse("an argument names no operand.");
  return {Attribute::Tensor{position, kind == "written" ? std::optional(whole) : std::nullopt}};
}

/// Text in strings is skipped. nlohmann's own way to see the depth takes quadratic time.
void check_depth(std::string_view json) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    at += letter == '\\' ? 1 : 0;
    in_string ^= letter == '"';
    if (in_string) continue;
    depth += letter == '[' || letter == '{' ? 1 : letter == ']' || letter == '}' ? -1 : 0;
    if (depth > kMostDepth) refuse("it nests more than ", kMostDepth, " deep.");
  }
}

class Reader {
 public:
  Reader(std::span<const Constant> constants, std::span<const std::size_t> constant_bytes)
      : constants_(constants), constant_bytes_(constant_bytes) {}

  Graph read(const Json& json) {
    if (!json.at("version").is_number_integer() || json["version"] < 1 ||
        json["version"] > kVersion) {
      refuse("it has version ", json["version"].dump(), ", and this opbridge reads up to version ",
             kVersion, ". Upgrade opbridge.");
    }
    graph_.checks_small_sizes = json["version"] != 1;
    graph_.name = json.at("name");
    graph_.default_float = read_dtype(json.at("default_float"));
    if (json.value("device", "cpu") == "cuda") graph_.device = {kDLCUDA, 0};
    graph_.convention = json.value("convention", "");
    graph_.accuracy = json.value("accuracy", "");
    for (const Json& pass : json.at("skipped")) graph_.skipped.insert(pass.get<std::string>());
    for (const Json& value : json.at("values")) add_value(value);
    for (const char* list : {"inputs", "weights"}) {
      for (const Json& argument : json.at(list)) {
        graph_.arguments.push_back(
            {argument.at(0), define(argument.at(1)), argument.size() > 2 && argument[2] == "cpu"});
      }
    }
    graph_.input_count = json["inputs"].size();
    for (const Json& node : json.at("nodes")) add_node(node);
    for (const Json& output : json.at("outputs")) graph_.outputs.push_back(use(output));
    add_writes(json);
    for (const Json& check : json.at("checks")) {
      graph_.checks.push_back({read_size(check.at(0)), check.at(1)});
    }
    for (const Json& other : json.value("alternatives", Json::array())) {
      graph_.alternatives.push_back(other.dump());
    }
    return std::move(graph_);
  }

 private:
  void add_writes(const Json& json) {
    // Before version 3, Python made the writes, and only its convention listed them.
    const bool is_old = json["version"] < 3 && !graph_.convention.empty();
    if (is_old) check_depth(graph_.convention);
    graph_.writes = is_old ? Json::parse(graph_.convention).value("writes", graph_.writes)
                           : json.value("writes", graph_.writes);
    graph_.bumps_versions = json.value("bumps_versions", true);
    const std::set<std::size_t> distinct(graph_.writes.begin(), graph_.writes.end());
    if (distinct.size() != graph_.writes.size() || distinct.size() > graph_.outputs.size() ||
        distinct.lower_bound(graph_.arguments.size()) != distinct.end()) {
      refuse("its writes do not fit its arguments and outputs.");
    }
  }

  void add_value(const Json& json) {
    const ValueId id = graph_.add(read_dtype(json.at("dtype")), read_sizes(json.at("shape")),
                                  read_sizes(json.at("strides")));
    Value& value = graph_.values[id];
    if (value.shape.size() != value.strides.size()) refuse("value ", id, " has a bad layout.");
    if (json.contains("base")) {
      value.base = graph_.values.at(json["base"]).base;
      value.offset = read_size(json.at("offset"));
    } else if (json.contains("constant")) {
      const std::size_t at = json["constant"];
      if (at >= constants_.size() || constant_bytes_[at] != spanned_bytes(value, {})) {
        refuse("constant ", at, " is missing, or has the wrong size.");
      }
      value.constant = constants_[at];
    }
    defined_.push_back(value.constant.has_value());
  }

  ValueId define(ValueId id) {
    if (graph_.values.at(id).base != id || defined_[id]) refuse("value ", id, " is defined twice.");
    defined_[id] = true;
    return id;
  }

  [[nodiscard]] ValueId use(ValueId id) const {
    if (!defined_[graph_.values.at(id).base]) refuse("value ", id, " is used before it is made.");
    return id;
  }

  void add_node(const Json& json) {
    Node node{.name = json.at("name"), .modules = {json.value("module", "")}};
    for (const Json& operand : json.at("operands")) node.operands.push_back(use(operand));
    Call call{.op = json.at("op"), .pure = json.at("pure"), .default_float = graph_.default_float};
    for (const auto& [name, argument] : json.at("arguments").items()) {
      call.arguments.emplace_back(name, read_attribute(argument, node.operands.size()));
    }
    for (const Json& result : json.at("results")) {
      call.picks.push_back(result.at(0));
      node.results.push_back(define(result.at(1)));
    }
    node.work = std::move(call);
    match_call(graph_, node);
    if (node.match() != nullptr && node.match()->rewrite) {
      for (const Size& need : node.match()->rewrite->needs) {
        graph_.checks.push_back(
            {greatest(need + 1, 0),
             concat("sizes at which ", in_quotes(node.name), " fits its operands")});
      }
    }
    graph_.nodes.push_back(std::move(node));
  }

  std::span<const Constant> constants_;
  std::span<const std::size_t> constant_bytes_;
  Graph graph_;
  std::vector<bool> defined_;
};

}  // namespace

Graph read_graph(std::string_view json, std::span<const Constant> constants,
                 std::span<const std::size_t> constant_bytes, const std::string& source) {
  try {
    check_depth(json);
    return Reader(constants, constant_bytes).read(Json::parse(json));
  } catch (const std::exception& error) {
    refuse(source, ": cannot read the compiled graph: ", error.what());
  }
}

}  // namespace opbridge
