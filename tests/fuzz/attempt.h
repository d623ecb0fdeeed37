// A parser may refuse its input with an Error. Anything else that goes wrong is a finding.
#pragma once

#include "kernels/base/error.h"

namespace opbridge::testing {

template <class Action>
void attempt(const Action& action) {
  try {
    static_cast<void>(action());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace opbridge::testing
