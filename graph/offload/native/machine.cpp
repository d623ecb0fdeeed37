#include "graph/offload/native/machine.h"

#include <algorithm>
#include <atomic>
#include <vector>

namespace opbridge::cpu {
namespace {

/// About three microseconds of one core, which is what it costs to hand work to another.
constexpr double kWorkPerThread = 150'000;

const Routines& routines_at([[maybe_unused]] int level) {
#if defined(__x86_64__)
  if (level >= 4) return kLevel4Routines;
  if (level == 3) return kLevel3Routines;
#endif
  return kLevel1Routines;
}

float* thread_scratch(const Host& host, std::int64_t floats) {
  thread_local Buffer buffer;
  thread_local std::int64_t capacity = 0;
  if (floats > capacity) {
    capacity = 0;
    buffer = {};
    buffer = host.allocate(floats * sizeof(float), kCpu);
    capacity = floats;
  }
  return static_cast<float*>(buffer.data);
}

struct alignas(kAlignment) Share {
  std::int64_t next;
  std::int64_t end;

  std::int64_t take() { return std::atomic_ref(next).fetch_add(1, std::memory_order_relaxed); }
};

}  // namespace

Machine::Machine(const Host& host, int level, CpuExtensions extensions)
    : host_(&host), routines_(&routines_at(level)), extensions_(extensions) {}

ProductRoutines Machine::products(Precision precision) const {
  ProductRoutines routines = routines_->products[static_cast<int>(precision)];
  const bool has_instruction = (precision == Precision::kBFloat16 && extensions_.bfloat16) ||
                               (precision == Precision::kInt8 && extensions_.vnni);
  if (has_instruction) routines.multiply = routines.multiply_by_instruction;
  return routines;
}

int Machine::workers_for(double multiply_adds) const {
  const double wanted = multiply_adds / kWorkPerThread;
  if (is_alone_ || wanted < 2) return 1;
  return static_cast<int>(std::min<double>(wanted, host_->thread_count()));
}

void Machine::run(std::int64_t tasks, int workers, std::int64_t scratch_floats, const void* closure,
                  Task body) const {
  const std::int64_t count = std::min<std::int64_t>(workers, tasks);
  const std::int64_t stride = round_up(scratch_floats, kLineFloats);
  float* const scratch = thread_scratch(*host_, count * stride);
  if (count <= 1) {
    Worker worker{scratch};
    for (std::int64_t task = 0; task < tasks; ++task) body(closure, task, worker);
    return;
  }

  thread_local std::vector<Share> kept_shares;
  kept_shares.resize(count);
  Share* const shares = kept_shares.data();
  for (std::int64_t i = 0; i < count; ++i) shares[i] = {tasks * i / count, tasks * (i + 1) / count};

  auto work = [&](std::int64_t index) {
    Worker worker{scratch + index * stride};
    for (std::int64_t i = 0; i < count; ++i) {
      Share& share = shares[(index + i) % count];
      for (std::int64_t task = share.take(); task < share.end; task = share.take()) {
        body(closure, task, worker);
      }
    }
  };
  // A thread that is given several indices finishes all their tasks under the first.
  host_->parallel_for(
      count, 1,
      [](void* run, std::int64_t begin, std::int64_t) {
        (*static_cast<decltype(work)*>(run))(begin);
      },
      &work);
}

}  // namespace opbridge::cpu
