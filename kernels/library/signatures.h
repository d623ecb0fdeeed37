// The bundled ops' signatures, shared by their CPU and CUDA kernels. docs/bundled-ops.md says what
// each op computes.
//
// Every kernel copes with any element's address, so that offset views are not copied.
#pragma once

#include <opbridge/kernel.h>

namespace opbridge::library {

inline constexpr const char* kVadd =
    "vadd(a: T[...], b: T[...]) -> (c: T[...]) @broadcast @rowwise @strided(a, b) @align(1)";
inline constexpr const char* kVaddBackward =
    "vadd_backward(grad_c: T[...]) -> (grad_a: T[...], grad_b: T[...])"
    " @rowwise @strided(grad_c) @align(1)";
inline constexpr const char* kVaddBackwardBackward =
    "vadd_backward_backward(grad_grad_a: T[...], grad_grad_b: T[...]) -> (grad_grad_c: T[...])"
    " @rowwise @align(1)";

inline constexpr const char* kSwiglu =
    "swiglu(gate: T[...], up: T[...]) -> (y: T[...]) @rowwise @strided(gate, up) @align(1)";
inline constexpr const char* kSwigluBackward =
    "swiglu_backward(grad_y: T[...], gate: T[...], up: T[...])"
    " -> (grad_gate: T[...], grad_up: T[...]) @rowwise @strided(grad_y, gate, up) @align(1)";

// The backward reads each row anyway, so finding its scale again costs less than saving it.
inline constexpr const char* kRmsNorm =
    "rms_norm(x: T[..., D], weight: T[D], eps: float = 1e-6) -> (y: T[..., D]) @rowwise @align(1)";
inline constexpr const char* kRmsNormBackward =
    "rms_norm_backward(grad_y: T[..., D], x: T[..., D], weight: T[D], eps: float)"
    " -> (grad_x: T[..., D], grad_weight: T[D]) @align(1)";

inline constexpr const char* kRope =
    "rope(x: T[..., H, S, 2*P], cos: T[..., S, 2*P], sin: T[..., S, 2*P]) -> (y: T[..., H, S, 2*P])"
    " @broadcast @rowwise @strided(x, cos, sin) @align(1)";
inline constexpr const char* kRopeBackward =
    "rope_backward(grad_y: T[..., H, S, 2*P], cos: T[..., S, 2*P], sin: T[..., S, 2*P])"
    " -> (grad_x: T[..., H, S, 2*P]) @broadcast @rowwise @strided(grad_y, cos, sin) @align(1)";
inline constexpr const char* kRopeBackwardBackward =
    "rope_backward_backward(grad_grad_x: T[..., H, S, 2*P], cos: T[..., S, 2*P],"
    " sin: T[..., S, 2*P]) -> (grad_grad_y: T[..., H, S, 2*P])"
    " @broadcast @rowwise @strided(grad_grad_x, cos, sin) @align(1)";

// A row's softmax is exp(logit - softmax[0]) * softmax[1]. One log-sum-exp would lose the small
// term beside a large logit. For an ignored row, softmax[1] is its whole gradient: zero, or NaN
// where PyTorch's is. `count` is the number of rows that are not ignored.
inline constexpr const char* kCrossEntropy =
    "cross_entropy(logits: T[..., V], target: int64[...], ignore_index: int = -100)"
    " -> (loss: T[], softmax: saved float64[..., 2], count: saved int64[])"
    " @autocast(float32) @align(1)";
inline constexpr const char* kCrossEntropyBackward =
    "cross_entropy_backward(grad_loss: T[], logits: T[..., V], target: int64[...],"
    " ignore_index: int, softmax: float64[..., 2], count: int64[])"
    " -> (grad_logits: T[..., V]) @align(1)";

inline constexpr const char* kAdamwStep =
    "adamw_step_(param: mut T[...], grad: T[...], exp_avg: mut T[...], exp_avg_sq: mut T[...],"
    " step: int, lr: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8,"
    " weight_decay: float = 1e-2) -> () @rowwise @align(1) @nocapture";

}  // namespace opbridge::library

#define OPBRIDGE_FLOATING_TYPES float, double, ::opbridge::BFloat16, ::opbridge::Half
