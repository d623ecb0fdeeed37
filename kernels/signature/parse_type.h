// The grammar of what follows a parameter's colon: scalars, dtypes, shapes and extents.
#pragma once

#include "kernels/signature/scanner.h"
#include "kernels/signature/signature.h"

namespace opbridge {

/// Fills in `parameter`, which is not yet in `signature`, and adds the variables that it names.
void parse_type(Scanner& in, Signature& signature, Parameter& parameter, bool is_output);

/// A name, or an item of a list, such as `stride[0]`.
[[nodiscard]] std::string parse_variable_name(Scanner& in, const char* expected);

}  // namespace opbridge
