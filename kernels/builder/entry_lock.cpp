#include "kernels/builder/entry_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <vector>

#include "kernels/base/fork_gate.h"

namespace opbridge {
namespace {

/// Changed only inside a ForkGate. Never destroyed, since a thread may be building at exit.
std::vector<int>& open_locks = *new std::vector<int>;

/// A child's copy of a descriptor would keep the lock after its parent had died.
void close_inherited_locks() {
  for (const int descriptor : open_locks) close(descriptor);
  open_locks.clear();
}

[[maybe_unused]] const int kLockHandlers = pthread_atfork(nullptr, nullptr, close_inherited_locks);

int open_lock(const std::filesystem::path& path) {
  const ForkGate gate;
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor >= 0) open_locks.push_back(descriptor);
  return descriptor;
}

void set_lock(int descriptor, short type) {
  struct flock lock{};
  lock.l_type = type;
  while (fcntl(descriptor, F_OFD_SETLKW, &lock) != 0 && errno == EINTR) {
  }
}

}  // namespace

EntryLock::EntryLock(const std::filesystem::path& path) : descriptor_(open_lock(path)) {
  if (descriptor_ >= 0) set_lock(descriptor_, F_WRLCK);
}

EntryLock::~EntryLock() {
  const ForkGate gate;
  if (std::erase(open_locks, descriptor_) == 0) return;
  set_lock(descriptor_, F_UNLCK);  // A child that was made without fork's handlers may share it.
  close(descriptor_);
}

}  // namespace opbridge
