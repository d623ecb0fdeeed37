// Attention for one query of each head, as when a language model makes its next token.
#pragma once

#include "graph/offload/native/attention.h"

namespace opbridge::cpu {

/// Whether `attend_once` takes the problem.
[[nodiscard]] bool is_decoding(const Machine& machine, const Attention& problem);

/// Reads each key and value once, where it lies. It waits for those, so its products are float32.
void attend_once(const Machine& machine, const Attention& problem);

}  // namespace opbridge::cpu
