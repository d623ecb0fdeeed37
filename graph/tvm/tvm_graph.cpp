#include "graph/tvm/tvm_graph.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>
#include <utility>

#include "graph/bundle/limits.h"
#include "graph/tvm/graph_json.h"
#include "graph/tvm/tvm_type.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

void check_text_size(std::size_t bytes, const std::string& name) {
  if (bytes <= limits::kGraphTextBytes) return;
  refuse(name, ": it has ", bytes, " bytes, and the limit for a graph's JSON is ",
         limits::kGraphTextBytes, ".");
}

class Validator {
 public:
  Validator(GraphJson json, const std::string& name) : json_(std::move(json)), name_(name) {}

  TvmGraph validate() && {
    add_nodes();
    add_entries();
    add_inputs();
    add_arguments();
    if (json_.heads.empty()) fail("heads is empty, so the graph has no outputs.");
    for (std::size_t at = 0; at < json_.heads.size(); ++at) {
      graph_.heads.push_back(entry_of(json_.heads[at], [&] { return concat("heads[", at, "]"); }));
    }
    graph_.special_scope = std::move(json_.special_scope);
    return std::move(graph_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(name_, ": ", parts..., " Export the graph again.");
  }

  [[nodiscard]] std::string place(std::size_t node) const {
    return concat("nodes[", node, "] (", in_quotes(graph_.nodes[node].name), ")");
  }

  void check_node(std::size_t at) const {
    const GraphJson::Node& node = json_.nodes[at];
    if (node.op == "null") {
      if (!node.inputs.empty()) fail(place(at), " is an argument, but has inputs.");
      return;
    }
    if (node.op != "tvm_op") {
      fail(place(at), " has op ", in_quotes(node.op),
           ". A compiled graph has only null and tvm_op.");
    }
    if (node.func_name.empty()) fail(place(at), " has no func_name.");
    if (node.num_inputs && std::cmp_not_equal(*node.num_inputs, node.inputs.size())) {
      fail(place(at), " has num_inputs ", *node.num_inputs, " but lists ", node.inputs.size(), ".");
    }
    if (node.num_outputs < 0 || std::cmp_greater(node.num_outputs, limits::kListItems)) {
      fail(place(at), " has num_outputs ", node.num_outputs, ".");
    }
  }

  void add_nodes() {
    GraphJson::Numbers rows{0};
    graph_.nodes.reserve(json_.nodes.size());
    for (std::size_t at = 0; at < json_.nodes.size(); ++at) {
      GraphJson::Node& stated = json_.nodes[at];
      TvmGraph::Node& node = graph_.nodes.emplace_back();
      node.name = std::move(stated.name);
      check_node(at);
      if (stated.op != "null") {
        node.function = std::move(stated.func_name);
        node.flatten = stated.flatten_data != 0;
        node.output_count = static_cast<std::uint32_t>(stated.num_outputs);
      }
      node.first_output = static_cast<std::uint32_t>(rows.back());
      rows.push_back(rows.back() + node.output_count);
    }
    const auto check_length = [&](const char* key, std::size_t length) {
      if (std::cmp_equal(length, rows.back())) return;
      fail("attrs.", key, " has ", length, " items, but the nodes have ", rows.back(), " outputs.");
    };
    check_length("shape", json_.shape.size());
    check_length("dltype", json_.dltype.size());
    check_length("storage_id", json_.storage_id.size());
    if (!json_.device_index.empty()) check_length("device_index", json_.device_index.size());
    if (!json_.node_row_ptr.empty() && json_.node_row_ptr != rows) {
      fail("node_row_ptr[", std::ranges::mismatch(rows, json_.node_row_ptr).in1 - rows.begin(),
           "] disagrees with the nodes' numbers of outputs.");
    }
  }

  void add_entries() {
    graph_.entries.reserve(json_.shape.size());
    for (std::uint32_t node = 0; node < graph_.nodes.size(); ++node) {
      for (std::uint32_t left = graph_.nodes[node].output_count; left != 0; --left) add_entry(node);
    }
    std::uint64_t total = 0;
    for (const std::uint64_t bytes : graph_.pool_bytes) total += bytes;
    if (total > limits::kTensorBytes) {
      fail("its pools take ", total, " bytes, and the limit is ", limits::kTensorBytes, ".");
    }
  }

  void add_entry(std::uint32_t node) {
    const std::size_t at = graph_.entries.size();
    const DLDataType dtype = json_.dltype[at];
    const auto lanes = static_cast<std::uint64_t>(std::abs(static_cast<std::int16_t>(dtype.lanes)));
    const auto bytes = checked_bytes(json_.shape[at], (dtype.bits * lanes + 7) / 8);
    if (!bytes) {
      fail("attrs.shape[1][", at, "], an output of ", place(node), ", is [", join(json_.shape[at]),
           "], which is negative or past the limit of ", limits::kTensorBytes, " bytes.");
    }
    const std::uint32_t pool = pool_of(json_.storage_id[at], node);
    graph_.pool_bytes[pool] = std::max(graph_.pool_bytes[pool], *bytes);
    graph_.entries.push_back({dtype, std::move(json_.shape[at]), *bytes, node, pool,
                              json_.storage_id[at],
                              json_.device_index.empty() ? 0 : json_.device_index[at]});
  }

  /// Pools are numbered afresh, so that a large id costs nothing. NNVM gave arguments negative ids.
  std::uint32_t pool_of(std::int64_t id, std::uint32_t node) {
    const auto fresh = static_cast<std::uint32_t>(graph_.pool_bytes.size());
    if (id < 0 && !graph_.nodes[node].is_argument()) {
      fail("attrs.storage_id gives an output of ", place(node), " the id ", id, ".");
    }
    const std::uint32_t pool = id < 0 ? fresh : pools_.emplace(id, fresh).first->second;
    if (pool == fresh) graph_.pool_bytes.push_back(0);
    return pool;
  }

  template <class Where>
  [[nodiscard]] std::uint32_t entry_of(GraphJson::Reference reference, const Where& where) const {
    if (reference.node < 0 || std::cmp_greater_equal(reference.node, graph_.nodes.size())) {
      fail(where(), " refers to node ", reference.node, ", but there are ", graph_.nodes.size(),
           ".");
    }
    const auto node = static_cast<std::size_t>(reference.node);
    if (reference.output < 0 || reference.output >= graph_.nodes[node].output_count) {
      fail(where(), " refers to output ", reference.output, " of ", place(node), ", which has ",
           graph_.nodes[node].output_count, ".");
    }
    return graph_.nodes[node].first_output + static_cast<std::uint32_t>(reference.output);
  }

  void add_inputs() {
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) {
      for (const GraphJson::Reference reference : json_.nodes[at].inputs) {
        const std::uint32_t entry = entry_of(reference, [&] { return place(at); });
        const std::uint32_t producer = graph_.entries[entry].node;
        if (producer >= at && !graph_.nodes[producer].is_argument()) {
          fail(place(at), " reads ", place(producer),
               ", which has not run yet: the graph has a cycle or is out of order.");
        }
        graph_.nodes[at].inputs.push_back(entry);
      }
    }
  }

