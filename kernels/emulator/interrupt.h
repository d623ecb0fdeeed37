// Lets Ctrl-C end a kernel that loops for ever.
#pragma once

#include <csignal>

namespace opbridge::emulator {

/// Once it has been asked, and until it is destroyed, it stands before the process's own handler.
/// So Python still raises KeyboardInterrupt. One exists at a time.
class InterruptWatch {
 public:
  InterruptWatch() = default;
  InterruptWatch(const InterruptWatch&) = delete;
  InterruptWatch& operator=(const InterruptWatch&) = delete;

  ~InterruptWatch() {
    if (is_watching_) sigaction(SIGINT, &previous_, nullptr);
  }

  [[nodiscard]] bool has_fired() {
    if (!is_watching_) start();
    return has_fired_ != 0;
  }

 private:
  void start() {
    has_fired_ = 0;
    sigaction(SIGINT, nullptr, &previous_);
    if (previous_.sa_handler == SIG_DFL || previous_.sa_handler == SIG_IGN) return;
    struct sigaction ours = previous_;
    ours.sa_flags |= SA_SIGINFO;
    ours.sa_sigaction = [](int number, siginfo_t* details, void* context) {
      has_fired_ = 1;
      (previous_.sa_flags & SA_SIGINFO) != 0 ? previous_.sa_sigaction(number, details, context)
                                             : previous_.sa_handler(number);
    };
    is_watching_ = sigaction(SIGINT, &ours, nullptr) == 0;
  }

  static inline volatile std::sig_atomic_t has_fired_ = 0;
  static inline struct sigaction previous_ = {};
  bool is_watching_ = false;
};

}  // namespace opbridge::emulator
