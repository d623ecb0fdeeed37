// A stand-in for NVIDIA's driver. Device memory is ordinary memory, and queued work runs at once,
// unless its stream is being captured. It enforces the rules of capture that cuda.h states.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace opbridge::testing {

struct RecordingDriver {
  /// Takes the values of a launch's arguments, and gives the work to do.
  using Kernel = std::function<std::function<void()>(void** arguments)>;

  /// Such as `launch scale on main: 2x1x1 blocks of 1x64x1, 0 shared bytes`.
  std::vector<std::string> log;
  /// All generated kernels go by the name `fused_`.
  std::map<std::string, Kernel> kernels;
  /// A stream that the driver created is `capture`.
  std::map<void*, std::string> stream_names;
  /// The start of the next line of the log whose call must fail.
  std::string next_failure;
  /// The GPU of the current context.
  std::function<int()> current_gpu;
  int live_graphs = 0;
};

RecordingDriver& recording_driver();

}  // namespace opbridge::testing
