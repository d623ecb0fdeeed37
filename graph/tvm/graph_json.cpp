#include "graph/tvm/graph_json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "graph/bundle/limits.h"
#include "graph/tvm/tvm_type.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

/// What a JSON value means, from where it stands.
enum class Role : std::uint8_t {
  kIgnored,
  kGraph,
  kNodes,
  kNode,
  kOp,
  kName,
  kNodeAttrs,
  kFuncName,
  kNumInputs,
  kNumOutputs,
  kFlattenData,
  kInputs,
  kHeads,
  kReference,
  kArgNodes,
  kRowPointers,
  kGraphAttrs,
  kTaggedShapes,
  kTaggedDTypes,
  kTaggedStorageIds,
  kTaggedDevices,
  kTaggedScopes,
  kShapes,
  kDTypeList,
  kStorageIds,
  kDevices,
  kScopes,
  kShape,
  kDType,
  kScope,
  kInteger,
};

enum Type : std::uint8_t { kObject = 1, kList = 2, kString = 4, kWhole = 8, kOther = 16 };

struct Rule {
  Role parent;
  /// Empty for the items of a list.
  std::string_view key;
  Role role;
  int types;
  bool required = false;
};

using enum Role;

constexpr auto kRules = std::to_array<Rule>({
    {kGraph, "nodes", kNodes, kList, true},
    {kGraph, "arg_nodes", kArgNodes, kList, true},
    {kGraph, "heads", kHeads, kList, true},
    {kGraph, "node_row_ptr", kRowPointers, kList},
    {kGraph, "attrs", kGraphAttrs, kObject, true},
    {kNodes, "", kNode, kObject},
    {kNode, "op", kOp, kString, true},
    {kNode, "name", kName, kString, true},
    {kNode, "inputs", kInputs, kList},
    {kNode, "attrs", kNodeAttrs, kObject},
    {kNode, "attr", kNodeAttrs, kObject},
    {kNodeAttrs, "func_name", kFuncName, kString},
    {kNodeAttrs, "num_inputs", kNumInputs, kString | kWhole},
    {kNodeAttrs, "num_outputs", kNumOutputs, kString | kWhole},
    {kNodeAttrs, "flatten_data", kFlattenData, kString | kWhole},
    {kInputs, "", kReference, kList},
    {kHeads, "", kReference, kList},
    {kReference, "", kInteger, kWhole},
    {kArgNodes, "", kInteger, kWhole},
    {kRowPointers, "", kInteger, kWhole},
    {kGraphAttrs, "shape", kTaggedShapes, kList, true},
    {kGraphAttrs, "dltype", kTaggedDTypes, kList, true},
    {kGraphAttrs, "storage_id", kTaggedStorageIds, kList, true},
    {kGraphAttrs, "device_index", kTaggedDevices, kList},
    {kGraphAttrs, "storage_scope", kTaggedScopes, kList},
    {kTaggedShapes, "", kShapes, kList},
    {kTaggedDTypes, "", kDTypeList, kList},
    {kTaggedStorageIds, "", kStorageIds, kList},
    {kTaggedDevices, "", kDevices, kList},
    {kTaggedScopes, "", kScopes, kList},
    {kShapes, "", kShape, kList},
    {kShape, "", kInteger, kWhole},
    {kDTypeList, "", kDType, kString | kList},
    {kDType, "", kInteger, kWhole},
    {kStorageIds, "", kInteger, kWhole},
    {kDevices, "", kInteger, kWhole},
    {kScopes, "", kScope, kString},
});

constexpr Rule kRootRule{kIgnored, "", kGraph, kObject};
constexpr Rule kTagRule{kIgnored, "", kIgnored, kString};
constexpr Rule kIgnoreRule{kIgnored, "", kIgnored, ~0};

/// The graph's attributes are pairs of a tag, such as "list_int", and a value.
constexpr bool is_tagged(Role role) { return role >= kTaggedShapes && role <= kTaggedScopes; }

constexpr std::uint64_t bit(Role role) { return std::uint64_t{1} << static_cast<int>(role); }

const char* describe(int types) {
  if ((types & kObject) != 0) return "an object";
  if ((types & kString) != 0) return "a string";
  return (types & kList) != 0 ? "a list" : "a whole number that fits in 64 bits";
}

/// The members in lower case are those that nlohmann::json's SAX parser calls.
class Reader {
 public:
  explicit Reader(const std::string& name) : name_(name) {}

  GraphJson finish() { return std::move(graph_); }

  bool null() { return other(); }
  bool boolean(bool /*value*/) { return other(); }
  bool binary(nlohmann::json::binary_t& /*value*/) { return other(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return other(); }

  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? number_integer(static_cast<std::int64_t>(value))
                                              : other();
  }

  bool number_integer(std::int64_t value) {
    take_integer(enter(kWhole), value);
    return true;
  }

  bool string(std::string& text) {
    const Role role = enter(kString);
    if (role != kIgnored && text.size() > limits::kNameBytes) {
      fail("is longer than the limit of ", limits::kNameBytes, " bytes.");
    }
    take_string(role, text);
    return true;
  }

  bool key(std::string& text) {
    stack_.back().key = text;
    return true;
  }

