#include "kernels/signature/resolve.h"

#include <algorithm>
#include <bitset>

#include "kernels/signature/scanner.h"

namespace opbridge {
namespace {

using Variables = std::bitset<kMaxExtentVariables>;

/// What a call is sure to know once some of its inputs are bound.
struct Known {
  Variables extents;
  std::bitset<kMaxDTypeVariables> dtypes;
  bool leading = false;
};

template <class... Parts>
[[noreturn]] void fail(const Signature& signature, std::size_t position, const Parts&... parts) {
  refuse_at(signature.name, signature.text, position, concat(parts...));
}

Variables unknowns_in(const Extent& extent, const Known& known) {
  Variables variables;
  for (const Extent::Term& term : extent.terms) {
    if (term.op == Extent::Op::kVariable) variables.set(static_cast<std::size_t>(term.value));
  }
  return variables & ~known.extents;
}

std::size_t first_of(const Variables& variables) {
  std::size_t index = 0;
  while (!variables[index]) ++index;
  return index;
}

/// Whether the extent is `a * variable + b`, with `a` and `b` free of the variable.
bool is_linear(const Extent& extent, std::size_t variable) {
  constexpr int kNonlinear = 2;
  std::vector<int> degrees;
  for (const Extent::Term& term : extent.terms) {
    using enum Extent::Op;
    if (term.op == kNumber || term.op == kVariable) {
      degrees.push_back(term.op == kVariable && static_cast<std::size_t>(term.value) == variable);
      continue;
    }
    const int left = degrees[term.left];
    const int right = degrees[term.right];
    if (term.op == kAdd || term.op == kSubtract) {
      degrees.push_back(std::max(left, right));
    } else {
      degrees.push_back(term.op == kMultiply || left + right == 0 ? left + right : kNonlinear);
    }
  }
  return degrees.back() == 1;
}

[[noreturn]] void fail_unknown(const Signature& signature, const Extent& extent,
                               const Known& known) {
  fail(signature, extent.position, "nothing determines ",
       signature.variables[first_of(unknowns_in(extent, known))],
       ". Make it an int parameter, or an axis of a parameter that is not optional");
}

/// Orders the axes of `inputs` so that each can be solved or checked from those before it.
void plan_steps(Signature& signature, const std::vector<std::size_t>& inputs, Known& known) {
  std::vector<BindStep> pending;
  for (const std::size_t input : inputs) {
    const Parameter& parameter = signature.parameters[input];
    if (!parameter.dtype) known.dtypes.set(parameter.variable);
    known.leading |= parameter.leading;
    for (std::size_t axis = 0; axis < parameter.extents.size(); ++axis) {
      pending.push_back({input, axis, std::nullopt});
    }
  }
  const auto extent_of = [&](const BindStep& step) -> const Extent& {
    return signature.parameters[step.parameter].extents[step.axis];
  };
  const auto solves = [&](const BindStep& step) {
    const Variables unknowns = unknowns_in(extent_of(step), known);
    return unknowns.count() == 1 && is_linear(extent_of(step), first_of(unknowns));
  };
  const auto binds = [&](const BindStep& step) {
    return extent_of(step).terms.size() == 1 && solves(step);
  };
  for (;;) {
    auto next = std::find_if(pending.begin(), pending.end(), binds);
    if (next == pending.end()) next = std::find_if(pending.begin(), pending.end(), solves);
    if (next == pending.end()) break;
    const std::size_t unknown = first_of(unknowns_in(extent_of(*next), known));
    known.extents.set(unknown);
    signature.bind_steps.push_back({next->parameter, next->axis, unknown});
    pending.erase(next);
  }
  for (const BindStep& step : pending) {
    if (unknowns_in(extent_of(step), known).any()) fail_unknown(signature, extent_of(step), known);
    signature.bind_steps.push_back(step);
  }
}

void check_output(const Signature& signature, const Parameter& output, const Known& known) {
  if (!output.dtype && !known.dtypes[output.variable]) {
    fail(signature, output.position, "nothing determines the dtype ",
         signature.dtype_variables[output.variable],
         ". Use it in a parameter that is not optional");
  }
  if (output.leading && !known.leading) {
    fail(signature, output.position, "nothing determines '...'. Use it in a parameter too");
  }
  for (const Extent& extent : output.extents) {
    if (!extent.dynamic && unknowns_in(extent, known).any()) fail_unknown(signature, extent, known);
  }
}

/// `bound` is all that some call's inputs determine.
void check_dynamic(const Signature& signature, const Parameter& output, const Variables& bound) {
  for (const Extent& extent : output.extents) {
    if (!extent.dynamic) continue;
    if (bound[extent.variable()]) {
      fail(signature, extent.position, "the parameters determine ", extent.text,
           ", so it is not dyn");
    }
    if (output.optional) fail(signature, output.position, "an output with dyn cannot be optional");
  }
}

std::size_t deciding_input(const Signature& signature, const Parameter& output) {
  const auto input = output.like ? output.like : signature.find_differentiated(output.name);
  if (!input || signature.is_output(*input) || !signature.parameters[*input].optional ||
      !signature.parameters[*input].is_tensor()) {
    fail(signature, output.position,
         "an optional output must be named grad_b, where b is an optional parameter");
  }
  return *input;
}

/// Returns what is known whichever optional inputs are absent.
Known plan_binding(Signature& signature) {
  Known always;
  std::vector<std::size_t> required;
  for (std::size_t index = 0; index < signature.input_count; ++index) {
    const Parameter& input = signature.parameters[index];
    if (input.is_extent()) always.extents.set(input.variable);
    for (const Parameter::Item& item : input.items) {
      if (input.kind == Parameter::Kind::kInt) always.extents.set(item.variable);
    }
    if (input.is_tensor() && !input.optional && !input.random) required.push_back(index);
  }
  if (required.empty()) {
    fail(signature, 0, "an op needs a tensor parameter that is not optional, to select its device");
  }
  plan_steps(signature, required, always);

  std::vector<Known> given(signature.input_count, always);
  Variables ever = always.extents;
  for (std::size_t index = 0; index < signature.parameters.size(); ++index) {
    Parameter& parameter = signature.parameters[index];
    if (signature.is_output(index)) {
      if (parameter.optional) parameter.present_with = deciding_input(signature, parameter);
      check_output(signature, parameter,
                   parameter.optional ? given[parameter.present_with] : always);
      check_dynamic(signature, parameter, ever);
    } else if (parameter.is_tensor() && (parameter.optional || parameter.random)) {
      if (parameter.random) check_output(signature, parameter, always);
      plan_steps(signature, {index}, given[index]);
      ever |= given[index].extents;
    }
  }
  signature.always_bound = always.extents;
  return always;
}

void check_parameters(const Signature& signature) {
  bool after_default = false;
  bool has_leading = false;
  for (std::size_t index = 0; index < signature.parameters.size(); ++index) {
    const Parameter& parameter = signature.parameters[index];
    if (!parameter.is_extent() && signature.find_variable(parameter.name)) {
      fail(signature, parameter.position, "'", parameter.name,
           "' is used as an extent, but is not an int parameter that is always given");
    }
    if (after_default && !signature.is_output(index) && !parameter.default_value &&
        !parameter.optional && !parameter.random) {
      fail(signature, parameter.position, "a parameter with no default follows one that has one");
    }
    if (signature.rowwise && signature.is_written(index) && !parameter.leading) {
      fail(signature, parameter.position, "under @rowwise, all that is written needs '...'");
    }
    if (signature.rowwise && (parameter.random || parameter.is_dynamic())) {
      fail(signature, parameter.position, "rows that share an rng or a dyn extent are not ",
           "independent. Remove @rowwise");
    }
    if (signature.broadcast && parameter.like && parameter.leading) {
      fail(signature, parameter.position, "under @broadcast, '...' may be larger than that of the ",
           "tensor that this is like. Write out its shape");
    }
    after_default |= parameter.default_value.has_value();
    has_leading |= parameter.leading;
  }
  if ((signature.rowwise || signature.broadcast) && !has_leading) {
    fail(signature, 0, "@rowwise and @broadcast apply to '...', which no parameter has");
  }
}

/// Otherwise a tensor's axis would give `stride[2]` its value, as it would any unknown name.
void check_items(const Signature& signature) {
  for (const std::string& variable : signature.variables) {
    const std::size_t bracket = variable.find('[');
    if (bracket == std::string::npos) continue;
    const std::optional<std::size_t> list = signature.find(variable.substr(0, bracket));
    if (list && signature.parameters[*list].kind == Parameter::Kind::kInt &&
        std::stoul(variable.substr(bracket + 1)) < signature.parameters[*list].items.size())
      continue;
    fail(signature, std::min(signature.text.find(variable), signature.text.size()), variable,
         " is not an item of a parameter such as int[2]");
  }
}

void check_call(const Signature& signature, const Known& always) {
  std::vector<bool> passed(signature.parameters.size());
  for (const CallArgument& argument : signature.call) {
    if (argument.source == CallArgument::Source::kParameter) passed[argument.index] = true;
    if (argument.source == CallArgument::Source::kVariable && !always.extents[argument.index]) {
      fail(signature, signature.text.rfind('='), "the call passes ",
           signature.variables[argument.index],
           ", which is dyn, or is determined only by an optional parameter");
    }
  }
  for (std::size_t index = 0; index < passed.size(); ++index) {
    const Parameter& parameter = signature.parameters[index];
    if (passed[index] || !signature.is_written(index) ||
        (parameter.zeros && !parameter.is_dynamic()))
      continue;
    fail(signature, parameter.position, "the call clause leaves out '", parameter.name,
         "', so nothing would write it");
  }
}

}  // namespace

void resolve(Signature& signature) {
  check_parameters(signature);
  check_items(signature);
  check_call(signature, plan_binding(signature));
}

}  // namespace opbridge
