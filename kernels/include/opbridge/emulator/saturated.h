// From a float to an integer, as a device converts it.
#pragma once

#include <limits>

namespace opbridge::emulator {

/// `whole` is a whole number, or NaN. From a double, or to 64 bits, NaN sets only the top bit.
template <class To, class From>
To saturated(From whole) {
  using Limits = std::numeric_limits<To>;
  if (whole != whole) {
    return sizeof(To) == 8 || sizeof(From) == 8 ? To(1ULL << (8 * sizeof(To) - 1)) : 0;
  }
  if (whole <= From(Limits::min())) return Limits::min();
  return whole >= From(Limits::max()) ? Limits::max() : To(whole);
}

}  // namespace opbridge::emulator
