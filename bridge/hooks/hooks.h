// Tells the parts of PyTorch that live in Python about the ops that were loaded.
//
// The plugin does not link Python and may be all that a program loaded, so it carries this folder's
// scripts and runs them in the process's interpreter, if there is one. They cannot import opbridge.
#pragma once

#include <functional>
#include <string>

namespace opbridge {

/// Calls each script's `after_load` with the JSON text that `state` gives. That is asked under the
/// GIL, so that of two racing loads the later one wins.
void run_hooks(const std::function<std::string()>& state);

/// The text of all the scripts.
[[nodiscard]] std::string hook_sources();

}  // namespace opbridge
