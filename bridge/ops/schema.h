// Declares an op to PyTorch's dispatcher.
#pragma once

#include <ATen/core/function_schema.h>

#include "bridge/ops/operator.h"

namespace opbridge {

/// The op's own schema and then, if it has `saved` outputs, that of its private twin.
[[nodiscard]] std::vector<c10::FunctionSchema> schemas_of(const std::string& space,
                                                          const Signature& signature);

/// Defines the schema for good, with kernels that follow `op.definition`.
[[nodiscard]] c10::OperatorHandle declare(const c10::FunctionSchema& schema, const Operator& op);

}  // namespace opbridge
