// The attributes of one kernel of a region. TVM writes each as a list of strings.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "graph/tvm/region.h"

namespace opbridge::relay {

using Integers = std::vector<std::int64_t>;

/// Remembers which attributes were asked for, so that none is ever ignored. Each reader throws
/// Error, naming the attribute, for a value that it does not take. `unset` is Relay's default.
class Attributes {
 public:
  explicit Attributes(const Region::Node& kernel) : kernel_(kernel) {}

  [[nodiscard]] std::string text(std::string_view name, std::string_view unset);
  [[nodiscard]] double number(std::string_view name, std::optional<double> unset = {});
  [[nodiscard]] bool flag(std::string_view name, bool unset);
  /// At least 1.
  [[nodiscard]] std::int64_t count(std::string_view name, std::int64_t unset);
  /// The attribute `axis`, counted from the front.
  [[nodiscard]] std::size_t axis(std::size_t rank, std::int64_t unset);

  /// One for each axis, or one for all. Each is at least `least`, which is also the default.
  [[nodiscard]] Integers for_axes(std::string_view name, std::size_t axes, std::int64_t least);
  /// What comes before each axis, and then what comes after each.
  [[nodiscard]] Integers padding(std::size_t axes);

  /// For an attribute that repeats what the tensors say.
  void expect(std::string_view name, const Integers& wanted);

  /// Throws Error if the kernel has an attribute that nobody asked for.
  void check_all_read() const;

  [[noreturn]] void unsupported(std::string_view name) const;

 private:
  /// Empty if it is unset.
  const std::vector<std::string>& items(std::string_view name);
  Integers integers(std::string_view name, std::int64_t least, std::int64_t most);

  const Region::Node& kernel_;
  std::set<std::string, std::less<>> read_;
};

}  // namespace opbridge::relay
