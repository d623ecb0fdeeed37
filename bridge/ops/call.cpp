// The CPU and CUDA kernel of every op: presents PyTorch's tensors as the signature promises.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>

#include "bridge/host/torch_host.h"
#include "bridge/ops/bound_call.h"
#include "kernels/base/layout.h"
#include "kernels/loader/tvm_abi.h"

namespace opbridge {
namespace {

using Shape = BoundCall<ConcreteSizes>::Shape;

at::Tensor allocate(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  if (device.is_cpu()) return at::detail::empty_cpu(shape, dtype);
  const c10::DeviceGuard guard(device);
  return at::detail::empty_generic(shape, c10::GetAllocator(c10::kCUDA),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype,
                                   std::nullopt);
}

Layout layout_of(const at::Tensor& tensor) {
  return {tensor.const_data_ptr(), tensor.element_size(), tensor.sizes(), tensor.strides()};
}

/// One tensor as the kernel sees it.
struct Slot {
  // NOLINTNEXTLINE(*-member-init, *-use-equals-default): a call has no time to clear `view`.
  Slot() {}

  /// Null for scalars and absent tensors.
  const at::Tensor* tensor = nullptr;
  /// Defined if the kernel cannot be given `tensor` itself.
  at::Tensor copy;
  Shape sizes;
  Shape strides;
  DLTensor view;
};

class Call {
 public:
  explicit Call(const Invocation& call)
      : call_(call),
        signature_(call.signature()),
        bound_(call),
        variant_(find_variant()),
        slots_(signature_.parameters.size()) {}

  void run() {
    const std::span<c10::IValue> inputs = call_.inputs();
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      slots_[index].tensor = tensor_in(inputs[index]);
    }
    c10::SmallVector<at::Tensor, 4> outputs(call_.outputs().size());
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      const Parameter& output = call_.outputs()[index];
      if (!bound_->exists(output)) continue;
      outputs[index] = allocate(bound_.shape_of(output), bound_.dtype_of(output), bound_.device());
      if (output.zeros) {
        const at::AutoDispatchBelowADInplaceOrView guard;
        outputs[index].zero_();
      }
      slots_[inputs.size() + index].tensor = &outputs[index];
    }
    if (has_work()) {
      for (std::size_t index = 0; index < slots_.size(); ++index) present(index);
      invoke();
      copy_back();
    }
    call_.finish(outputs);
  }

 private:
  [[nodiscard]] const Variant& find_variant() const {
    const Variants& variants = call_.definition.variants;
    const Variant* variant = variants.find(bound_.variant_key());
    if (variant == nullptr) fail(variants.explain_miss(bound_.variant_key()));
    return *variant;
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(call_.definition.name, ": ", parts...);
  }

