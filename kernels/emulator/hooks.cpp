// A .cu file is compiled with -fsanitize, but linked with this in place of the sanitizers' own
// libraries. So the compiler reports each access here, and each bad alignment, index and divisor.
// Host code in that file reports too. The compiler expects no exception from here.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "kernels/emulator/device.h"

namespace opbridge::emulator {
namespace {

/// How the compiler's records begin.
struct Location {
  const char* file;
  std::uint32_t line;
  std::uint32_t column;
};

struct Mismatch {
  Location location;
  const void* type;
  unsigned char log_alignment;
};

void check_host_access(Access access, const void* address) {
  Device& device = Device::get();
  const Region* region = device.fault ? nullptr : device.memory.find_global(address, 1, false);
  if (region == nullptr) return;
  device.record(concat("host code ", verb_of(access), " ", region->name, ", which is the ",
                       "device's memory. Use a kernel, or cudaMemcpyAsync"));
}

void report(Access access, const void* address, std::size_t bytes) {
  if (is_in_device_code()) {
    if (fibers.is_local(address)) return;
    Block& block = Block::current();
    block.guarded([&] { block.access(access, address, bytes); });
  } else if (Device::is_ours && bytes != 0) {
    check_host_access(access, address);
  }
}

void report_volatile(Access access, const void* address, std::size_t bytes) {
  if (is_in_device_code()) Device::get().memory.note_signal();
  report(access, address, bytes);
}

template <class... Parts>
void refuse_in_device_code(const Location& location, const Parts&... parts) {
  if (!is_in_device_code()) return;
  Block::current().guarded([&] { stop(parts..., ", at ", location.file, ":", location.line); });
}

template <class T>
void store(T* to, T value) {
  report(Access::kWrite, to, sizeof(T));
  *to = value;
}

/// Calls a function that gives its second result through a pointer.
template <class Second, class... Arguments>
auto with_second(Second* to, auto function, Arguments... arguments) {
  Second second{};
  const auto first = function(arguments..., &second);
  store(to, second);
  return first;
}

std::size_t allowed_on_the_heap(std::size_t bytes) {
  if (is_in_device_code()) fault("calls malloc or new in device code, which is not emulated");
  return bytes;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the compiler's names.
#pragma GCC visibility push(default)
extern "C" {

[[noreturn]] void __assert_fail(const char*, const char*, unsigned, const char*) noexcept;

void opbridge_emulator_assert_fail(const char* condition, const char* file, unsigned line,
                                   const char* function) {
  refuse_in_device_code({file, line}, "fails the assertion `", condition, "`");
  __assert_fail(condition, file, line, function);
}

void* opbridge_emulator_memcpy(void* to, const void* from, std::size_t bytes) {
  report(Access::kRead, from, bytes);
  report(Access::kWrite, to, bytes);
  return std::memmove(to, from, bytes);
}

void* opbridge_emulator_memset(void* to, int byte, std::size_t bytes) {
  report(Access::kWrite, to, bytes);
  return std::memset(to, byte, bytes);
}

void __ubsan_handle_type_mismatch_v1(const Mismatch* record, std::uintptr_t address) {
  const std::uintptr_t alignment = std::uintptr_t{1} << record->log_alignment;
  refuse_in_device_code(record->location, "makes a misaligned access: the address is ",
                        address % alignment, " bytes past a multiple of ", alignment);
}

void __ubsan_handle_out_of_bounds(const Location* location, std::uintptr_t /*index*/) {
  refuse_in_device_code(*location, "indexes an array out of its bounds");
}

void __ubsan_handle_divrem_overflow(const Location* location, std::uintptr_t /*dividend*/,
                                    std::uintptr_t /*divisor*/) {
  refuse_in_device_code(*location, "divides an integer by zero, or the lowest one by -1");
}

// C++ leaves the next two undefined. A device clamps the value, and a CPU does something else.
void __ubsan_handle_shift_out_of_bounds(const Location* location, std::uintptr_t /*value*/,
                                        std::uintptr_t /*distance*/) {
  refuse_in_device_code(*location, "shifts by a negative amount, or by its type's width or more");
}

void __ubsan_handle_float_cast_overflow(const Location* location, std::uintptr_t /*value*/) {
  refuse_in_device_code(*location, "casts a float to an integer that cannot hold it, where ",
                        "__float2int_rz would saturate");
}

void __ubsan_handle_missing_return(const Location* location) {
  fault(concat("reaches the end of the function at ", location->file, ":", location->line,
               ", which must return a value")
            .c_str());
}

// The linker sends these here, since the compiler reports no access that a library makes.
[[noreturn]] void __stack_chk_fail();

void __wrap___stack_chk_fail() {
  if (is_in_device_code()) fault("has written past the end of a local array");
  __stack_chk_fail();
}

void* __wrap_memmove(void* to, const void* from, std::size_t bytes) {
  return opbridge_emulator_memcpy(to, from, bytes);
}

/// The compiler calls this for a copy that it has reported already, and for one to fresh memory.
void* __wrap_memcpy(void* to, const void* from, std::size_t bytes) {
  if (!is_in_device_code()) report(Access::kRead, from, bytes);
  return std::memmove(to, from, bytes);
}

#define OPBRIDGE_MATH(T, suffix)                                                                 \
  void __wrap_sincos##suffix(T x, T* sine, T* cosine) {                                          \
    store(sine, std::sin(x));                                                                    \
    store(cosine, std::cos(x));                                                                  \
  }                                                                                              \
  T __wrap_modf##suffix(T x, T* whole) { return with_second(whole, modf##suffix, x); }           \
  T __wrap_frexp##suffix(T x, int* exponent) { return with_second(exponent, frexp##suffix, x); } \
  T __wrap_remquo##suffix(T x, T y, int* low) { return with_second(low, remquo##suffix, x, y); }
OPBRIDGE_MATH(float, f)
OPBRIDGE_MATH(double, )

void* __wrap_malloc(std::size_t bytes) { return std::malloc(allowed_on_the_heap(bytes)); }
void* __wrap__Znwm(std::size_t bytes) { return operator new(allowed_on_the_heap(bytes)); }
void* __wrap__Znam(std::size_t bytes) { return operator new[](allowed_on_the_heap(bytes)); }

void __tsan_init() {}
void __tsan_func_exit() {}
void __tsan_func_entry(void* /*caller*/) {
  if (!is_in_device_code() || fibers.is_local(__builtin_frame_address(0))) return;
  Block::current().guarded(
      [] { stop("needs more than the ", Fibers::kLocalBytes, " bytes of a thread's memory"); });
}

void __tsan_read_range(const void* at, std::size_t bytes) { report(Access::kRead, at, bytes); }
void __tsan_write_range(const void* at, std::size_t bytes) { report(Access::kWrite, at, bytes); }
void __tsan_vptr_update(const void* at, void* /*table*/) { report(Access::kWrite, at, sizeof(at)); }

#define OPBRIDGE_ACCESSES(bytes)                                                                  \
  void __tsan_read##bytes(const void* at) { report(Access::kRead, at, bytes); }                   \
  void __tsan_write##bytes(const void* at) { report(Access::kWrite, at, bytes); }                 \
  void __tsan_volatile_read##bytes(const void* at) { report_volatile(Access::kRead, at, bytes); } \
  void __tsan_volatile_write##bytes(const void* at) { report_volatile(Access::kWrite, at, bytes); }
OPBRIDGE_ACCESSES(1)
OPBRIDGE_ACCESSES(2)
OPBRIDGE_ACCESSES(4)
OPBRIDGE_ACCESSES(8)
OPBRIDGE_ACCESSES(16)

// The atomic operations of C++ belong to host code and to the guards of statics. They are just
// done.
#define OPBRIDGE_UPDATE(bits, T, name, builtin)         \
  T __tsan_atomic##bits##_##name(T* at, T value, int) { \
    return builtin(at, value, __ATOMIC_SEQ_CST);        \
  }
#define OPBRIDGE_COMPARE(bits, T, strength)                                                       \
  bool __tsan_atomic##bits##_compare_exchange_##strength(T* at, T* expected, T value, int, int) { \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST,              \
                                       __ATOMIC_SEQ_CST);                                         \
  }
