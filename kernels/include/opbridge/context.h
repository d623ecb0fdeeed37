// What a kernel may ask of its host, and how it fails.
#pragma once

#include <opbridge/abi.h>
#include <opbridge/target.h>

#include <cstdarg>
#include <cstdio>
#include <exception>

#ifdef OPBRIDGE_EMULATE
#include <opbridge/emulator/runtime.h>
#endif

namespace opbridge {
inline namespace OPBRIDGE_TARGET {
namespace detail {

// Not std::runtime_error: its header alone would double a module's build time.
class Failure : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return text; }
  char text[512] = {};
};

/// Runs `body`, and turns any exception into the ABI's error text and return code.
template <class Body>
int guard(OpbridgeContext* host, const Body& body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    host->set_error(host, error.what());
  } catch (...) {
    host->set_error(host, "the kernel threw something that is not a std::exception");
  }
  return -1;
}

}  // namespace detail

/// Fails the call with a printf-style message. Throwing any exception does the same.
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] inline void fail(const char* format, ...) {
  detail::Failure failure;
  std::va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(failure.text, sizeof(failure.text), format, arguments);
  va_end(arguments);
#ifdef OPBRIDGE_EMULATE
  emulator::fail_if_on_device(failure.text);
#endif
  throw detail::Failure(failure);
}

/// A kernel that needs it takes `Context` as its first parameter.
class Context {
 public:
  explicit Context(OpbridgeContext* host) : host_(host) {}

  /// The caller's current cudaStream_t.
  [[nodiscard]] void* stream() const { return host_->stream; }

  [[nodiscard]] int thread_count() const { return host_->thread_count(host_); }

  /// Calls `body(begin, end)` for disjoint ranges that cover [0, count), on the host's threads.
  /// Up to `grain` items stay on this thread. An exception in any range fails the call.
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, const Body& body) const {
    struct Closure {
      OpbridgeContext* host;
      const Body* body;
    } closure{host_, &body};
    const OpbridgeRangeBody run = [](void* erased, int64_t begin, int64_t end) {
      const auto* self = static_cast<const Closure*>(erased);
      return detail::guard(self->host, [&] { (*self->body)(begin, end); });
    };
    if (count <= 0) return;
    const int status = count <= grain ? run(&closure, 0, count)
                                      : host_->parallel_for(host_, count, grain, run, &closure);
    if (status != 0) fail("a parallel range failed");
  }

  /// `count` uninitialised elements on the call's device, freed when the kernel returns.
  template <class T>
  [[nodiscard]] T* workspace(int64_t count) const {
    void* memory = count < 0 || static_cast<size_t>(count) > SIZE_MAX / sizeof(T)
                       ? nullptr
                       : host_->allocate_workspace(host_, count * sizeof(T));
    if (memory == nullptr) fail("cannot allocate a workspace of %lld elements", 0LL + count);
    return static_cast<T*>(memory);
  }

 private:
  OpbridgeContext* host_;
};

}  // namespace OPBRIDGE_TARGET
}  // namespace opbridge
