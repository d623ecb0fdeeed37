// Runs a Program on PyTorch's tensors, below the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <span>

#include "bridge/visibility.h"
#include "graph/runtime/cuda_graphs.h"
#include "graph/runtime/program.h"

namespace opbridge {

/// Inputs, then weights. Borrowed, since counting references would cost more than the checks.
using GraphArguments = std::span<const at::Tensor* const>;
using GraphOutputs = c10::SmallVector<at::Tensor, 4>;

/// Whether it is dense and has data of its own, with no wrapper, subclass or lazy bit.
[[nodiscard]] bool is_plain(const at::Tensor& tensor);

/// Whether the dispatcher has nothing to add to a call from this thread: no mode, transform,
/// tracer, special tensor or gradient.
[[nodiscard]] OPBRIDGE_CORE_API bool can_skip_dispatcher(GraphArguments arguments);

/// Checks the arguments, and copies those whose layout the plan cannot read. The program's writes
/// are made in place. Under PyTorch's
/// profiler each step is an event, unless `cuda_graphs` replays them all at once.
[[nodiscard]] OPBRIDGE_CORE_API GraphOutputs run_program(const Program& program,
                                                         GraphArguments arguments,
                                                         CudaGraphs* cuda_graphs = nullptr);

/// The same, with `observer` told of each step.
GraphOutputs run_observed(const Program& program, GraphArguments arguments, StepObserver& observer);

/// Each throws Error, naming the argument. The last serves symbolic sizes, and ignores the device.
void check_argument_count(const Program::Interface& interface, std::size_t count);
void check_writes(const Program::Interface& interface, GraphArguments arguments);
void check_argument(const Program::Interface& interface, std::size_t position,
                    const at::Tensor& tensor);
void check_traced_argument(const Program::Interface& interface, std::size_t position,
                           const at::Tensor& tensor);

/// A tensor that owns `buffer`, with the dtype, shape and strides of `value`.
[[nodiscard]] at::Tensor adopt(Buffer buffer, const Plan::Value& value, DLDevice device);

[[nodiscard]] OPBRIDGE_CORE_API c10::SmallVector<const at::Tensor*, 32> borrow(
    at::TensorList tensors);

}  // namespace opbridge
