// Keeps torch.compile from running code that it made for earlier signatures.
//
// That state lives in Python. The plugin does not link Python and may be all that a program loaded,
// so it carries compiler_guard.py and runs it in the process's interpreter, if there is one.
#pragma once

#include <string>

namespace opbridge {

/// `digest` gives the hexadecimal digest of all signatures in force. It is asked under the GIL, so
/// that of two racing loads the later one wins.
void guard_compiler(std::string (*digest)(), bool reloaded);

}  // namespace opbridge
