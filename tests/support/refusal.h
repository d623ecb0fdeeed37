// Gives tests the text of an error.
#pragma once

#include <string>

#include "kernels/base/error.h"

namespace opbridge::testing {

/// The message of the Error that `action` throws.
template <class Action>
std::string refusal(const Action& action) {
  try {
    static_cast<void>(action());
  } catch (const Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

}  // namespace opbridge::testing
