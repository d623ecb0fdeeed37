// The first half of parse_tvm_graph: the fields of the JSON, with their types checked and their
// meaning not yet.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace opbridge {

struct GraphJson {
  using Numbers = std::vector<std::int64_t>;

  struct Reference {
    std::int64_t node = 0;
    std::int64_t output = 0;
  };

  struct Node {
    std::string op;
    std::string name;
    std::string func_name;
    std::optional<std::int64_t> num_inputs;
    std::int64_t num_outputs = 1;
    std::int64_t flatten_data = 0;
    std::vector<Reference> inputs;
  };

  std::vector<Node> nodes;
  Numbers arg_nodes;
  std::vector<Reference> heads;
  Numbers node_row_ptr;

  /// By entry.
  std::vector<Numbers> shape;
  std::vector<DLDataType> dltype;
  Numbers storage_id;
  Numbers device_index;
  std::string special_scope;
};

/// Takes one pass and builds no document, so that memory goes only to the fields above.
[[nodiscard]] GraphJson read_graph_json(std::string_view text, const std::string& name);

}  // namespace opbridge