  bool start_object(std::size_t /*size*/) { return open(kObject); }
  bool start_array(std::size_t /*size*/) { return open(kList); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) {
    // The text starts with the library's own error code, and may end with the whole of a long
    // token.
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);
    refuse(name_,
           ": it is not valid JSON: ", reason.substr(0, reason.find("; last read")).substr(0, 300),
           ". Pass the whole text of TVM's get_graph_json, in UTF-8.");
  }

 private:
  struct Level {
    Role role;
    bool is_object;
    std::size_t items = 0;
    std::uint64_t roles_seen = 0;
    std::string key;
  };

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::string path;
    for (const Level& level : stack_) {
      path += level.is_object ? concat(path.empty() ? "" : ".", level.key.substr(0, 40))
                              : concat('[', level.items - 1, ']');
    }
    refuse(name_, ": ", path.empty() ? "the graph" : path, " ", parts...);
  }

  [[nodiscard]] const Rule& next_rule() const {
    if (stack_.empty()) return kRootRule;
    const Level& parent = stack_.back();
    if (parent.role == kIgnored) return kIgnoreRule;
    if (is_tagged(parent.role) && parent.items == 1) return kTagRule;
    const auto* rule = std::ranges::find_if(kRules, [&](const Rule& candidate) {
      return candidate.parent == parent.role && candidate.key == parent.key;
    });
    return rule == kRules.end() ? kIgnoreRule : *rule;
  }

  Role enter(Type type) {
    if (!stack_.empty() && ++stack_.back().items > limits::kListItems) {
      fail("is past the limit of ", limits::kListItems, " items in one list.");
    }
    const Rule& rule = next_rule();
    if ((rule.types & type) == 0) fail("should be ", describe(rule.types), ".");
    if (!rule.key.empty()) {
      if ((stack_.back().roles_seen & bit(rule.role)) != 0) fail("is given twice.");
      stack_.back().roles_seen |= bit(rule.role);
    }
    return rule.role;
  }

  bool other() {
    enter(kOther);
    return true;
  }

  bool open(Type type) {
    const Role role = enter(type);
    if (stack_.size() == limits::kJsonDepth) {
      fail("is nested past the limit of ", limits::kJsonDepth, " levels.");
    }
    if (role == kNode) graph_.nodes.emplace_back();
    stack_.push_back({role, type == kObject});
    return true;
  }

  bool close() {
    const Level level = std::move(stack_.back());
    stack_.pop_back();
    if (level.is_object) {
      for (const Rule& rule : kRules) {
        if (rule.parent == level.role && rule.required &&
            (level.roles_seen & bit(rule.role)) == 0) {
          fail("has no \"", rule.key, "\". Pass a graph that TVM built for its graph executor.");
        }
      }
    } else if (is_tagged(level.role) && level.items != 2) {
      fail("should be a pair of a tag and a list.");
    }
    take_numbers(level.role, std::exchange(numbers_, {}));
    return true;
  }

  void take_integer(Role role, std::int64_t value) {
    if (role == kInteger) numbers_.push_back(value);
    if (role == kNumInputs) graph_.nodes.back().num_inputs = value;
    if (role == kNumOutputs) graph_.nodes.back().num_outputs = value;
    if (role == kFlattenData) graph_.nodes.back().flatten_data = value;
  }

  void take_string(Role role, const std::string& text) {
    if (role == kOp) graph_.nodes.back().op = text;
    if (role == kName) graph_.nodes.back().name = text;
    if (role == kFuncName) graph_.nodes.back().func_name = text;
    if (role == kScope && !text.empty() && text != "global") graph_.special_scope = text;
    if (role == kDType) {
      const std::optional<DLDataType> dtype = parse_tvm_dtype(text);
      if (!dtype) fail("is ", in_quotes(text), ", which is not one of TVM's dtypes.");
      graph_.dltype.push_back(*dtype);
    }
    if (role == kNumInputs || role == kNumOutputs || role == kFlattenData) {
      std::int64_t value = 0;
      const char* const end = text.data() + text.size();
      const auto [stop, error] = std::from_chars(text.data(), end, value);
      if (error != std::errc{} || stop != end)
        fail("is ", in_quotes(text), ", not a whole number.");
      take_integer(role, value);
    }
  }

  void take_numbers(Role role, GraphJson::Numbers numbers) {
    switch (role) {
      case kArgNodes:
        graph_.arg_nodes = std::move(numbers);
        break;
      case kRowPointers:
        graph_.node_row_ptr = std::move(numbers);
        break;
      case kStorageIds:
        graph_.storage_id = std::move(numbers);
        break;
      case kDevices:
        graph_.device_index = std::move(numbers);
        break;
      case kDType:
        graph_.dltype.push_back(dtype_from(numbers));
        break;
      case kShape:
        if (numbers.size() > limits::kRank) {
          fail("has ", numbers.size(), " axes, and the limit is ", limits::kRank, ".");
        }
        graph_.shape.push_back(std::move(numbers));
        break;
      case kReference:
        if (numbers.size() != 2 && numbers.size() != 3) {
          fail("should be [node, output] or [node, output, version].");
        }
        (stack_.back().role == kHeads ? graph_.heads : graph_.nodes.back().inputs)
            .push_back({numbers[0], numbers[1]});
        break;
      default:
        break;
    }
  }

  [[nodiscard]] DLDataType dtype_from(const GraphJson::Numbers& numbers) const {
    if (numbers.size() != 3 || !std::in_range<std::uint8_t>(numbers[0]) || numbers[1] < 1 ||
        numbers[1] > UINT8_MAX || numbers[2] < 1 || numbers[2] > INT16_MAX) {
      fail("should be a dtype's name, or [code, bits, lanes].");
    }
    return {static_cast<std::uint8_t>(numbers[0]), static_cast<std::uint8_t>(numbers[1]),
            static_cast<std::uint16_t>(numbers[2])};
  }

  const std::string& name_;
  GraphJson graph_;
  std::vector<Level> stack_;
  /// The items of the innermost list, if it is one of numbers.
  GraphJson::Numbers numbers_;
};

}  // namespace

GraphJson read_graph_json(std::string_view text, const std::string& name) {
  Reader reader(name);
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &reader);
  return reader.finish();
}

}  // namespace opbridge
