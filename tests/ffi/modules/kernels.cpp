// Kernels for tvm-ffi, written as its own documentation has them.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>
#include <tvm/ffi/reflection/registry.h>

#include <algorithm>

namespace {

using tvm::ffi::Tensor;
using tvm::ffi::TensorView;

float* floats(const TensorView& tensor) { return static_cast<float*>(tensor.data_ptr()); }

void affine(const TensorView& x, const tvm::ffi::Optional<TensorView>& bias, double scale,
            int64_t shift, bool negate, const TensorView& y) {
  for (int64_t row = 0; row < x.size(0); ++row) {
    for (int64_t i = 0; i < x.size(1); ++i) {
      const double value = scale * floats(x)[row * x.stride(0) + i * x.stride(1)] + shift +
                           (bias.has_value() ? floats(bias.value())[i] : 0);
      floats(y)[row * y.stride(0) + i] = negate ? -value : value;
    }
  }
}

/// Its scratch tensor comes from the caller's allocator.
Tensor times(const Tensor& a, const Tensor& b, Tensor c) {
  const Tensor scratch =
      Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, a.shape(), a.dtype(), a.device());
  for (int64_t i = 0; i < a.numel(); ++i) floats(scratch)[i] = floats(a)[i] * floats(b)[i];
  std::copy_n(floats(scratch), a.numel(), floats(c));
  return c;
}

void times_backward(const Tensor& grad, const Tensor& a, const Tensor& b, const Tensor& grad_a,
                    const Tensor& grad_b) {
  times(grad, b, grad_a);
  times(grad, a, grad_b);
}

void dtype_name(const TensorView& x) { TVM_FFI_THROW(ValueError) << "it is " << x.dtype(); }

void keep(const Tensor& x) { static const Tensor kept = x; }

void stream(const TensorView& x, int64_t expected) {
  const void* current = TVMFFIEnvGetStream(x.device().device_type, x.device().device_id);
  TVM_FFI_ICHECK_EQ(reinterpret_cast<int64_t>(current), expected);
}

}  // namespace

// NOLINTBEGIN
TVM_FFI_DLL_EXPORT_TYPED_FUNC(affine, affine);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(times, times);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(times_backward, times_backward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(dtype_name, dtype_name);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(keep, keep);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(stream, stream);
TVM_FFI_STATIC_INIT_BLOCK() { tvm::ffi::reflection::GlobalDef().def("opbridge_tests.keep", keep); }
// NOLINTEND
