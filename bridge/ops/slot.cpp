#include "bridge/ops/slot.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "kernels/base/layout.h"
#include "kernels/foreign/tvm/tvm_abi.h"

namespace opbridge {
namespace {

/// Flattens or pads the slot's first `from` axes into `to`. False if the strides do not flatten.
bool fit_axes(Slot& slot, std::size_t from, std::size_t to) {
  if (to >= from) {
    slot.sizes.insert(slot.sizes.begin(), to - from, 1);
    slot.strides.insert(slot.strides.begin(), to - from, 0);
    return true;
  }
  const std::span<const std::int64_t> merged(slot.sizes.data(), from);
  const std::int64_t count = c10::multiply_integers(merged);
  const auto stride = count == 0 ? 0 : flat_stride(merged, slot.strides);
  if (!stride) return false;
  slot.sizes.erase(slot.sizes.begin() + 1, slot.sizes.begin() + from);
  slot.strides.erase(slot.strides.begin() + 1, slot.strides.begin() + from);
  slot.sizes[0] = count;
  slot.strides[0] = *stride;
  return true;
}

}  // namespace

void Presenter::present(Slot& slot) const {
  if (!slot.overlaps && view(slot, *slot.tensor)) return;
  slot.copy = compact_copy(*slot.parameter, *slot.tensor);
  view(slot, slot.copy);
}

/// The tensor's shape once `...` is broadcast.
RealCall::Shape Presenter::full_shape(const Parameter& parameter, const at::Tensor& tensor) const {
  const c10::IntArrayRef sizes = tensor.sizes();
  if (!parameter.leading) return {sizes.begin(), sizes.end()};
  RealCall::Shape shape(bound_->leading().begin(), bound_->leading().end());
  shape.append(sizes.end() - parameter.extents.size(), sizes.end());
  return shape;
}

at::Tensor Presenter::compact_copy(const Parameter& parameter, const at::Tensor& tensor) const {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const RealCall::Shape shape = full_shape(parameter, tensor);
  if (signature_.alignment <= widest_alignment(bound_.device())) {
    return allocate_tensor(shape, {}, tensor.scalar_type(), bound_.device(), signature_.alignment)
        .copy_(tensor);
  }
  const auto alignment = static_cast<std::int64_t>(signature_.alignment);
  const std::int64_t count = c10::multiply_integers(shape);
  const at::Tensor padded =
      allocate_tensor({count + alignment}, {}, tensor.scalar_type(), bound_.device());
  const std::int64_t gap = -reinterpret_cast<std::intptr_t>(padded.data_ptr()) & (alignment - 1);
  return padded.narrow(0, gap / padded.element_size(), count).view(shape).copy_(tensor);
}

/// Describes `tensor` in `slot.view`. False if the kernel cannot take it as it is.
bool Presenter::view(Slot& slot, const at::Tensor& tensor) const {
  const Parameter& parameter = *slot.parameter;
  void* data =
      slot.written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const std::size_t alignment = std::max(signature_.alignment, tensor.itemsize());
  if ((reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) != 0) return false;

  const bool is_plain = is_compact_as_seen(parameter, tensor);
  if (!is_plain && !rearrange(slot, tensor)) return false;
  const c10::IntArrayRef sizes = is_plain ? tensor.sizes() : slot.sizes;
  const c10::IntArrayRef strides = is_plain ? tensor.strides() : slot.strides;

  const DType dtype = dtype_of(parameter, bound_->dtypes());
  const bool is_ours = variant_.kernel.takes_context;
  slot.view = {
      .data = data,
      .device = to_dlpack(bound_.device()),
      .ndim = static_cast<std::int32_t>(sizes.size()),
      .dtype = is_ours ? to_dlpack(dtype) : tvm_dtype(dtype),
      .shape = const_cast<std::int64_t*>(sizes.data()),
      .strides = is_ours || parameter.strided ? const_cast<std::int64_t*>(strides.data()) : nullptr,
      .byte_offset = 0};
  return true;
}

/// Whether the tensor's own sizes and strides are those that the kernel should see.
bool Presenter::is_compact_as_seen(const Parameter& parameter, const at::Tensor& tensor) const {
  const c10::IntArrayRef sizes = tensor.sizes();
  const c10::IntArrayRef strides = tensor.strides();
  const std::span<const std::int64_t> leading =
      bound_->leading().first(parameter.leading ? bound_->leading().size() : 0);
  if (sizes.size() != parameter.rank(leading.size())) return false;
  if (parameter.leading && leading.size() != variant_.leading_rank) return false;
  std::int64_t stride = 1;
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (strides[axis] != stride || (axis < leading.size() && sizes[axis] != leading[axis]))
      return false;
    stride *= sizes[axis];
  }
  return true;
}

/// Fills the slot's sizes and strides. False if the kernel cannot take this layout.
bool Presenter::rearrange(Slot& slot, const at::Tensor& tensor) const {
  const Parameter& parameter = *slot.parameter;
  slot.sizes = full_shape(parameter, tensor);
  const std::int64_t count = c10::multiply_integers(slot.sizes);
  const bool compact = count == 0 || (count == tensor.numel() && tensor.is_contiguous());
  if (!compact && !parameter.strided) return false;
  slot.strides.assign(slot.sizes.size(), 0);
  for (std::size_t back = 1; !compact && back <= tensor.sizes().size(); ++back) {
    if (tensor.sizes().end()[-back] != 1) slot.strides.end()[-back] = tensor.strides().end()[-back];
  }
  if (parameter.leading && !fit_axes(slot, bound_->leading().size(), variant_.leading_rank)) {
    return false;
  }
  if (parameter.any_shape && !variant_.bare && !fit_axes(slot, slot.sizes.size(), 1)) return false;
  // An axis of extent 1 may arrive with any stride. Kernels always see the compact one.
  std::int64_t stride = 1;
  for (std::size_t axis = slot.sizes.size(); axis-- > 0;) {
    if (compact || slot.sizes[axis] == 1) slot.strides[axis] = stride;
    stride = slot.strides[axis] * slot.sizes[axis];
  }
  return true;
}

}  // namespace opbridge
