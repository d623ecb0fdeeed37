// What the emulator refuses. A reason is a clause whose subject is the thread, block or function.
#pragma once

#include <opbridge/emulator/runtime.h>

#include <stdexcept>
#include <string>

#include "kernels/base/error.h"

namespace opbridge::emulator {

class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void stop(const Parts&... parts) {
  throw Fault(concat(parts...));
}

inline std::string text_of(uint3 index) {
  return concat("(", index.x, ", ", index.y, ", ", index.z, ")");
}

inline std::string text_of(Place place) { return concat(place.file, ":", place.line); }

}  // namespace opbridge::emulator
