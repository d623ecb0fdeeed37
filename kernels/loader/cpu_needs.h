// Whether this processor can run a library, found without running any of it.
#pragma once

#include <optional>
#include <string>

#include "kernels/loader/shared_library.h"

namespace opbridge {

/// Why it cannot, such as "it needs x86-64-v4, but this processor is x86-64-v3".
///
/// A library built by opbridge or with its kit lists the extensions that it may use. One that came
/// in a bundle, and so perhaps from another machine, also has its instructions read, unless it
/// chooses among them itself.
[[nodiscard]] std::optional<std::string> unmet_cpu_needs(const LibraryImage& image);

}  // namespace opbridge
