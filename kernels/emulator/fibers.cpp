// A stack is entered once with setcontext. Every later switch is a _longjmp, which needs no system
// call.
#include "kernels/emulator/fibers.h"

#include <sys/mman.h>
#include <ucontext.h>

#include "kernels/emulator/fault.h"

namespace opbridge::emulator {

constinit Fibers fibers;

void Fibers::select(unsigned fiber) {
  if (base_ == kNowhere) {
    void* memory = mmap(nullptr, kAllBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) stop("needs 2 GiB of address space for its threads' stacks");
    madvise(memory, kAllBytes, MADV_NOHUGEPAGE);
    base_ = reinterpret_cast<std::uintptr_t>(memory);
  }
  running_ = &fibers_.at(fiber);
  top_ = base_ + kSlackBytes + (fiber + 1) * kStackBytes;
}

void Fibers::wait_at_entry() {
  if (_setjmp(fibers.running_->entry) == 0) _longjmp(fibers.scheduler_, 1);
  fibers.body_();
  __builtin_unreachable();
}

void Fibers::create() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {reinterpret_cast<void*>(top_ - kStackBytes), 0, kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, wait_at_entry, 0);
  running_->exists = true;
  if (_setjmp(scheduler_) == 0) setcontext(&context);
}

void Fibers::enter(std::jmp_buf& target) {
  if (_setjmp(scheduler_) == 0) _longjmp(target, 1);
}

void Fibers::start(unsigned fiber, void (*body)()) {
  select(fiber);
  if (!running_->exists) create();
  body_ = body;
  enter(running_->entry);
}

void Fibers::resume(unsigned fiber) {
  select(fiber);
  enter(running_->paused);
}

void Fibers::suspend() {
  if (_setjmp(running_->paused) == 0) _longjmp(scheduler_, 1);
}

}  // namespace opbridge::emulator
