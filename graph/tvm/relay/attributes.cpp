#include "graph/tvm/relay/attributes.h"

#include <charconv>
#include <cmath>

#include "graph/bundle/limits.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge::relay {
namespace {

template <class Number>
std::optional<Number> parsed(const std::string& text) {
  Number number = 0;
  const char* const end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

Integers repeated(const Integers& items, std::size_t count) {
  Integers result;
  while (result.size() < count) result.insert(result.end(), items.begin(), items.end());
  return result;
}

}  // namespace

const std::vector<std::string>& Attributes::items(std::string_view name) {
  static const std::vector<std::string> kUnset;
  read_.emplace(name);
  const auto found = kernel_.attributes.find(name);
  return found == kernel_.attributes.end() ? kUnset : found->second;
}

Integers Attributes::integers(std::string_view name, std::int64_t least, std::int64_t most) {
  Integers result;
  for (const std::string& item : items(name)) {
    const std::optional<std::int64_t> integer = parsed<std::int64_t>(item);
    if (!integer || *integer < least || *integer > most) unsupported(name);
    result.push_back(*integer);
  }
  return result;
}

std::string Attributes::text(std::string_view name, std::string_view unset) {
  const std::vector<std::string>& given = items(name);
  if (given.size() > 1) unsupported(name);
  return given.empty() ? std::string(unset) : given[0];
}

double Attributes::number(std::string_view name, std::optional<double> unset) {
  const std::string given = text(name, "");
  const std::optional<double> number = given.empty() ? unset : parsed<double>(given);
  if (!number || std::isnan(*number)) unsupported(name);
  return *number;
}

bool Attributes::flag(std::string_view name, bool unset) {
  const std::string given = text(name, unset ? "1" : "0");
  if (given != "0" && given != "1") unsupported(name);
  return given == "1";
}

std::int64_t Attributes::count(std::string_view name, std::int64_t unset) {
  const Integers given = integers(name, 1, limits::kTensorBytes);
  if (given.size() > 1) unsupported(name);
  return given.empty() ? unset : given[0];
}

std::size_t Attributes::axis(std::size_t rank, std::int64_t unset) {
  const auto axes = static_cast<std::int64_t>(rank);
  const std::optional<std::int64_t> given = parsed<std::int64_t>(text("axis", concat(unset)));
  if (!given || *given < -axes || *given >= axes) unsupported("axis");
  return static_cast<std::size_t>(*given < 0 ? *given + axes : *given);
}

Integers Attributes::for_axes(std::string_view name, std::size_t axes, std::int64_t least) {
  const Integers given = integers(name, least, limits::kWindowSetting);
  if (given.size() > 1 && given.size() != axes) unsupported(name);
  return repeated(given.empty() ? Integers{least} : given, axes);
}

Integers Attributes::padding(std::size_t axes) {
  const bool has_both_sides = items("padding").size() == 2 * axes;
  return repeated(for_axes("padding", has_both_sides ? 2 * axes : axes, 0), 2 * axes);
}

void Attributes::expect(std::string_view name, const Integers& wanted) {
  const Integers given = integers(name, 1, limits::kTensorBytes);
  if (!given.empty() && given != wanted) unsupported(name);
}

void Attributes::check_all_read() const {
  for (const auto& [name, given] : kernel_.attributes) {
    if (read_.contains(name)) continue;
    refuse("opbridge does not know the attribute ", in_quotes(name), " of ",
           in_quotes(kernel_.name), ".");
  }
}

void Attributes::unsupported(std::string_view name) const {
  const auto found = kernel_.attributes.find(name);
  refuse("opbridge cannot run ", in_quotes(kernel_.name), " with ", name, " ",
         found == kernel_.attributes.end() ? "unset" : in_quotes(join(found->second)), ".");
}

}  // namespace opbridge::relay
