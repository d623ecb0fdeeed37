// Objects that runs borrow, one each, and leave for the next run.
#pragma once

#include <memory>
#include <utility>

#include "kernels/base/brief_lock.h"

namespace opbridge {

/// `T` has a member `std::unique_ptr<T> next_idle`, so that returning one cannot fail.
template <class T>
class IdleList {
 public:
  /// Null if none is idle.
  [[nodiscard]] std::unique_ptr<T> take() {
    const auto lock = lock_briefly(this);
    std::unique_ptr<T> item = std::move(first_);
    if (item) first_ = std::move(item->next_idle);
    return item;
  }

  void give_back(std::unique_ptr<T> item) noexcept {
    const auto lock = lock_briefly(this);
    item->next_idle = std::move(first_);
    first_ = std::move(item);
  }

  /// Frees those that are idle.
  void clear() {
    while (take()) continue;
  }

 private:
  std::unique_ptr<T> first_;
};

}  // namespace opbridge
