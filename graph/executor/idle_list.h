// Objects that runs borrow, one each, and leave for the next run.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace opbridge {

/// `T` has a member `std::unique_ptr<T> next_idle`, so that returning one cannot fail.
template <class T>
class IdleList {
 public:
  /// Null if none is idle.
  [[nodiscard]] std::unique_ptr<T> take() {
    const std::scoped_lock lock(mutex_);
    std::unique_ptr<T> item = std::move(first_);
    if (item) first_ = std::move(item->next_idle);
    return item;
  }

  void give_back(std::unique_ptr<T> item) noexcept {
    const std::scoped_lock lock(mutex_);
    item->next_idle = std::move(first_);
    first_ = std::move(item);
  }

 private:
  std::mutex mutex_;
  std::unique_ptr<T> first_;
};

}  // namespace opbridge
