// Declares an op to PyTorch's dispatcher.
#pragma once

#include <ATen/core/function_schema.h>

#include "bridge/ops/operator.h"

namespace opbridge {

/// One of the dispatcher's ops behind a signature.
struct Declaration {
  enum class Role : std::uint8_t {
    /// Takes all the inputs.
    kPlain,
    /// The public op of a signature with `rng` parameters, which it does not take.
    kRandom,
    /// Only for tracing: takes a symbol for each `dyn` variable, and then all the inputs.
    kSized,
    /// Only for AOTInductor: takes all the inputs, and gives an empty tensor for an absent output.
    kFilled,
  };

  c10::FunctionSchema schema;
  Role role = Role::kPlain;
  bool returns_saved = false;
  bool no_capture = false;
  /// For a plain op with `dyn` extents, the qualified name of its sized twin.
  std::string sized_twin;
  /// For a plain op that returns an optional output, that of its filled twin.
  std::string filled_twin;

  /// They tell apart the ops that need other kernels, though their schemas may be equal.
  [[nodiscard]] std::vector<at::Tag> tags() const;
};

/// The public op, and the private ones that the signature needs.
[[nodiscard]] std::vector<Declaration> declarations_of(const std::string& space,
                                                       const Signature& signature);

/// Defines the schema for good, with kernels that follow `op.definition`.
c10::OperatorHandle declare(const Declaration& declaration, const Operator& op);

}  // namespace opbridge
