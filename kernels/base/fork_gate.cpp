#include "kernels/base/fork_gate.h"

#include <pthread.h>

#include <mutex>

namespace opbridge {
namespace {

// Not a recursive mutex, which a child could not unlock, since its thread has a new id.
std::mutex gate;
thread_local int gate_depth = 0;

void close_gate() {
  if (gate_depth++ == 0) gate.lock();
}

void open_gate() {
  if (--gate_depth == 0) gate.unlock();
}

[[maybe_unused]] const int kGateHandlers = pthread_atfork(close_gate, open_gate, open_gate);

}  // namespace

ForkGate::ForkGate() { close_gate(); }

ForkGate::~ForkGate() { open_gate(); }

}  // namespace opbridge
