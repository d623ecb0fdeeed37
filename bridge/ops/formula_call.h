// An op's call, as its formula takes it.
#pragma once

#include "bridge/formulas/formula.h"
#include "bridge/ops/bound_call.h"

namespace opbridge {

/// The tensors in order, those of a list among them. The scalars in order, with a list's length, a
/// choice's index, and each item of an `int[n]`. `_formulas/op_function.py` puts them together
/// again.
[[nodiscard]] Operands operands_of(const Invocation& call);

/// The same for derivatives: those that take none are detached, and those that the call will write
/// are copied.
[[nodiscard]] Operands operands_to_keep(const Invocation& call);

/// Computes a call that no kernel serves. Fills those of `outputs` that are defined.
void run_formula(const Invocation& call, const BoundCall<ConcreteSizes>& bound,
                 std::span<const at::Tensor> outputs);

/// What a formula's function gets, and what it must return.
struct PreparedCall {
  struct Output {
    std::vector<c10::SymInt> shape;
    /// Empty for a compact one.
    std::vector<c10::SymInt> strides;
    c10::ScalarType dtype;
  };

  /// Cast as autocast says, and broadcast. An `rng` that was None has been drawn.
  torch::jit::Stack inputs;
  /// One for each output that is returned, or nothing for one that is absent.
  std::vector<std::optional<Output>> outputs;
};

/// Each takes all the op's inputs, which may be symbolic, and throws Error if they do not fit it.
[[nodiscard]] OPBRIDGE_CORE_API PreparedCall prepare_call(const std::string& op,
                                                          torch::jit::Stack inputs);
[[nodiscard]] OPBRIDGE_CORE_API Server server_of(const std::string& op, torch::jit::Stack inputs);

/// Runs the op and returns its outputs. Their derivatives are those that its module declared.
[[nodiscard]] OPBRIDGE_CORE_API torch::jit::Stack call_as_declared(const std::string& op,
                                                                   torch::jit::Stack inputs);

}  // namespace opbridge
