#include "kernels/base/brief_lock.h"

#include <pthread.h>

#include <array>
#include <cstdint>

namespace opbridge {
namespace {

/// On a cache line of its own.
struct alignas(64) SharedMutex {
  std::mutex mutex;
};

constinit std::array<SharedMutex, 31> shared_mutexes;

void lock_all() {
  for (SharedMutex& each : shared_mutexes) each.mutex.lock();
}

void unlock_all() {
  for (SharedMutex& each : shared_mutexes) each.mutex.unlock();
}

[[gnu::constructor]] void hold_across_forks() { pthread_atfork(lock_all, unlock_all, unlock_all); }

}  // namespace

std::unique_lock<std::mutex> lock_briefly(const void* guarded) {
  const auto address = reinterpret_cast<std::uintptr_t>(guarded);
  return std::unique_lock(shared_mutexes[address % shared_mutexes.size()].mutex);
}

}  // namespace opbridge
