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
    "rms_norm(x: T[..., D], weight: W[D], eps: float = 1e-6, offset: float = 0.0)"
    " -> (y: T[..., D]) @rowwise @autocast(widest) @align(1)";
inline constexpr const char* kRmsNormBackward =
    "rms_norm_backward(grad_y: T[..., D], x: T[..., D], weight: W[D], eps: float,"
    " offset: float = 0.0) -> (grad_x: T[..., D], grad_weight: W[D]) @align(1)";

inline constexpr const char* kAddRmsNorm =
    "add_rms_norm(x: T[..., D], residual: T[..., D], weight: W[D], eps: float = 1e-6,"
    " offset: float = 0.0) -> (y: T[..., D], total: T[..., D])"
    " @rowwise @autocast(widest) @align(1)";
inline constexpr const char* kAddRmsNormBackward =
    "add_rms_norm_backward(grad_y: T[..., D], grad_total: T[..., D]?, total: T[..., D],"
    " weight: W[D], eps: float, offset: float)"
    " -> (grad_x: T[..., D], grad_residual: T[..., D], grad_weight: W[D]) @align(1)";

// `unrotated` is not inferred: angles of half the width, as other libraries take them, must raise.
inline constexpr const char* kRope =
    "rope(x: T[..., H, S, 2*P + unrotated], cos: T[..., S, 2*P], sin: T[..., S, 2*P],"
    " unrotated: int = 0) -> (y: T[..., H, S, 2*P + unrotated])"
    " @broadcast @rowwise @strided(x, cos, sin) @align(1)";
inline constexpr const char* kRopeBackward =
    "rope_backward(grad_y: T[..., H, S, 2*P + unrotated], cos: T[..., S, 2*P], sin: T[..., S, 2*P],"
    " unrotated: int = 0) -> (grad_x: T[..., H, S, 2*P + unrotated])"
    " @broadcast @rowwise @strided(grad_y, cos, sin) @align(1)";
inline constexpr const char* kRopeBackwardBackward =
    "rope_backward_backward(grad_grad_x: T[..., H, S, 2*P + unrotated], cos: T[..., S, 2*P],"
    " sin: T[..., S, 2*P], unrotated: int = 0) -> (grad_grad_y: T[..., H, S, 2*P + unrotated])"
    " @broadcast @rowwise @strided(grad_grad_x, cos, sin) @align(1)";

enum class Reduction : int64_t { kMean, kSum };

// A row's softmax is exp(logit - softmax[0]) * softmax[1]. One log-sum-exp would lose the small
// term beside a large logit. For an ignored row, softmax[1] is its whole gradient: zero, or NaN
// where PyTorch's is. `count` is the number of rows that are not ignored.
inline constexpr const char* kCrossEntropy =
    "cross_entropy(logits: T[..., V], target: int64[...], ignore_index: int = -100,"
    " reduction: {mean, sum} = mean, label_smoothing: float = 0.0)"
    " -> (loss: T[], softmax: saved float64[..., 2], count: saved int64[])"
    " @autocast(float32) @align(1)";
inline constexpr const char* kCrossEntropyBackward =
    "cross_entropy_backward(grad_loss: T[], logits: T[..., V], target: int64[...],"
    " ignore_index: int, softmax: float64[..., 2], count: int64[], reduction: {mean, sum} = mean,"
    " label_smoothing: float = 0.0) -> (grad_logits: T[..., V]) @align(1)";

inline constexpr const char* kCrossEntropyRows =
    "cross_entropy_rows(logits: T[..., V], target: int64[...], ignore_index: int = -100,"
    " label_smoothing: float = 0.0) -> (loss: T[...], softmax: saved float64[..., 2])"
    " @rowwise @autocast(float32) @align(1)";
inline constexpr const char* kCrossEntropyRowsBackward =
    "cross_entropy_rows_backward(grad_loss: T[...], logits: T[..., V], target: int64[...],"
    " ignore_index: int, softmax: float64[..., 2], label_smoothing: float)"
    " -> (grad_logits: T[..., V]) @rowwise @align(1)";

// One chunk of a loss head. The first `classes` columns of `products` hold the linear layer's
// results. A row of `results` is its target's smoothed log-probability, and its entropy. Given
// their gradients as `upstream`, the products are overwritten with their own.
inline constexpr const char* kHeadRows =
    "_head_rows_(products: mut T[N, P], classes: int, target: int64[N], upstream: float64[N, 2]?,"
    " ignore_index: int, label_smoothing: float, scale: float, softcap: float?)"
    " -> (results: nograd float64[N, 2]) @align(1)";

inline constexpr const char* kAdamwStep =
    "adamw_step_(param: mut T[...], grad: T[...], exp_avg: mut T[...], exp_avg_sq: mut T[...],"
    " step: int, lr: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-8,"
    " weight_decay: float = 1e-2) -> () @rowwise @align(1) @nocapture";

// `moments` is every exp_avg, then every exp_avg_sq, and for AMSGrad then every max_exp_avg_sq.
// `settings` is lr, beta1, beta2, eps and weight_decay. Nothing changes if `skip` is not zero.
inline constexpr const char* kAdamwGroup =
    "_adamw_group_(params: mut list T[*], grads: list T[*], moments: mut list T[*],"
    " steps: mut list float32[*], settings: float64[5], maximize: bool, skip: float32[]?)"
    " -> () @align(1)";

}  // namespace opbridge::library

#define OPBRIDGE_FLOATING_TYPES float, double, ::opbridge::BFloat16, ::opbridge::Half
