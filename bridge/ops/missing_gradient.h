// Derivatives that nobody declared. They raise when they are computed, not when they are traced:
// AOTAutograd traces the backward along with the forward, which must still compile.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace torch::autograd {
struct Edge;
}

namespace opbridge {

/// Stands for the gradient that flows along `edge`. Raises `message` unless `grad` is fake.
[[nodiscard]] at::Tensor missing_gradient(const at::Tensor& grad, const torch::autograd::Edge& edge,
                                          const std::string& message);

/// Makes `result` depend on `inputs`, through a derivative that raises `message`. The result may be
/// fresh, or a tensor or view that was just written in place.
void attach_missing_gradient(const at::Tensor& result, at::TensorList inputs,
                             const std::string& message);

}  // namespace opbridge
