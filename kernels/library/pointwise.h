// The pointwise ops, for any device. `Device::map(context, formula, layout, outputs)` applies the
// formula to every element. Its outputs are compact, and each may be one of its inputs.
#pragma once

#include <opbridge/kernel.h>

#include "formulas.h"
#include "layout.h"
#include "signatures.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

template <class T, int Count>
struct Outputs {
  T* data[Count];
};

template <class Device, class T, int Rank>
void vadd(Context context, StridedIn<T, Rank> a, StridedIn<T, Rank> b, Out<T, Rank> c) {
  Device::map(context, Add{}, layout_of(a, b), Outputs<T, 1>{c.data()});
}

template <class Device, class T, int Rank>
void vadd_backward(Context context, StridedIn<T, Rank> grad_c, Out<T, Rank> grad_a,
                   Out<T, Rank> grad_b) {
  Device::map(context, AddBackward{}, layout_of(grad_c),
              Outputs<T, 2>{grad_a.data(), grad_b.data()});
}

template <class Device, class T, int Rank>
void swiglu(Context context, StridedIn<T, Rank> gate, StridedIn<T, Rank> up, Out<T, Rank> y) {
  Device::map(context, Swiglu{}, layout_of(gate, up), Outputs<T, 1>{y.data()});
}

template <class Device, class T, int Rank>
void swiglu_backward(Context context, StridedIn<T, Rank> grad_y, StridedIn<T, Rank> gate,
                     StridedIn<T, Rank> up, Out<T, Rank> grad_gate, Out<T, Rank> grad_up) {
  Device::map(context, SwigluBackward{}, layout_of(grad_y, gate, up),
              Outputs<T, 2>{grad_gate.data(), grad_up.data()});
}

template <class Device, class T, int Rank>
void adamw_step(Context context, Out<T, Rank> param, In<T, Rank> grad, Out<T, Rank> exp_avg,
                Out<T, Rank> exp_avg_sq, int64_t step, double lr, double beta1, double beta2,
                double eps, double weight_decay) {
  if (step < 1) fail("'step' is %lld, but steps count from 1", 0LL + step);
  const AdamwSettings settings{lr, beta1, beta2, eps, weight_decay};
  settings.check();
  Device::map(context, AdamwStep<Wide<T>>(static_cast<double>(step), settings),
              layout_of(param, grad, exp_avg, exp_avg_sq),
              Outputs<T, 3>{param.data(), exp_avg.data(), exp_avg_sq.data()});
}

}  // namespace opbridge::library::inline OPBRIDGE_TARGET

#define OPBRIDGE_EXPORT_RANK(EXPORT, Device, function, signature, rank) \
  template <class T>                                                    \
  constexpr auto& signature##Rank##rank = function<Device, T, rank>;    \
  EXPORT(signature##Rank##rank, signature, OPBRIDGE_FLOATING_TYPES)

// With a variant for its own rank, a view arrives uncopied even if its axes cannot be flattened.
#define OPBRIDGE_EXPORT_RANKS(...)      \
  OPBRIDGE_EXPORT_RANK(__VA_ARGS__, 1); \
  OPBRIDGE_EXPORT_RANK(__VA_ARGS__, 2); \
  OPBRIDGE_EXPORT_RANK(__VA_ARGS__, 3); \
  OPBRIDGE_EXPORT_RANK(__VA_ARGS__, 4)

/// `EXPORT` is OPBRIDGE_EXPORT or OPBRIDGE_EXPORT_CUDA.
#define OPBRIDGE_EXPORT_POINTWISE(EXPORT, Device)                          \
  OPBRIDGE_EXPORT_RANKS(EXPORT, Device, vadd, kVadd);                      \
  OPBRIDGE_EXPORT_RANKS(EXPORT, Device, vadd_backward, kVaddBackward);     \
  OPBRIDGE_EXPORT_RANK(EXPORT, Device, vadd, kVaddBackwardBackward, 1);    \
  OPBRIDGE_EXPORT_RANKS(EXPORT, Device, swiglu, kSwiglu);                  \
  OPBRIDGE_EXPORT_RANKS(EXPORT, Device, swiglu_backward, kSwigluBackward); \
  OPBRIDGE_EXPORT_RANK(EXPORT, Device, adamw_step, kAdamwStep, 1)