#define OPBRIDGE_ATOMICS(bits, T)                                                                  \
  T __tsan_atomic##bits##_load(const T* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); } \
  void __tsan_atomic##bits##_store(T* at, T value, int) {                                          \
    __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                                                 \
  }                                                                                                \
  OPBRIDGE_UPDATE(bits, T, exchange, __atomic_exchange_n)                                          \
  OPBRIDGE_UPDATE(bits, T, fetch_add, __atomic_fetch_add)                                          \
  OPBRIDGE_UPDATE(bits, T, fetch_sub, __atomic_fetch_sub)                                          \
  OPBRIDGE_UPDATE(bits, T, fetch_and, __atomic_fetch_and)                                          \
  OPBRIDGE_UPDATE(bits, T, fetch_or, __atomic_fetch_or)                                            \
  OPBRIDGE_UPDATE(bits, T, fetch_xor, __atomic_fetch_xor)                                          \
  OPBRIDGE_COMPARE(bits, T, strong)                                                                \
  OPBRIDGE_COMPARE(bits, T, weak)
OPBRIDGE_ATOMICS(8, std::uint8_t)
OPBRIDGE_ATOMICS(16, std::uint16_t)
OPBRIDGE_ATOMICS(32, std::uint32_t)
OPBRIDGE_ATOMICS(64, std::uint64_t)
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace opbridge::emulator
