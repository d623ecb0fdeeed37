// The arithmetic of the pointwise ops. V is a vector on the CPU and a scalar on CUDA.
#pragma once

#include "functions.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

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

struct AdamwSettings {
  double lr, beta1, beta2, eps, weight_decay;

  /// Fails on those that torch.optim.AdamW refuses.
  void check() const {
    require(lr >= 0, "lr", lr, "at least 0");
    require(beta1 >= 0 && beta1 < 1, "beta1", beta1, "in [0, 1)");
    require(beta2 >= 0 && beta2 < 1, "beta2", beta2, "in [0, 1)");
    require(eps >= 0, "eps", eps, "at least 0");
    require(weight_decay >= 0, "weight_decay", weight_decay, "at least 0");
  }

 private:
  static void require(bool holds, const char* name, double value, const char* range) {
    if (!holds) fail("'%s' is %g, but must be %s", name, value, range);
  }
};

/// One step of torch.optim.AdamW, with its constants rounded to W.
template <class W>
class AdamwStep {
 public:
  OPBRIDGE_HOST_DEVICE AdamwStep(double step, const AdamwSettings& given, bool maximize = false)
      : sign_(maximize ? -1 : 1),
        decay_(static_cast<W>(1 - given.lr * given.weight_decay)),
        rate1_(static_cast<W>(1 - given.beta1)),
        beta2_(static_cast<W>(given.beta2)),
        rate2_(static_cast<W>(1 - given.beta2)),
        eps_(static_cast<W>(given.eps)),
        step_size_(static_cast<W>(given.lr / (1 - ::pow(given.beta1, step)))),
        root_scale_(static_cast<W>(1 / ::sqrt(1 - ::pow(given.beta2, step)))) {}

  /// From the parameter, its gradient and two moments to the parameter and the moments. AMSGrad
  /// has a third, the highest that the second has been.
  template <class V, int Count>
  OPBRIDGE_FORMULA void operator()(const V (&in)[Count], V (&out)[Count - 1]) const {
    const V grad = in[1] * sign_;
    // As torch.lerp does, start from the nearer end.
    out[1] =
        rate1_ < W{0.5} ? in[2] + (grad - in[2]) * rate1_ : grad - (grad - in[2]) * (1 - rate1_);
    out[2] = in[3] * beta2_ + grad * rate2_ * grad;
    if constexpr (Count == 5) out[3] = maximum(in[4], out[2]);
    out[0] = in[0] * decay_ - out[1] * step_size_ / (sqrt(out[Count - 2]) * root_scale_ + eps_);
  }

 private:
  W sign_, decay_, rate1_, beta2_, rate2_, eps_, step_size_, root_scale_;
};

}  // namespace opbridge::library::inline OPBRIDGE_TARGET