  void add_arguments() {
    std::set<std::string_view> names;
    std::vector<bool> listed(graph_.nodes.size());
    for (const std::int64_t stated : json_.arg_nodes) {
      const auto where = [&] { return concat("arg_nodes[", graph_.arguments.size(), "]"); };
      const std::uint32_t entry = entry_of({stated, 0}, where);
      const std::uint32_t node = graph_.entries[entry].node;
      if (!graph_.nodes[node].is_argument()) fail(where(), " is ", place(node), ", a kernel.");
      if (!names.insert(graph_.nodes[node].name).second) {
        fail(where(), " is a second argument named ", in_quotes(graph_.nodes[node].name), ".");
      }
      listed[node] = true;
      graph_.arguments.push_back(entry);
    }
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) {
      if (graph_.nodes[at].is_argument() && !listed[at]) fail(place(at), " is not in arg_nodes.");
    }
  }

  GraphJson json_;
  const std::string& name_;
  TvmGraph graph_;
  std::map<std::int64_t, std::uint32_t> pools_;
};

}  // namespace

TvmGraph parse_tvm_graph(std::string_view text, const std::string& name) {
  check_text_size(text.size(), name);
  return Validator(read_graph_json(text, name), name).validate();
}

std::string read_graph_text(const Source& source) {
  check_text_size(source.size(), source.name());
  return source.read_all();
}

}  // namespace opbridge
