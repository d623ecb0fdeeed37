// Built into an emulated module, it tells how often each of that module's kernels was launched.
#include <opbridge/kernel.h>

namespace {

/// A line for each kernel: its launches, file, line and signature, with tabs in between.
int write_counts(char* to, size_t room) {
  int size = 0;
  for (const auto* at = opbridge::emulator::first_kernel; at != nullptr; at = at->next) {
    size += snprintf(room == 0 ? to : to + size, room == 0 ? 0 : room - size, "%lu\t%s\t%d\t%s\n",
                     at->launches, at->place.file, at->place.line, at->signature);
  }
  return size;
}

void launch_counts(opbridge::In<float, 1> /*any*/, opbridge::Dyn<uint8_t, 1> text) {
  const int room = write_counts(nullptr, 0) + 1;
  write_counts(reinterpret_cast<char*>(text.allocate(room).data()), room);
}

}  // namespace

OPBRIDGE_EXPORT(launch_counts, "(any: float32[N]) -> (text: uint8[dyn K])");
