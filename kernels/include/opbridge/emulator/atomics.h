// Atomic operations, for the types that CUDA has them for. Only one thread runs at a time.
#pragma once

#include <opbridge/emulator/runtime.h>

// The emulator is told of the access as an atomic one, so the compiler must not report it too.
#define OPBRIDGE_ATOMIC_AS(name, kind, T, result, ...)                                   \
  [[gnu::no_sanitize("thread"), gnu::noinline]] inline T name(T* address, __VA_ARGS__) { \
    opbridge::emulator::before_##kind(address, sizeof(T));                               \
    const T old = *address;                                                              \
    *address = result;                                                                   \
    return old;                                                                          \
  }
#define OPBRIDGE_ATOMIC(name, ...)              \
  OPBRIDGE_ATOMIC_AS(name, __VA_ARGS__)         \
  OPBRIDGE_ATOMIC_AS(name##_block, __VA_ARGS__) \
  OPBRIDGE_ATOMIC_AS(name##_system, __VA_ARGS__)

#define OPBRIDGE_ORDERED_ATOMICS(T)                                             \
  OPBRIDGE_ATOMIC(atomicMin, exchanging, T, value < old ? value : old, T value) \
  OPBRIDGE_ATOMIC(atomicMax, exchanging, T, value < old ? old : value, T value) \
  OPBRIDGE_ATOMIC(atomicAnd, accumulating, T, (old & value), T value)           \
  OPBRIDGE_ATOMIC(atomicOr, accumulating, T, old | value, T value)              \
  OPBRIDGE_ATOMIC(atomicXor, accumulating, T, old ^ value, T value)
#define OPBRIDGE_ADD(T) OPBRIDGE_ATOMIC(atomicAdd, accumulating, T, old + value, T value)
#define OPBRIDGE_EXCHANGE(T) OPBRIDGE_ATOMIC(atomicExch, exchanging, T, value, T value)
#define OPBRIDGE_COMPARE(T) \
  OPBRIDGE_ATOMIC(atomicCAS, exchanging, T, old == expected ? value : old, T expected, T value)
#define OPBRIDGE_INTEGER_ATOMICS(T) \
  OPBRIDGE_ORDERED_ATOMICS(T) OPBRIDGE_ADD(T) OPBRIDGE_EXCHANGE(T) OPBRIDGE_COMPARE(T)

OPBRIDGE_INTEGER_ATOMICS(int)
OPBRIDGE_INTEGER_ATOMICS(unsigned)
OPBRIDGE_INTEGER_ATOMICS(unsigned long long)
OPBRIDGE_ORDERED_ATOMICS(long long)
OPBRIDGE_COMPARE(unsigned short)
OPBRIDGE_EXCHANGE(float)
OPBRIDGE_ADD(float)
OPBRIDGE_ADD(double)
OPBRIDGE_ATOMIC(atomicSub, accumulating, int, old - value, int value)
OPBRIDGE_ATOMIC(atomicSub, accumulating, unsigned, old - value, unsigned value)
OPBRIDGE_ATOMIC(atomicInc, accumulating, unsigned, old >= top ? 0 : old + 1, unsigned top)
OPBRIDGE_ATOMIC(atomicDec, accumulating, unsigned, old == 0 || old > top ? top : old - 1,
                unsigned top)

#undef OPBRIDGE_INTEGER_ATOMICS
#undef OPBRIDGE_COMPARE
#undef OPBRIDGE_EXCHANGE
#undef OPBRIDGE_ADD
#undef OPBRIDGE_ORDERED_ATOMICS
#undef OPBRIDGE_ATOMIC
#undef OPBRIDGE_ATOMIC_AS
