// Turns a module's signatures into ops, and swaps their kernels when it is loaded again.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "kernels/loader/module.h"

namespace opbridge {

struct Definition;

/// Signatures by op name.
using OpTexts = std::map<std::string, std::string>;

/// Registers all the ops, or throws Error and registers none. `ops` is for a module that has no
/// manifest. Returns what was registered.
OpTexts register_module(const std::shared_ptr<const Module>& module, const std::string& space,
                        const std::optional<OpTexts>& ops);

/// What stands behind an op such as `norms::rms_norm`, or behind one of its private twins. Null
/// unless opbridge registered it.
[[nodiscard]] const Definition* find_definition(const std::string& op);

}  // namespace opbridge
