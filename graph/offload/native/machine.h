// The threads, scratch memory and instruction set that the native kernels run on.
#pragma once

#include <cstdint>

#include "graph/offload/native/routines.h"
#include "kernels/base/cpu.h"
#include "kernels/loader/host.h"

namespace opbridge::cpu {

[[nodiscard]] constexpr std::int64_t divide_up(std::int64_t count, std::int64_t unit) {
  return (count + unit - 1) / unit;
}

[[nodiscard]] constexpr std::int64_t round_up(std::int64_t count, std::int64_t unit) {
  return divide_up(count, unit) * unit;
}

/// The size of equal blocks that cover `count`: a multiple of `unit`, and about `most` or less.
[[nodiscard]] constexpr std::int64_t even_block(std::int64_t count, std::int64_t most,
                                                std::int64_t unit = 1) {
  return count == 0 ? unit : round_up(divide_up(count, divide_up(count, most)), unit);
}

/// Floats in a cache line. Pieces of scratch memory start at multiples of it.
inline constexpr std::int64_t kLineFloats = kAlignment / sizeof(float);

/// The epilogue of the part of a result that starts at `row` and `column`.
[[nodiscard]] inline Epilogue moved(Epilogue epilogue, std::int64_t row, std::int64_t column) {
  if (epilogue.bias != nullptr) epilogue.bias += column;
  if (epilogue.scale != nullptr) epilogue.scale += column;
  if (epilogue.residual)
    epilogue.residual = epilogue.residual + (row * epilogue.residual_stride + column);
  return epilogue;
}

/// Makes `product` one stretch of a longer sum. The first adds the bias and the residual, the
/// others add to what it left, and the last applies the activation. Where c would round what is
/// left, that goes to `sums`.
inline void continue_sum(PanelProduct& product, bool is_first, bool is_last, float* sums = nullptr,
                         std::int64_t sums_stride = 0) {
  if (product.c.is_float()) {
    sums = product.c.as();
    sums_stride = product.c_stride;
  }
  if (!is_first) {
    product.epilogue = {nullptr, sums, sums_stride, product.epilogue.activation,
                        product.epilogue.scale};
    product.column_sums = nullptr;
  }
  if (is_last) return;
  product.epilogue.activation = {};
  product.c = sums;
  product.c_stride = sums_stride;
}

/// What a thread keeps from one task to the next.
struct Worker {
  float* scratch = nullptr;
  /// For the tasks' own use: what they left in the scratch memory. Negative at first.
  std::int64_t held = -1;
};

class Machine {
 public:
  /// The processor must run `level`, and have the extensions.
  Machine(const Host& host, int level, CpuExtensions extensions);
  explicit Machine(const Host& host) : Machine(host, cpu_level(), cpu_extensions()) {}

  [[nodiscard]] const Host& host() const { return *host_; }
  [[nodiscard]] const Routines& routines() const { return *routines_; }
  /// Its `multiply` is the fastest that this machine has.
  [[nodiscard]] ProductRoutines products(Precision precision = Precision::kFloat32) const;

  /// The same on one thread. A task may run work on it that needs no scratch memory.
  [[nodiscard]] Machine alone() const {
    Machine single = *this;
    single.is_alone_ = true;
    return single;
  }

  /// How many threads pay for themselves on this many multiply-adds.
  [[nodiscard]] int workers_for(double multiply_adds) const;

  /// Calls `body(task, worker)` for each task below `tasks`. It must not throw.
  ///
  /// Each worker takes a range of tasks in order, then helps the others with theirs. The scratch
  /// memory belongs to the calling thread, which keeps it for its next call.
  template <class Body>
  void run(std::int64_t tasks, int workers, std::int64_t scratch_floats, const Body& body) const {
    run(tasks, workers, scratch_floats, &body,
        [](const void* closure, std::int64_t task, Worker& worker) {
          (*static_cast<const Body*>(closure))(task, worker);
        });
  }

 private:
  using Task = void (*)(const void* closure, std::int64_t task, Worker& worker);

  void run(std::int64_t tasks, int workers, std::int64_t scratch_floats, const void* closure,
           Task body) const;

  const Host* host_;
  const Routines* routines_;
  CpuExtensions extensions_;
  bool is_alone_ = false;
};

}  // namespace opbridge::cpu
