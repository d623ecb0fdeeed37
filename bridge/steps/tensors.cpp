#include "bridge/steps/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

#include <utility>

#include "bridge/host/convert.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

c10::IntArrayRef shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
}

c10::IntArrayRef strides_of(const DLTensor& tensor) {
  return {tensor.strides, static_cast<std::size_t>(tensor.ndim)};
}

bool can_be_taken(const at::Tensor& result, const DLTensor& wanted) {
  for (int axis = 0; axis < wanted.ndim; ++axis) {
    if (wanted.shape[axis] > 1 && result.strides()[axis] != wanted.strides[axis]) return false;
  }
  // What borrow_tensor made has no context.
  return result.use_count() == 1 && result.has_storage() && result.storage().use_count() == 1 &&
         result.storage().resizable() && result.storage().data_ptr().get_context() != nullptr &&
         result.storage_offset() == 0 && !result.is_conj() && !result.is_neg();
}

}  // namespace

at::Tensor copy_with_strides(at::Tensor from, c10::IntArrayRef strides) {
  at::Tensor copy = at::empty_strided(from.sizes(), strides, from.options());
  at::Tensor to = copy;
  for (std::int64_t axis = 0; axis < copy.dim(); ++axis) {
    if (copy.stride(axis) != 0 || copy.size(axis) < 2) continue;
    to = to.narrow(axis, 0, 1);
    from = from.narrow(axis, 0, 1);
  }
  to.copy_(from);
  return copy;
}

at::Tensor borrow_tensor(const DLTensor& tensor) {
  const DType dtype = from_dlpack(tensor.dtype).value();
  const c10::Device device = to_torch(tensor.device);
  c10::Storage storage(
      c10::Storage::use_byte_size_t(),
      at::detail::computeStorageNbytes(shape_of(tensor), strides_of(tensor), size_of(dtype)),
      c10::DataPtr(tensor.data, device), /*allocator=*/nullptr, /*resizable=*/false);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage),
      c10::DispatchKeySet(device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA),
      c10::scalarTypeToTypeMeta(to_torch(dtype)));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(shape_of(tensor), strides_of(tensor));
  return view;
}

Buffer take_memory(at::Tensor result, const DLTensor& wanted, const std::string& op) {
  const c10::ScalarType dtype = to_torch(from_dlpack(wanted.dtype).value());
  if (!result.defined()) refuse(op, ": it returned no tensor, where tracing gave one.");
  if (result.scalar_type() != dtype || result.sizes() != shape_of(wanted) ||
      result.device() != to_torch(wanted.device)) {
    refuse(op, ": it returned ", result.scalar_type(), result.sizes(), " on ", result.device(),
           ", but tracing gave ", dtype, shape_of(wanted), " on ", to_torch(wanted.device),
           ". Correct the op's fake kernel, or compile the graph again if the op has changed.");
  }
  if (!can_be_taken(result, wanted))
    result = copy_with_strides(std::move(result), strides_of(wanted));
  c10::DataPtr& memory = result.storage().mutable_data_ptr();
  void* data = memory.get();
  return {data, std::move(memory.move_context())};
}

}  // namespace opbridge
