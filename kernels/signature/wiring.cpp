#include "kernels/signature/wiring.h"

#include <algorithm>

#include "kernels/signature/scanner.h"

namespace opbridge {
namespace {

template <class... Parts>
[[noreturn]] void fail_at(const Signature& backward, const Parameter& at, const Parts&... parts) {
  refuse_at(backward.name, backward.text, at.position, concat("'", at.name, "' ", parts...));
}

using Kind = Wiring::Source::Kind;

bool has_the_rows_of(const Parameter& a, const Parameter& b) {
  return a.leading == b.leading && (!a.leading || a.extents.size() == b.extents.size());
}

Wiring::Source extent_source(const Signature& forward, const Signature& backward,
                             const Parameter& input, std::size_t variable) {
  if (!input.is_extent())
    fail_at(backward, input, "is an extent of ", forward.name, ", so make it an int");
  if (!forward.always_bound[variable]) {
    fail_at(backward, input, "is dyn or may be unknown in ", forward.name,
            "; take it from a tensor's shape");
  }
  return {Kind::kExtent, variable};
}

Wiring::Source source_of(const Signature& forward, const Signature& backward,
                         const Parameter& input) {
  const std::optional<std::size_t> value = forward.find(input.name);
  const std::optional<std::size_t> differentiated = forward.find_differentiated(input.name);
  const bool gradient = differentiated && forward.is_output(*differentiated);
  if (!value && !gradient) {
    if (const auto variable = forward.find_variable(input.name)) {
      return extent_source(forward, backward, input, *variable);
    }
    fail_at(backward, input, "is not a parameter, an output or an extent of ", forward.name,
            ", nor grad_ and an output's name");
  }
  if (value && gradient) {
    fail_at(backward, input, "could be a gradient or a parameter of ", forward.name,
            "; rename that");
  }
  const std::size_t index = value.value_or(differentiated.value_or(0));
  const Kind kind = gradient                   ? Kind::kGradient
                    : forward.is_output(index) ? Kind::kOutput
                                               : Kind::kInput;
  const Parameter& origin = forward.parameters[index];
  if (origin.list || input.list)
    fail_at(backward, input, "is a list, which a backward cannot take");
  if (input.random) fail_at(backward, input, "would be drawn again. Write it as int64[n]");
  if (origin.kind != input.kind || origin.choices != input.choices ||
      origin.items.size() != input.items.size()) {
    fail_at(backward, input, "has another type in ", forward.name);
  }
  if (origin.optional && !input.optional) {
    fail_at(backward, input, "may be absent in ", forward.name, ", so mark it with '?'");
  }
  if (origin.mut) {
    fail_at(backward, input, "is overwritten by ", forward.name, "; keep it in a saved output");
  }
  if (input.mut) fail_at(backward, input, "belongs to autograd, so it cannot be mut");
  return {kind, index, input.optional};
}

}  // namespace

bool Wiring::takes_gradient_of(std::size_t output) const {
  return std::any_of(sources.begin(), sources.end(), [&](const Source& source) {
    return source.kind == Kind::kGradient && source.index == output;
  });
}

Wiring wire(const Signature& forward, const Signature& backward) {
  Wiring wiring;
  wiring.results.resize(forward.input_count);
  std::size_t returned = 0;
  for (std::size_t index = 0; index < backward.parameters.size(); ++index) {
    const Parameter& parameter = backward.parameters[index];
    if (!backward.is_output(index)) {
      const auto& source = wiring.sources.emplace_back(source_of(forward, backward, parameter));
      wiring.follows_rows &= source.kind == Kind::kExtent ||
                             has_the_rows_of(parameter, forward.parameters[source.index]);
    } else if (parameter.saved) {
      wiring.follows_rows &= parameter.leading;
    } else {
      const std::optional<std::size_t> input = forward.find_differentiated(parameter.name);
      if (!input || forward.is_output(*input) || !forward.parameters[*input].is_tensor() ||
          forward.parameters[*input].list) {
        fail_at(backward, parameter, "is not grad_ and the name of a tensor parameter of ",
                forward.name);
      }
      wiring.results[*input] = returned++;
      wiring.follows_rows &=
          has_the_rows_of(parameter, forward.parameters[*input]) && !parameter.is_dynamic();
    }
  }
  return wiring;
}

}  // namespace opbridge
