// The names of an op's kernels.
#pragma once

#include <array>
#include <string>

#include "kernels/signature/signature.h"

namespace opbridge {

/// A dtype for each of a signature's dtype variables.
using DTypeChoice = std::array<DType, kMaxDTypeVariables>;

[[nodiscard]] inline DType dtype_of(const Parameter& tensor, const DTypeChoice& choice) {
  return tensor.dtype ? *tensor.dtype : choice[tensor.variable];
}

/// The symbol with no dtypes or ranks: "vadd" or "cuda_vadd".
[[nodiscard]] std::string bare_name(const Signature& signature, bool cuda);

/// The symbol of the variant in which `...` has `leading_rank` axes, such as
/// "vaddfloat32_1float32_1float32_1".
[[nodiscard]] std::string mangle(const Signature& signature, bool cuda, const DTypeChoice& dtypes,
                                 std::size_t leading_rank);

struct MangledTensor {
  const Parameter* tensor;
  DType dtype;
  std::string rank;
};

/// The tensors in a symbol that `mangle` could give for this op, and none for its bare name. Empty
/// for any other symbol.
[[nodiscard]] std::optional<std::vector<MangledTensor>> demangle(const Signature& signature,
                                                                 bool cuda,
                                                                 std::string_view symbol);

/// As "a: float32 rank 1, b: ...".
[[nodiscard]] std::string describe(const std::vector<MangledTensor>& tensors);

}  // namespace opbridge
