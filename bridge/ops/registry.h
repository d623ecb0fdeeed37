// Turns a module's signatures into ops, and swaps their kernels when it is loaded again.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "bridge/ops/operator.h"
#include "bridge/visibility.h"

namespace opbridge {

/// Signatures by op name.
using OpTexts = std::map<std::string, std::string>;

/// Registers all the ops, or throws Error and registers none. `ops` is for a module that has no
/// manifest. Returns what was registered.
OpTexts register_module(const std::shared_ptr<const Module>& module, const std::string& space,
                        const std::optional<OpTexts>& ops);

/// Registers an op that has no module, unless it exists with this signature already. A kernel, if
/// there is one, replaces what the op had for that device. Returns the signature's text.
OPBRIDGE_CORE_API std::string define_op(const std::string& space, const std::string& default_name,
                                        const std::string& text, const PythonKernel& kernel,
                                        bool cuda);

/// `is_news` tells torch.compile to forget what it has traced.
OPBRIDGE_CORE_API void set_formula(const std::string& op, std::shared_ptr<const Formula> formula,
                                   bool is_news);

/// What stands behind an op such as `norms::rms_norm`, or behind one of its private twins. Null
/// unless opbridge registered it.
[[nodiscard]] const Definition* find_definition(const std::string& op);

}  // namespace opbridge
