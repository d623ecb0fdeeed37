#include "graph/runtime/describe.h"

#include <elf.h>

#include <nlohmann/json.hpp>
#include <numeric>

#include "graph/compiler/compiled_program.h"
#include "graph/tvm/blob.h"
#include "graph/tvm/tvm_program.h"
#include "graph/tvm/tvm_type.h"

namespace opbridge {
namespace {

using Json = nlohmann::json;

Json tensor_json(const std::string& name, DLDataType dtype,
                 const std::vector<std::int64_t>& shape) {
  return {{"name", name}, {"shape", shape}, {"dtype", tvm_dtype_name(dtype)}};
}

Json entry_json(const TvmGraph& graph, std::uint32_t entry) {
  return tensor_json(graph.name_of(entry), graph.entries[entry].dtype, graph.entries[entry].shape);
}

void add_tensors(const std::vector<StoredTensor>& tensors, Json& out) {
  Json& list = out["tensors"] = Json::array();
  std::uint64_t bytes = 0;
  for (const StoredTensor& tensor : tensors) {
    list.push_back(tensor_json(tensor.name, tensor.dtype, tensor.shape));
    bytes += tensor.data.size();
  }
  out["tensor_bytes"] = bytes;
}

/// Edges are positions in `values`.
void add_node_list(const TvmGraph& graph, Json& out) {
  Json& values = out["values"] = Json::array();
  for (std::uint32_t at = 0; at < graph.entries.size(); ++at) {
    values.emplace_back(entry_json(graph, at))["node"] = graph.entries[at].node;
  }
  Json& nodes = out["node_list"] = Json::array();
  for (const TvmGraph::Node& node : graph.nodes) {
    nodes.push_back({{"name", node.name}, {"function", node.function}, {"inputs", node.inputs}});
  }
  out["heads"] = graph.heads;
}

void add_graph(const TvmProgram::Text& text, const std::string& name, bool list_nodes, Json& out) {
  const TvmGraph graph = parse_tvm_graph(text.graph_json, name);
  if (!text.module_name.empty()) out["module_name"] = text.module_name;
  out["nodes"] = graph.nodes.size();
  out["kernel_nodes"] = graph.nodes.size() - graph.arguments.size();
  out["storage_bytes"] = std::reduce(graph.pool_bytes.begin(), graph.pool_bytes.end());
  Json& inputs = out["inputs"] = Json::array();
  for (const std::uint32_t entry : graph.arguments) {
    if (!text.weights.contains(graph.name_of(entry))) inputs.push_back(entry_json(graph, entry));
  }
  for (const std::uint32_t entry : graph.heads) out["outputs"].push_back(entry_json(graph, entry));
  if (list_nodes) add_node_list(graph, out);
}

void add_blob(const Blob& blob, bool list_nodes, Json& out) {
  for (const Blob::Record& record : blob.records) out["embedded"].push_back(record.key);
  if (!blob.factory) return;
  const Source& json = blob.factory->graph_json;
  TvmProgram::Text text{read_graph_text(json), blob.factory->module_name, {}};
  for (const StoredTensor& tensor : blob.factory->params) text.weights.insert(tensor.name);
  add_graph(text, json.name(), list_nodes, out);
  add_tensors(blob.factory->params, out);
}

void add_module(const Source& source, const std::filesystem::path& path, bool list_nodes,
                Json& out) {
  std::unique_ptr<LibraryImage> image = LibraryImage::read(source, {}, path);
  if (image->elf().exports.contains("opbridge_manifest")) {
    const std::shared_ptr<const Module> module = Module::open(std::move(image));
    out["kernels"] = module->kernel_names();
    if (!module->manifest()) return;
    for (const Signature& op : module->manifest()->ops) out["ops"].push_back(op.name + op.text);
    return;
  }
  Json& kernels = out["kernels"] = Json::array();
  for (const auto& [name, symbol] : image->elf().exports) {
    if (symbol.is_function) kernels.push_back(name);
  }
  if (const auto place = find_blob(*image)) {
    add_blob(read_blob(source.slice(place->offset, place->size)), list_nodes, out);
  }
}

Json value_json(const std::string& name, const Value& value) {
  Json shape = Json::array();
  for (const Size& extent : value.shape) {
    shape.push_back(extent.constant() ? Json(*extent.constant()) : Json(concat(extent)));
  }
  return {{"name", name}, {"shape", shape}, {"dtype", name_of(value.dtype)}};
}

/// As it was imported, with a node for each argument and constant.
void add_compiled_graph(const Graph& graph, bool list_nodes, Json& out) {
  Json nodes = Json::array();
  Json values = Json::array();
  std::vector<std::size_t> positions(graph.values.size());
  const auto add = [&](const std::string& name, const std::string& function,
                       const std::vector<ValueId>& operands, const std::vector<ValueId>& results) {
    Json inputs = Json::array();
    for (const ValueId id : operands) inputs.push_back(positions[graph.values[id].base]);
    for (const ValueId id : results) {
      positions[id] = values.size();
      values.emplace_back(value_json(name, graph.values[id]))["node"] = nodes.size();
    }
    nodes.push_back({{"name", name}, {"function", function}, {"inputs", inputs}});
  };
  out["inputs"] = out["outputs"] = Json::array();
  for (const auto& [name, id, on_cpu] : graph.arguments) {
    if (nodes.size() < graph.input_count)
      out["inputs"].push_back(value_json(name, graph.values[id]));
    add(name, "", {}, {id});
  }
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    if (graph.values[id].constant) add("constant", "", {}, {id});
  }
  for (const Node& node : graph.nodes) {
    add(node.name, std::get<Call>(node.work).op, node.operands, node.results);
  }
  Json heads = Json::array();
  for (const ValueId id : graph.results()) {
    const std::size_t head = heads.emplace_back(positions[graph.values[id].base]);
    out["outputs"].push_back(value_json(values[head]["name"], graph.values[id]));
  }
  out.update({{"nodes", nodes.size()}, {"kernel_nodes", graph.nodes.size()}});
  if (list_nodes) out.update({{"node_list", nodes}, {"values", values}, {"heads", heads}});
}

void add_bundle(const Bundle& bundle, bool list_nodes, Json& out) {
  out["format_version"] = kBundleVersion;
  out["graph_kind"] = bundle.kind();
  for (const auto& [name, section] : bundle.sections()) out["sections"][name] = section.size();
  if (bundle.kind() == TvmProgram::kKind) {
    add_graph(TvmProgram::Text::read(bundle), bundle.name(), list_nodes, out);
  } else if (bundle.kind() == CompiledProgram::kKind) {
    add_compiled_graph(CompiledProgram::outline(bundle), list_nodes, out);
  }
  if (bundle.sections().contains(kWeightsSection))
    add_tensors(read_params(bundle.section(kWeightsSection)), out);
}

/// A blob on its own starts with the size of the rest.
bool is_blob(const Source& source) {
  const std::uint64_t rest = source.size() - sizeof(rest);
  return source.starts_with({reinterpret_cast<const char*>(&rest), sizeof(rest)});
}

}  // namespace

std::string describe_file(const std::filesystem::path& path, bool list_nodes) {
  const Source source = Source::open(path);
  Json out;
  if (source.starts_with(kBundleMagic)) {
    out["kind"] = "bundle";
    add_bundle(Bundle(source), list_nodes, out);
  } else if (source.starts_with(kParamsMagic)) {
    out["kind"] = "params";
    add_tensors(read_params(source), out);
  } else if (source.starts_with(ELFMAG)) {
    out["kind"] = "module";
    add_module(source, path, list_nodes, out);
  } else if (is_blob(source)) {
    out["kind"] = "blob";
    add_blob(read_blob(source), list_nodes, out);
  } else {
    out["kind"] = "graph";
    add_graph({read_graph_text(source), {}, {}}, source.name(), list_nodes, out);
  }
  return out.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace opbridge
