// Keeps fork out of work that a child could neither finish nor undo.
#pragma once

namespace opbridge {

/// While one lives, no other thread can make one, and a fork in another thread waits. A thread may
/// hold several. The work must be short, and must not wait for Python, which forks with its lock.
class ForkGate {
 public:
  ForkGate();
  ForkGate(const ForkGate&) = delete;
  ForkGate& operator=(const ForkGate&) = delete;
  ~ForkGate();
};

}  // namespace opbridge
