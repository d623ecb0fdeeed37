#include "graph/tvm/region.h"

#include <nlohmann/json.hpp>

#include "graph/bundle/limits.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

using Json = nlohmann::json;

std::vector<Region::Entry> read_entries(const Json& json, const Region& region) {
  std::vector<Region::Entry> entries;
  for (const Json& item : json) {
    const Region::Entry entry{item.at(0), item.at(1)};
    if (entry.node >= region.nodes.size() ||
        entry.output >= region.nodes[entry.node].shapes.size()) {
      refuse("it reads output ", entry.output, " of node ", entry.node,
             ", which does not exist yet.");
    }
    entries.push_back(entry);
  }
  return entries;
}

std::vector<std::int64_t> read_shape(const Json& json, const std::string& node) {
  std::vector<std::int64_t> shape;
  double elements = 1;
  for (const Json& extent : json) {
    elements *= static_cast<double>(shape.emplace_back(extent.get<std::int64_t>()));
    if (elements < 1 || elements > limits::kTensorBytes || shape.size() > limits::kRank) {
      refuse("node ", in_quotes(node), " has a shape that is empty, unknown or too large.");
    }
  }
  return shape;
}

Region::Node read_node(const Json& json, const Region& region) {
  Region::Node node{json.at("op"), json.at("name")};
  if (json.contains("inputs")) node.inputs = read_entries(json["inputs"], region);
  for (const auto& [name, wrapped] : json.at("attrs").items()) {
    if (name == "num_inputs" || name == "num_outputs") continue;
    if (!wrapped.is_array() || wrapped.size() != 1 || !wrapped[0].is_array()) {
      refuse("the attribute ", in_quotes(name), " of node ", in_quotes(node.name),
             " is not a list inside a list.");
    }
    const Json& items = wrapped.at(0);
    if (name == "shape") {
      for (const Json& shape : items) node.shapes.push_back(read_shape(shape, node.name));
      continue;
    }
    std::vector<std::string> texts;
    for (const Json& text : items) texts.push_back(text);
    if (name == "dtype") {
      node.dtypes = std::move(texts);
    } else if (texts.size() > 1 || (texts.size() == 1 && !texts[0].empty())) {
      node.attributes[name] = std::move(texts);
    }
  }
  if (node.shapes.empty() || node.shapes.size() != node.dtypes.size()) {
    refuse("node ", in_quotes(node.name), " lacks a shape or a dtype.");
  }
  return node;
}

}  // namespace

Region read_region(std::string_view json) {
  try {
    const Json document = Json::parse(json);
    Region region;
    for (const Json& node : document.at("nodes")) region.nodes.push_back(read_node(node, region));
    for (const Json& node : document.at("arg_nodes")) {
      if (region.arguments.emplace_back(node) >= region.nodes.size())
        refuse("an argument names no node.");
    }
    region.heads = read_entries(document.at("heads"), region);
    region.has_symbol = document.contains("symbol");
    return region;
  } catch (const Json::exception& error) {
    refuse("its JSON is malformed: ", error.what(), ".");
  }
}

}  // namespace opbridge
