#include "kernels/emulator/block.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>
#include <utility>

#include "kernels/emulator/fault.h"
#include "kernels/emulator/fibers.h"
#include "kernels/emulator/order.h"

/// Modules declare it const, since it does not change for any one thread.
extern "C" {
[[gnu::visibility("default")]] opbridge::emulator::Position opbridge_emulator_position;
}

namespace opbridge::emulator {
namespace {

bool is_same(const char* a, const char* b) { return a == b || std::strcmp(a, b) == 0; }
bool is_same(Place a, Place b) {
  return a.line == b.line && a.column == b.column && is_same(a.file, b.file);
}

unsigned bit_of(unsigned thread) { return 1U << thread % kWarpSize; }

}  // namespace

Block::Block(const Launch& launch, dim3 size, dim3 grid, Memory& memory, Clock& clock)
    : launch_(launch), memory_(memory), clock_(clock) {
  const unsigned count = size.x * size.y * size.z;
  Order order(launch.kernel->launches, count);
  for (unsigned at = 0; at < count; ++at) {
    threads_.push_back({{at % size.x, at / size.x % size.y, at / size.x / size.y}});
    order_.push_back(order.next());
    idle_fibers_.push_back(count - 1 - at);
  }
  warps_.resize((count + kWarpSize - 1) / kWarpSize);
  opbridge_emulator_position.block_size = size;
  opbridge_emulator_position.grid_size = grid;
  current_ = this;
}

Block::~Block() {
  memory_.end_launch(poison_for(launch_.kernel->launches));
  current_ = nullptr;
}

void Block::reset() {
  for (unsigned at = 0; at < threads_.size(); ++at) {
    threads_[at].state = Thread::State::kNew;
    warps_[at / kWarpSize].alive |= bit_of(at);
  }
  ready_.assign(order_.rbegin(), order_.rend());
  clock_.start_block();
}

void Block::run(uint3 index) {
  opbridge_emulator_position.block = index;
  reset();
  while (!ready_.empty()) {
    const unsigned thread = ready_.back();
    ready_.pop_back();
    take_turn(thread);
    if (ready_.empty()) pass_barrier();
  }
  memory_.end_block();
}

void Block::take_turn(unsigned thread) {
  Thread& own = threads_[running_ = thread];
  opbridge_emulator_position.thread = own.index;
  clock_.switch_to(thread);
  if (std::exchange(own.state, Thread::State::kReady) == Thread::State::kNew) {
    own.fiber = idle_fibers_.back();
    idle_fibers_.pop_back();
    fibers.start(own.fiber, run_thread);
  } else {
    fibers.resume(own.fiber);
  }
  if (fault_) {
    stop("thread ", text_of(own.index), " of block ", text_of(opbridge_emulator_position.block),
         " ", *fault_);
  }
}

/// No thread can run, so all have ended, or all are at one barrier, or they would wait for ever.
void Block::pass_barrier() {
  using enum Thread::State;
  auto waiter = std::ranges::find(threads_, kAtWarpBarrier, &Thread::state);
  if (waiter != threads_.end()) refuse_deadlock(*waiter);
  waiter = std::ranges::find(threads_, kAtBarrier, &Thread::state);
  if (waiter == threads_.end()) return;
  for (const Thread& other : threads_) {
    if (other.state == kAtBarrier && is_same(other.place, waiter->place)) continue;
    stop("thread ", text_of(other.index), " of block ", text_of(opbridge_emulator_position.block),
         " skips the barrier at ", text_of(waiter->place), ": it ",
         other.state == kDone ? "has returned" : "waits at " + text_of(other.place),
         ". Every thread of a block must reach the same barrier");
  }
  last_votes_ = std::exchange(votes_, 0);
  clock_.pass_barrier();
  ready_.assign(order_.rbegin(), order_.rend());
}

void Block::refuse_deadlock(const Thread& waiter) const {
  stop("thread ", text_of(waiter.index), " of block ", text_of(opbridge_emulator_position.block),
       " would wait for ever in ", waiter.function, " at ", text_of(waiter.place), ". Every lane ",
       "in its mask, 0x", std::hex, waiter.mask, ", must make the same call with the same mask");
}

/// Releases the lanes that `thread` waits with, if all have come. One that has ended need not.
void Block::pass_warp_barrier(unsigned thread) {
  Warp& warp = warps_[thread / kWarpSize];
  const Thread& own = threads_[thread];
  const unsigned present = own.mask & warp.alive;
  if ((warp.waiting & present) != present) return;
  const unsigned first = thread - thread % kWarpSize;
  Lanes all{present};
  std::memset(all.values, poison_for(launch_.kernel->launches - 1), sizeof(all.values));
  for (unsigned left = present; left != 0; left &= left - 1) {
    const unsigned lane = std::countr_zero(left);
    const Thread& other = threads_[first + lane];
    if (other.mask != own.mask || !is_same(other.function, own.function)) return;
    all.values[lane] = other.value;
  }
  warp.waiting &= ~present;
  clock_.pass_warp_barrier(thread / kWarpSize, own.mask);
  Order order(launch_.kernel->launches, kWarpSize);
  for (unsigned turn = 0; turn < kWarpSize; ++turn) {
    all.own = order.next();
    if ((present & bit_of(all.own)) == 0) continue;
    *threads_[first + all.own].lanes = all;
    threads_[first + all.own].state = Thread::State::kReady;
    // Behind a thread that is polling, warps that meet again and again would starve the others.
    ready_.push_front(first + all.own);
  }
}

void Block::run_thread() {
  Block& self = current();
  self.guarded([&] {
    try {
      self.launch_.body(self.launch_.parameters);
    } catch (const std::exception&) {
      throw;
    } catch (...) {
      stop("throws, which device code cannot do");
    }
    self.finish_thread();
  });
  abandon();
}

void Block::finish_thread() {
  memory_.settle(clock_);
  progress_.advance();
  threads_[running_].state = Thread::State::kDone;
  idle_fibers_.push_back(threads_[running_].fiber);
  Warp& warp = warps_[running_ / kWarpSize];
  warp.alive &= ~bit_of(running_);
  const unsigned first = running_ - running_ % kWarpSize;
  for (unsigned lane = 0; warp.waiting != 0 && lane < kWarpSize; ++lane) {
    if ((warp.waiting & bit_of(lane)) != 0) pass_warp_barrier(first + lane);
  }
}

void Block::wait(Thread::State state) {
  memory_.settle(clock_);
  threads_[running_].state = state;
  if (state == Thread::State::kAtWarpBarrier) pass_warp_barrier(running_);
  fibers.suspend();
}

unsigned Block::meet_block(bool vote, Place place) {
  threads_[running_].place = place;
  votes_ += vote;
  progress_.meet();
  wait(Thread::State::kAtBarrier);
  return last_votes_;
}

void Block::meet_warp(const char* function, unsigned mask, std::uint64_t value, Place place,
                      Lanes& lanes) {
  if ((mask & bit_of(running_)) == 0) {
    stop("calls ", function, " at ", text_of(place), ", but is not in its mask, 0x", std::hex,
         mask);
  }
  Thread& own = threads_[running_];
  own = {own.index, own.state, own.fiber, place, function, mask, value, &lanes};
  progress_.meet();
  warps_[running_ / kWarpSize].waiting |= bit_of(running_);
  wait(Thread::State::kAtWarpBarrier);
}

void Block::fence() {
  memory_.settle(clock_);
  memory_.note_fence();
}

bool Block::is_unwatched(const void* address, std::size_t bytes) const {
  return is_within(address, bytes, launch_.module_begin,
                   launch_.module_end - launch_.module_begin) ||
         is_within(address, bytes, launch_.parameters, launch_.parameter_bytes) ||
         is_within(address, bytes, &opbridge_emulator_position, sizeof(Position));
}

void Block::access(Access access, const void* address, std::size_t bytes) {
  if (fibers.is_local(address) || bytes == 0) return;
  if (access == Access::kWrite) {
    progress_.advance();
  } else {
    progress_.read(address);
  }
  // No other thread may run yet, since this one may be giving a static variable its first value.
  if (is_unwatched(address, bytes)) return;
  if (fibers.holds(address)) stop(verb_of(access), " the local memory of another thread");
  if (progress_.should_yield()) {
    ready_.push_front(running_);
    wait(Thread::State::kReady);
  }
  memory_.check(clock_, access, address, bytes);
}

void Block::note(const std::exception& error) {
  fault_ = concat(dynamic_cast<const Fault*>(&error) == nullptr ? "fails: " : "", error.what());
}

void Block::abandon() {
  fibers.suspend();
  __builtin_unreachable();
}

}  // namespace opbridge::emulator
