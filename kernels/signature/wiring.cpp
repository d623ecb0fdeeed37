#include "kernels/signature/wiring.h"

#include <algorithm>

#include "kernels/signature/scanner.h"

namespace opbridge {
namespace {

template <class... Parts>
[[noreturn]] void fail(const Signature& backward, const Parameter& at, const Parts&... parts) {
  refuse_at(backward.name, backward.text, at.position, concat("'", at.name, "' ", parts...));
}

Wiring::Source source_of(const Signature& forward, const Signature& backward,
                         const Parameter& input) {
  const std::optional<std::size_t> value = forward.find(input.name);
  const std::optional<std::size_t> differentiated = forward.find_differentiated(input.name);
  const bool gradient = differentiated && forward.is_output(*differentiated);
  if (!value && !gradient) {
    fail(backward, input, "is not a parameter or an output of ", forward.name,
         ", nor grad_ and an output's name");
  }
  if (value && gradient) {
    fail(backward, input, "could be a gradient or a parameter of ", forward.name, "; rename that");
  }
  const Wiring::Source source{value.value_or(differentiated.value_or(0)), gradient, input.optional};
  const Parameter& origin = forward.parameters[source.parameter];
  if (origin.kind != input.kind) fail(backward, input, "has another type in ", forward.name);
  if (origin.optional && !input.optional) {
    fail(backward, input, "may be absent in ", forward.name, ", so mark it with '?'");
  }
  if (origin.mut) {
    fail(backward, input, "is overwritten by ", forward.name, "; keep it in a saved output");
  }
  if (input.mut) fail(backward, input, "belongs to autograd, so it cannot be mut");
  return source;
}

}  // namespace

bool Wiring::takes_gradient_of(std::size_t output) const {
  return std::any_of(sources.begin(), sources.end(), [&](const Source& source) {
    return source.gradient && source.parameter == output;
  });
}

Wiring wire(const Signature& forward, const Signature& backward) {
  Wiring wiring;
  wiring.results.resize(forward.input_count);
  std::size_t returned = 0;
  for (std::size_t index = 0; index < backward.parameters.size(); ++index) {
    const Parameter& parameter = backward.parameters[index];
    if (!backward.is_output(index)) {
      wiring.sources.push_back(source_of(forward, backward, parameter));
    } else if (!parameter.saved) {
      const std::optional<std::size_t> input = forward.find_differentiated(parameter.name);
      if (!input || forward.is_output(*input) || !forward.parameters[*input].is_tensor()) {
        fail(backward, parameter, "is not grad_ and the name of a tensor parameter of ",
             forward.name);
      }
      wiring.results[*input] = returned++;
    }
  }
  return wiring;
}

}  // namespace opbridge
