// The JSON graph of a region that is offloaded to a library, as TVM writes it for BNNS and oneDNN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace opbridge {

struct Region {
  /// One output of an earlier node.
  struct Entry {
    std::size_t node = 0;
    std::size_t output = 0;
  };

  struct Node {
    /// `input`, `const` or `kernel`.
    std::string op;
    /// A constant's, or a kernel's operator or composite.
    std::string name;
    std::vector<Entry> inputs;
    /// Both by output, of which there is at least one.
    std::vector<std::vector<std::int64_t>> shapes;
    std::vector<std::string> dtypes;
    /// Those that are unset are left out.
    std::map<std::string, std::vector<std::string>, std::less<>> attributes;
  };

  std::vector<Node> nodes;
  /// The inputs in the order of a call, among the constants.
  std::vector<std::size_t> arguments;
  std::vector<Entry> heads;
  /// Whether it names its function, as TVM has done since 0.12.
  bool has_symbol = false;
};

/// Checks every reference and extent. Throws Error, which does not name the file.
[[nodiscard]] Region read_region(std::string_view json);

}  // namespace opbridge
