// Runs a Program step by step, for profiles.
#pragma once

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "bridge/graphs/run.h"

namespace opbridge {

/// `watch` gets each step's name, op and modules, its time in seconds, and copies of
/// its results if `copy_results` is set. On a GPU the time is between two events, and each step is
/// waited for. It writes only to copies.
using StepLabel = std::tuple<std::string, std::string, std::vector<std::string>>;
using StepWatcher = std::function<void(const StepLabel&, double, std::vector<at::Tensor>)>;
OPBRIDGE_CORE_API void watch_program(const Program& program, at::TensorList arguments,
                                     bool copy_results, const StepWatcher& watch);

}  // namespace opbridge
