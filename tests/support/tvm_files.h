// Writes TVM's files for tests.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "graph/bundle/binary.h"

namespace opbridge::testing {

/// Graph JSON in which every node has one output.
class GraphText {
 public:
  struct Type {
    std::string shape = "4";
    /// Negative for a storage id of its own.
    int pool = -1;
    int device = kDLCPU;
    std::string dtype = "float32";
  };

  /// Both return the node's number.
  int argument(const std::string& name, const Type& type) {
    arguments_.push_back(static_cast<int>(nodes_.size()));
    return add(concat(R"({"op":"null","name":")", name, R"(","inputs":[]})"), type);
  }

  int call(const std::string& function, const std::vector<int>& inputs, const Type& type,
           const std::string& more_attrs = "") {
    return add(concat(R"({"op":"tvm_op","name":")", function, R"(","inputs":)", references(inputs),
                      R"(,"attrs":{"func_name":")", function, '"', more_attrs, "}}"),
               type);
  }

  [[nodiscard]] std::string json(const std::vector<int>& heads) const {
    return concat(R"({"nodes":[)", join(nodes_), R"(],"arg_nodes":[)", join(arguments_),
                  R"(],"heads":)", references(heads), R"(,"attrs":{"shape":["list_shape",[)",
                  join(shapes_), R"(]],"dltype":["list_str",[)", join(dtypes_),
                  R"(]],"storage_id":["list_int",[)", join(pools_),
                  R"(]],"device_index":["list_int",[)", join(devices_), "]]}}");
  }

 private:
  static std::string references(const std::vector<int>& nodes) {
    std::string text;
    for (const int node : nodes) text += concat(text.empty() ? "" : ",", "[", node, ",0]");
    return "[" + text + "]";
  }

  int add(std::string node, const Type& type) {
    const auto number = static_cast<int>(nodes_.size());
    nodes_.push_back(std::move(node));
    shapes_.push_back("[" + type.shape + "]");
    dtypes_.push_back('"' + type.dtype + '"');
    pools_.push_back(type.pool < 0 ? number : type.pool);
    devices_.push_back(type.device);
    return number;
  }

  std::vector<std::string> nodes_, shapes_, dtypes_;
  std::vector<int> arguments_, pools_, devices_;
};

/// The fields, in TVM's encoding: a number, a string, or a list of either.
template <class... Fields>
std::string encoded(const Fields&... fields) {
  BinaryWriter writer;
  const auto add = [&]<class Field>(const Field& field) {
    if constexpr (std::is_integral_v<Field>) {
      writer.number(field);
    } else if constexpr (std::is_convertible_v<Field, std::string_view>) {
      writer.string(field);
    } else {
      writer.number(field.size());
      for (const auto& item : field) writer.copy(encoded(item));
    }
  };
  (add(fields), ...);
  return writer.joined();
}

/// `text` with the first `from` changed to `to`. Throws if there is none.
inline std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

}  // namespace opbridge::testing
