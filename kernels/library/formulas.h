// The arithmetic of the pointwise ops. V is a vector on the CPU and a scalar on CUDA.
#pragma once

#include <opbridge/context.h>
#include <opbridge/half.h>

#if !defined(__CUDACC__)
#include <opbridge/simd.h>
#endif

namespace opbridge::library::inline OPBRIDGE_TARGET {

#if defined(__CUDACC__)
#define OPBRIDGE_FORMULA __device__
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
__device__ inline double sigmoid(double x) { return 1 / (1 + exp(-x)); }
#else
#define OPBRIDGE_FORMULA
using simd::sigmoid;
using simd::sqrt;
#endif

struct Add {
  template <class V>
  OPBRIDGE_FORMULA void operator()(const V (&in)[2], V (&out)[1]) const {
    out[0] = in[0] + in[1];
  }
};

struct AddBackward {
  template <class V>
  OPBRIDGE_FORMULA void operator()(const V (&in)[1], V (&out)[2]) const {
    out[0] = out[1] = in[0];
  }
};

struct Swiglu {
  template <class V>
  OPBRIDGE_FORMULA void operator()(const V (&in)[2], V (&out)[1]) const {
    const auto& [gate, up] = in;
    out[0] = gate * sigmoid(gate) * up;
  }
};

struct SwigluBackward {
  template <class V>
  OPBRIDGE_FORMULA void operator()(const V (&in)[3], V (&out)[2]) const {
    const auto& [grad_y, gate, up] = in;
    auto& [grad_gate, grad_up] = out;
    const V open = sigmoid(gate);
    grad_gate = grad_y * up * open * (1 + gate * (1 - open));
    grad_up = grad_y * (gate * open);
  }
};

/// One step of torch.optim.AdamW, with its constants rounded to W.
template <class W>
class AdamwStep {
 public:
  /// Fails on the settings that torch.optim.AdamW refuses.
  AdamwStep(int64_t step, double lr, double beta1, double beta2, double eps, double weight_decay)
      : decay_(static_cast<W>(1 - lr * weight_decay)),
        rate1_(static_cast<W>(1 - beta1)),
        beta2_(static_cast<W>(beta2)),
        rate2_(static_cast<W>(1 - beta2)),
        eps_(static_cast<W>(eps)),
        step_size_(static_cast<W>(lr / bias_correction(beta1, step))),
        root_scale_(static_cast<W>(1 / __builtin_sqrt(bias_correction(beta2, step)))) {
    if (step < 1) fail("'step' is %lld, but steps count from 1", 0LL + step);
    require(lr >= 0, "lr", lr, "at least 0");
    require(beta1 >= 0 && beta1 < 1, "beta1", beta1, "in [0, 1)");
    require(beta2 >= 0 && beta2 < 1, "beta2", beta2, "in [0, 1)");
    require(eps >= 0, "eps", eps, "at least 0");
    require(weight_decay >= 0, "weight_decay", weight_decay, "at least 0");
  }

  template <class V>
  OPBRIDGE_FORMULA void operator()(const V (&in)[4], V (&out)[3]) const {
    const auto& [param, grad, exp_avg, exp_avg_sq] = in;
    auto& [new_param, mean, square] = out;
    // As torch.lerp does, start from the nearer end.
    mean = rate1_ < W{0.5} ? exp_avg + (grad - exp_avg) * rate1_
                           : grad - (grad - exp_avg) * (1 - rate1_);
    square = exp_avg_sq * beta2_ + grad * rate2_ * grad;
    new_param = param * decay_ - mean * step_size_ / (sqrt(square) * root_scale_ + eps_);
  }

 private:
  static double bias_correction(double beta, int64_t step) {
    return 1 - __builtin_pow(beta, static_cast<double>(step));
  }

  static void require(bool holds, const char* name, double value, const char* range) {
    if (!holds) fail("'%s' is %g, but must be %s", name, value, range);
  }

  W decay_, rate1_, beta2_, rate2_, eps_, step_size_, root_scale_;
};

#undef OPBRIDGE_FORMULA

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
