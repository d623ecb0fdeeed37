// A lock that a forked child never finds held by a thread that it does not have.
#pragma once

#include <mutex>

namespace opbridge {

/// Locks the object at `guarded`. `fork` waits until no thread holds any such lock.
///
/// Objects share a few mutexes. So the holder must not take a second one, or wait for anything.
[[nodiscard]] std::unique_lock<std::mutex> lock_briefly(const void* guarded);

}  // namespace opbridge
