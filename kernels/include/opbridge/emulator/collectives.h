// Barriers, and what the lanes of a warp do together.
#pragma once

#include <opbridge/emulator/language.h>

#include <source_location>
#include <type_traits>

#define OPBRIDGE_HERE ::opbridge::emulator::Caller place = std::source_location::current()

namespace opbridge::emulator {

struct Caller : Place {
  constexpr Caller(std::source_location at) : Place{at.file_name(), at.line(), at.column()} {}
};

/// The values that the lanes in a mask gave.
template <class T>
class Gathered {
 public:
  static_assert(sizeof(T) <= 8 && (std::is_arithmetic_v<T> || requires { T::kIsNarrow; }),
                "a warp exchanges only numbers, 16-bit floats and pairs of them");

  Gathered(const char* function, unsigned mask, T value, Place place) {
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &value, sizeof(T));
    meet_warp(function, mask, bits, place, lanes_);
  }

  unsigned own() const { return lanes_.own; }
  unsigned present() const { return lanes_.present; }

  T operator[](unsigned lane) const {
    T value;
    __builtin_memcpy(&value, &lanes_.values[lane], sizeof(T));
    return value;
  }

  unsigned equal_to(unsigned lane) const {
    return where([&](unsigned other) { return lanes_.values[other] == lanes_.values[lane]; });
  }

  template <class Test>
  unsigned where(Test test) const {
    unsigned found = 0;
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if ((present() >> lane & 1) != 0 && test(lane)) found |= 1U << lane;
    }
    return found;
  }

  template <class Combine>
  T reduce(Combine combine) const {
    T total = (*this)[own()];
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      if ((present() >> lane & 1) != 0 && lane != own()) total = combine(total, (*this)[lane]);
    }
    return total;
  }

 private:
  Lanes lanes_;
};

/// CUDA has overloads from int up, so narrower integers are promoted.
template <class T>
using Shuffled = std::conditional_t<std::is_integral_v<T> && sizeof(T) < sizeof(int), int, T>;

/// A warp is cut into groups of `width` lanes. `source(own, first, last)` names the lane to read,
/// given the ends of this lane's group.
template <class T, class Source>
Shuffled<T> shuffle(const char* function, unsigned mask, T value, int width, Place place,
                    Source source) {
  if (width < 1 || width > warpSize || (width & (width - 1)) != 0) {
    fault("gives a shuffle a width that is not a power of two up to 32");
  }
  const Gathered<Shuffled<T>> values(function, mask, value, place);
  const int own = values.own();
  return values[source(own, own & -width, own | (width - 1))];
}

inline unsigned ballot(const char* function, unsigned mask, bool vote, Place place) {
  const Gathered<bool> votes(function, mask, vote, place);
  return votes.where([&](unsigned lane) { return votes[lane]; });
}

}  // namespace opbridge::emulator

inline void __syncthreads(OPBRIDGE_HERE) { opbridge::emulator::meet_block(false, place); }
inline int __syncthreads_count(int vote, OPBRIDGE_HERE) {
  return opbridge::emulator::meet_block(vote != 0, place);
}
inline int __syncthreads_or(int vote, OPBRIDGE_HERE) {
  return __syncthreads_count(vote, place) != 0;
}
inline int __syncthreads_and(int vote, OPBRIDGE_HERE) { return !__syncthreads_or(!vote, place); }

inline void __threadfence() { opbridge::emulator::fence(); }
inline void __threadfence_block() { opbridge::emulator::fence(); }
inline void __threadfence_system() { opbridge::emulator::fence(); }

inline void __syncwarp(unsigned mask = ~0U, OPBRIDGE_HERE) {
  opbridge::emulator::Gathered<bool>("__syncwarp", mask, false, place);
}

// A device reads only the low five bits of a shuffle's operand.
#define OPBRIDGE_SHUFFLE(name, source)                                                  \
  template <class T>                                                                    \
  auto name(unsigned mask, T value, int operand, int width = warpSize, OPBRIDGE_HERE) { \
    return opbridge::emulator::shuffle(                                                 \
        #name, mask, value, width, place,                                               \
        [by = operand & 31](int own, int first, int last) { return source; });          \
  }
OPBRIDGE_SHUFFLE(__shfl_sync, first + (by & (last - first)))
OPBRIDGE_SHUFFLE(__shfl_up_sync, own - by < first ? own : own - by)
OPBRIDGE_SHUFFLE(__shfl_down_sync, own + by > last ? own : own + by)
OPBRIDGE_SHUFFLE(__shfl_xor_sync, (own ^ by) > last ? own : own ^ by)
#undef OPBRIDGE_SHUFFLE

inline unsigned __ballot_sync(unsigned mask, int vote, OPBRIDGE_HERE) {
  return opbridge::emulator::ballot("__ballot_sync", mask, vote != 0, place);
}
inline int __any_sync(unsigned mask, int vote, OPBRIDGE_HERE) {
  return opbridge::emulator::ballot("__any_sync", mask, vote != 0, place) != 0;
}
inline int __all_sync(unsigned mask, int vote, OPBRIDGE_HERE) {
  return opbridge::emulator::ballot("__all_sync", mask, vote == 0, place) == 0;
}

template <class T>
unsigned __match_any_sync(unsigned mask, T value, OPBRIDGE_HERE) {
  const opbridge::emulator::Gathered<T> values("__match_any_sync", mask, value, place);
  return values.equal_to(values.own());
}

template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* are_equal, OPBRIDGE_HERE) {
  const opbridge::emulator::Gathered<T> values("__match_all_sync", mask, value, place);
  *are_equal = values.equal_to(values.own()) == values.present();
  return *are_equal ? mask : 0;
}

#define OPBRIDGE_REDUCE(name, T, combined)                                                  \
  inline T name(unsigned mask, T value, OPBRIDGE_HERE) {                                    \
    return opbridge::emulator::Gathered<T>(#name, mask, value, place).reduce([](T a, T b) { \
      return combined;                                                                      \
    });                                                                                     \
  }
OPBRIDGE_REDUCE(__reduce_add_sync, int, a + b)
OPBRIDGE_REDUCE(__reduce_min_sync, int, a < b ? a : b)
OPBRIDGE_REDUCE(__reduce_max_sync, int, a < b ? b : a)
OPBRIDGE_REDUCE(__reduce_add_sync, unsigned, a + b)
OPBRIDGE_REDUCE(__reduce_min_sync, unsigned, a < b ? a : b)
OPBRIDGE_REDUCE(__reduce_max_sync, unsigned, a < b ? b : a)
OPBRIDGE_REDUCE(__reduce_and_sync, unsigned, (a & b))
OPBRIDGE_REDUCE(__reduce_or_sync, unsigned, a | b)
OPBRIDGE_REDUCE(__reduce_xor_sync, unsigned, a ^ b)
#undef OPBRIDGE_REDUCE
#undef OPBRIDGE_HERE
