// Makes the builders of one cache entry take turns, across threads and processes.
#pragma once

#include <filesystem>

namespace opbridge {

/// It only saves work, so where the file cannot be locked it does nothing. The system drops it when
/// its holder dies, and a forked child does not inherit it.
class EntryLock {
 public:
  explicit EntryLock(const std::filesystem::path& path);
  EntryLock(const EntryLock&) = delete;
  EntryLock& operator=(const EntryLock&) = delete;
  ~EntryLock();

 private:
  int descriptor_;
};

}  // namespace opbridge