  /// An op that writes nothing by its signature, such as a check, still runs.
  [[nodiscard]] bool has_work() const {
    bool writes = false;
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (!signature_.is_written(index) || slots_[index].tensor == nullptr) continue;
      if (slots_[index].tensor->numel() != 0) return true;
      writes = true;
    }
    return !writes;
  }

  void present(std::size_t index) {
    Slot& slot = slots_[index];
    if (slot.tensor == nullptr) return;
    const Parameter& parameter = signature_.parameters[index];
    const bool shares_memory = !signature_.is_output(index) && overlaps_a_mut(index);
    if (shares_memory || !view(slot, parameter, *slot.tensor, signature_.is_written(index))) {
      slot.copy = compact_copy(parameter, *slot.tensor);
      view(slot, parameter, slot.copy, true);
    }
  }

  /// Whether input `index` must be read from a copy. Throws if it is written and that is ambiguous.
  [[nodiscard]] bool overlaps_a_mut(std::size_t index) const {
    const Parameter& parameter = signature_.parameters[index];
    const at::Tensor& tensor = *slots_[index].tensor;
    if (tensor.numel() == 0) return false;
    if (parameter.mut && !tensor.is_contiguous() && may_overlap_itself(layout_of(tensor))) {
      fail("'", parameter.name, "' is written in place, but its elements share memory, as after ",
           "expand(). Clone it first.");
    }
    for (std::size_t other = 0; other < signature_.input_count; ++other) {
      const at::Tensor* written = slots_[other].tensor;
      if (!signature_.parameters[other].mut || other == index || written == nullptr ||
          written->numel() == 0 || !may_overlap(layout_of(tensor), layout_of(*written))) {
        continue;
      }
      if (!parameter.mut) return true;
      fail("'", parameter.name, "' and '", signature_.parameters[other].name,
           "' are both written in place, and may share memory. Clone one of them.");
    }
    return false;
  }

  /// The tensor's shape once `...` is broadcast.
  [[nodiscard]] Shape full_shape(const Parameter& parameter, const at::Tensor& tensor) const {
    const std::span<const std::int64_t> leading = bound_->leading();
    Shape shape(leading.begin(), parameter.leading ? leading.end() : leading.begin());
    shape.append(tensor.sizes().end() - parameter.extents.size(), tensor.sizes().end());
    return shape;
  }

  [[nodiscard]] at::Tensor compact_copy(const Parameter& parameter,
                                        const at::Tensor& tensor) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    const Shape shape = full_shape(parameter, tensor);
    if (signature_.alignment <= kAlignment) {
      return allocate(shape, tensor.scalar_type(), bound_.device()).copy_(tensor);
    }
    const auto alignment = static_cast<std::int64_t>(signature_.alignment);
    const std::int64_t count = c10::multiply_integers(shape);
    const at::Tensor padded = allocate({count + alignment}, tensor.scalar_type(), bound_.device());
    const std::int64_t gap = -reinterpret_cast<std::intptr_t>(padded.data_ptr()) & (alignment - 1);
    return padded.narrow(0, gap / padded.element_size(), count).view(shape).copy_(tensor);
  }

  /// Describes `tensor` in `slot.view`. False if the kernel cannot take it as it is.
  bool view(Slot& slot, const Parameter& parameter, const at::Tensor& tensor, bool written) const {
    void* data = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    const std::size_t alignment = std::max(signature_.alignment, tensor.itemsize());
    if ((reinterpret_cast<std::uintptr_t>(data) & (alignment - 1)) != 0) return false;

    const bool is_plain = is_compact_as_seen(parameter, tensor);
    if (!is_plain && !rearrange(slot, parameter, tensor)) return false;
    const c10::IntArrayRef sizes = is_plain ? tensor.sizes() : slot.sizes;
    const c10::IntArrayRef strides = is_plain ? tensor.strides() : slot.strides;

    const DType dtype = dtype_of(parameter, bound_->dtypes());
    const bool is_ours = variant_.kernel.takes_context;
    slot.view = {.data = data,
                 .device = to_dlpack(bound_.device()),
                 .ndim = static_cast<std::int32_t>(sizes.size()),
                 .dtype = is_ours ? to_dlpack(dtype) : tvm_dtype(dtype),
                 .shape = const_cast<std::int64_t*>(sizes.data()),
                 .strides = is_ours || parameter.strided ? const_cast<std::int64_t*>(strides.data())
                                                         : nullptr,
                 .byte_offset = 0};
    return true;
  }

  /// Whether the tensor's own sizes and strides are those that the kernel should see.
  [[nodiscard]] bool is_compact_as_seen(const Parameter& parameter,
                                        const at::Tensor& tensor) const {
    const c10::IntArrayRef sizes = tensor.sizes();
    const c10::IntArrayRef strides = tensor.strides();
    const std::span<const std::int64_t> leading =
        bound_->leading().first(parameter.leading ? bound_->leading().size() : 0);
    if (sizes.size() != leading.size() + parameter.extents.size()) return false;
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
  bool rearrange(Slot& slot, const Parameter& parameter, const at::Tensor& tensor) const {
    slot.sizes = full_shape(parameter, tensor);
    const std::int64_t count = c10::multiply_integers(slot.sizes);
    const bool compact = count == 0 || (count == tensor.numel() && tensor.is_contiguous());
    if (!compact && !parameter.strided) return false;
    slot.strides.assign(slot.sizes.size(), 0);
    for (std::size_t back = 1; !compact && back <= tensor.sizes().size(); ++back) {
      if (tensor.sizes().end()[-back] != 1)
        slot.strides.end()[-back] = tensor.strides().end()[-back];
    }
    if (parameter.leading && !fit_leading_axes(slot)) return false;
    // An axis of extent 1 may arrive with any stride. Kernels always see the compact one.
    std::int64_t stride = 1;
    for (std::size_t axis = slot.sizes.size(); axis-- > 0;) {
      if (compact || slot.sizes[axis] == 1) slot.strides[axis] = stride;
      stride = slot.strides[axis] * slot.sizes[axis];
    }
    return true;
  }

  /// Flattens or pads `...` to the variant's rank. False if the strides do not flatten.
  bool fit_leading_axes(Slot& slot) const {
    const std::span<const std::int64_t> leading = bound_->leading();
    if (variant_.leading_rank == leading.size()) return true;
    if (variant_.leading_rank > leading.size()) {
      slot.sizes.insert(slot.sizes.begin(), variant_.leading_rank - leading.size(), 1);
      slot.strides.insert(slot.strides.begin(), variant_.leading_rank - leading.size(), 0);
      return true;
    }
    const std::int64_t count = c10::multiply_integers(leading);
    const auto stride = count == 0 ? 0 : flat_stride(leading, slot.strides);
    if (!stride) return false;
    slot.sizes.erase(slot.sizes.begin() + 1, slot.sizes.begin() + leading.size());
    slot.strides.erase(slot.strides.begin() + 1, slot.strides.begin() + leading.size());
    slot.sizes[0] = count;
    slot.strides[0] = *stride;
    return true;
  }

  int pack(const CallArgument& argument, OpbridgeValue& value) {
    using enum Parameter::Kind;
    const auto integer = [&](std::int64_t number) { return value.integer = number, kOpbridgeInt; };
    const auto real = [&](double number) { return value.real = number, kOpbridgeFloat; };
    if (argument.source == CallArgument::Source::kVariable) {
      return integer(bound_->variable(argument.index));
    }
    if (argument.source == CallArgument::Source::kLiteral) {
      if (const auto* number = std::get_if<double>(&argument.literal)) return real(*number);
      return integer(
          std::visit([](auto x) { return static_cast<std::int64_t>(x); }, argument.literal));
    }
    switch (signature_.parameters[argument.index].kind) {
      case kInt:
        return integer(call_.inputs()[argument.index].toInt());
      case kFloat:
        return real(call_.inputs()[argument.index].toDouble());
      case kBool:
        return integer(call_.inputs()[argument.index].toBool() ? 1 : 0);
      case kTensor:
        break;
    }
    Slot& slot = slots_[argument.index];
    value.pointer = slot.tensor == nullptr ? nullptr : &slot.view;
    return slot.tensor == nullptr ? kOpbridgeNull : kOpbridgeTensor;
  }

  void invoke() {
    std::array<OpbridgeValue, kMaxParameters> values;  // NOLINT(*-member-init)
    std::array<int, kMaxParameters> codes;             // NOLINT(*-member-init)
    int count = 0;
    for (const CallArgument& argument : signature_.call) {
      codes[count] = pack(argument, values[count]);
      ++count;
    }
    KernelCall kernel_call(torch_host(), to_dlpack(bound_.device()));
    if (!kernel_call.run(variant_.kernel, values.data(), codes.data(), count)) {
      fail("the kernel failed: ", kernel_call.take_error());
    }
  }

  void copy_back() const {
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      const Slot& slot = slots_[index];
      if (!slot.copy.defined() || !signature_.is_written(index)) continue;
      const at::AutoDispatchBelowADInplaceOrView guard;
      slot.tensor->copy_(slot.copy);
    }
  }

  const Invocation& call_;
  const Signature& signature_;
  BoundCall<ConcreteSizes> bound_;
  const Variant& variant_;
  c10::SmallVector<Slot, 12> slots_;
};

}  // namespace

void run_kernel(const Invocation& call) { Call(call).run(); }

}  // namespace opbridge
