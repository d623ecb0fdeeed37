// Derivatives that nobody declared. They raise when they are computed, not when they are traced:
// AOTAutograd traces the backward along with the forward, which must still compile.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace torch::autograd {
struct Edge;
struct Node;
}  // namespace torch::autograd

namespace opbridge {

struct TensorForm {
  c10::SymDimVector shape;
  at::TensorOptions options;
};

/// Of a gradient that the node receives, and of the one that flows along the edge.
[[nodiscard]] TensorForm form_of(const torch::autograd::Node& node, std::size_t input);
[[nodiscard]] TensorForm form_of(const torch::autograd::Edge& edge);

/// Stands for a gradient of this form. Raises `message` unless `grad` is fake.
[[nodiscard]] at::Tensor missing_gradient(const at::Tensor& grad, const TensorForm& form,
                                          const std::string& message);

/// Makes `result` depend on `inputs`, through a derivative that raises `message`. The result may be
/// fresh, or a tensor or view that was just written in place.
void attach_missing_gradient(const at::Tensor& result, at::TensorList inputs,
                             const std::string& message);

}  // namespace opbridge
