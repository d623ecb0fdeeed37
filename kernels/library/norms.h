// rms_norm and add_rms_norm, for any device. `Device<T, W>` has the two functions that serve both.
#pragma once

#include <opbridge/kernel.h>

#include "signatures.h"

namespace opbridge::library::inline OPBRIDGE_TARGET {

template <class W>
struct Weight {
  const W* data;
  Wide<W> offset;

  Weight(In<W, 1> weight, double offset)
      : data(weight.data()), offset(static_cast<Wide<W>>(offset)) {}
};

/// What add_rms_norm reads and writes beyond rms_norm's tensors. Either may be null.
template <class T>
struct Extra {
  const T* in = nullptr;
  T* out = nullptr;

  [[nodiscard]] Extra moved(int64_t count) const {
    return {in != nullptr ? in + count : in, out != nullptr ? out + count : out};
  }
};

template <template <class, class> class Device, class T, class W>
void rms_norm(Context context, In<T, 2> x, In<W, 1> weight, double eps, double offset,
              Out<T, 2> y) {
  Device<T, W>::kForward(context, x, {}, {weight, offset}, eps, y.data());
}

template <template <class, class> class Device, class T, class W>
void rms_norm_backward(Context context, In<T, 2> grad_y, In<T, 2> x, In<W, 1> weight, double eps,
                       double offset, Out<T, 2> grad_x, Out<W, 1> grad_weight) {
  Device<T, W>::kBackward(context, grad_y.data(), x, {}, {weight, offset}, eps, grad_x.data(),
                          grad_weight);
}

template <template <class, class> class Device, class T, class W>
void add_rms_norm(Context context, In<T, 2> x, In<T, 2> residual, In<W, 1> weight, double eps,
                  double offset, Out<T, 2> y, Out<T, 2> total) {
  Device<T, W>::kForward(context, x, {residual.data(), total.data()}, {weight, offset}, eps,
                         y.data());
}

template <template <class, class> class Device, class T, class W>
void add_rms_norm_backward(Context context, In<T, 2> grad_y, Optional<In<T, 2>> grad_total,
                           In<T, 2> total, In<W, 1> weight, double eps, double offset,
                           Out<T, 2> grad_x, Out<T, 2> grad_residual, Out<W, 1> grad_weight) {
  Device<T, W>::kBackward(context, grad_y.data(), total,
                          {grad_total ? grad_total.data() : nullptr, grad_residual.data()},
                          {weight, offset}, eps, grad_x.data(), grad_weight);
}

}  // namespace opbridge::library::inline OPBRIDGE_TARGET

// Equal types, and float32 with a 16-bit type in either order.
#define OPBRIDGE_EXPORT_MIXED(EXPORT, Device, function, signature)      \
  template <class T>                                                    \
  constexpr auto& signature##Equal = function<Device, T, T>;            \
  template <class T>                                                    \
  constexpr auto& signature##WideWeight = function<Device, T, float>;   \
  template <class W>                                                    \
  constexpr auto& signature##NarrowWeight = function<Device, float, W>; \
  EXPORT(signature##Equal, signature, OPBRIDGE_FLOATING_TYPES);         \
  EXPORT(signature##WideWeight, signature, BFloat16, Half);             \
  EXPORT(signature##NarrowWeight, signature, BFloat16, Half)

/// `EXPORT` is OPBRIDGE_EXPORT or OPBRIDGE_EXPORT_CUDA.
#define OPBRIDGE_EXPORT_NORMS(EXPORT, Device)                                 \
  OPBRIDGE_EXPORT_MIXED(EXPORT, Device, rms_norm, kRmsNorm);                  \
  OPBRIDGE_EXPORT_MIXED(EXPORT, Device, rms_norm_backward, kRmsNormBackward); \
  OPBRIDGE_EXPORT_MIXED(EXPORT, Device, add_rms_norm, kAddRmsNorm);           \
  OPBRIDGE_EXPORT_MIXED(EXPORT, Device, add_rms_norm_backward, kAddRmsNormBackward)
