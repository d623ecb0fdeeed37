// One call of a tvm-ffi function: its arguments, its errors, and the host's stream and allocator.
#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "kernels/base/error.h"
#include "kernels/foreign/ffi/ffi_runtime.h"
#include "kernels/foreign/tvm/tvm_abi.h"
#include "kernels/loader/call.h"

namespace opbridge::ffi {
namespace {

/// A tensor with strides, which lasts until tvm-ffi lets go of it.
class Managed : public DLManagedTensorVersioned {
 public:
  Managed(const DLTensor& tensor, const std::int64_t* strides)
      : DLManagedTensorVersioned{
            .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
            .deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Managed*>(self); },
            .dl_tensor = tensor},
        axes_(2 * static_cast<std::size_t>(tensor.ndim) + 1) {
    dl_tensor.shape = axes_.data();
    dl_tensor.strides = axes_.data() + tensor.ndim;
    for (int axis = tensor.ndim; axis-- > 0;) {
      dl_tensor.shape[axis] = tensor.shape[axis];
      dl_tensor.strides[axis] = strides == nullptr ? elements_ : strides[axis];
      if (tensor.shape[axis] < 0 ||
          __builtin_mul_overflow(elements_, tensor.shape[axis], &elements_)) {
        refuse("a tensor has a negative extent, or is too large");
      }
    }
  }

  void allocate(const Host& host) {
    std::size_t bits = 0;
    if (__builtin_mul_overflow(elements_, dl_tensor.dtype.bits * dl_tensor.dtype.lanes, &bits))
      throw std::bad_alloc();
    buffer_ = host.allocate(bits / 8 + 1, dl_tensor.device);
    dl_tensor.data = buffer_.data;
    dl_tensor.byte_offset = 0;
  }

 private:
  std::vector<std::int64_t> axes_;
  std::int64_t elements_ = 1;
  Buffer buffer_;
};

int allocate(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
             SetError set_error) noexcept {
  try {
    const DLDeviceType device = prototype->device.device_type;
    if (device != kDLCPU && device != kDLCUDA)
      refuse("cannot allocate on a device of type ", device);
    auto tensor = std::make_unique<Managed>(*prototype, nullptr);
    tensor->allocate(KernelCall::current()->host());
    *out = tensor.release();
    return 0;
  } catch (const std::exception& error) {
    set_error(context, "MemoryError", error.what());
    return -1;
  }
}

/// Lends the host's allocator and stream to this thread's kernels.
class Environment {
 public:
  explicit Environment(const KernelCall& call) : device_(call.device()) {
    if (device_.device_type != kDLCPU) swap_stream(call.host().current_stream(device_));
    runtime().set_allocator(allocate, 0, &allocator_);
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() {
    runtime().set_allocator(allocator_, 0, nullptr);
    if (device_.device_type != kDLCPU) swap_stream(stream_);
  }

 private:
  void swap_stream(void* stream) {
    runtime().set_stream(device_.device_type, device_.device_id, stream, &stream_);
  }

  DLDevice device_;
  void* stream_ = nullptr;
  Allocator allocator_ = nullptr;
};

/// Tensors are passed as objects, which `Tensor` and `TensorView` parameters both take.
class Arguments {
 public:
  Arguments() {}  // NOLINT(*-member-init, *-use-equals-default): no time to clear them.
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments() { static_cast<void>(release()); }

  void add(OpbridgeValue value, int code) {
    if (code == kOpbridgeList) refuse("a tvm-ffi function cannot be given a list");
    if (count_ == kMost)
      refuse("a tvm-ffi function cannot be given more than ", kMost, " arguments");
    const std::int32_t type = code == kOpbridgeInt     ? kInt
                              : code == kOpbridgeFloat ? kFloat
                              : code == kOpbridgeNull  ? kNone
                                                       : kTensor;
    if (type == kNone) value.integer = 0;
    if (type == kTensor) value.pointer = wrap(*static_cast<const DLTensor*>(value.pointer));
    items_[count_++] = {type, 0, value};
  }

  int pass_to(Function function, Any* result) const {
    return function(nullptr, items_.data(), count_, result);
  }

  /// False if the function kept one. That then loses its data, which we only borrowed.
  [[nodiscard]] bool release() {
    bool all_returned = true;
    for (; count_ > 0; --count_) {
      if (items_[count_ - 1].type != kTensor) continue;
      auto* object = static_cast<TensorObject*>(items_[count_ - 1].value.pointer);
      if (static_cast<std::uint32_t>(std::atomic_ref(object->references).load()) != 1) {
        object->tensor.data = nullptr;
        all_returned = false;
      }
      runtime().release(object);
    }
    return all_returned;
  }

 private:
  static constexpr int kMost = 256;

  static TensorObject* wrap(DLTensor tensor) {
    if (const std::optional<DType> dtype = from_tvm(tensor.dtype)) tensor.dtype = to_dlpack(*dtype);
    auto managed = std::make_unique<Managed>(tensor, tensor.strides);
    TensorObject* object = nullptr;
    if (runtime().make_tensor(managed.get(), 0, 0, &object) != 0) refuse(take_error());
    static_cast<void>(
        managed.release());  // NOLINT(bugprone-unused-return-value): the object has it.
    return object;
  }

  std::array<Any, kMost> items_;
  int count_ = 0;
};

}  // namespace

std::string take_error() {
  ErrorObject* error = nullptr;
  runtime().take_error(&error);
  if (error == nullptr) return {};
  std::string text = concat(error->kind.view(), ": ", error->message.view());
  runtime().release(error);
  return text;
}

int call_function(OpbridgeValue* values, int* codes, int count, OpbridgeValue* /*result*/,
                  int* /*result_code*/, void* context) noexcept {
  KernelCall& call = *KernelCall::current();
  try {
    Arguments arguments;
    for (int index = 0; index < count; ++index) arguments.add(values[index], codes[index]);
    const Environment environment(call);
    Any result{};
    const int status = arguments.pass_to(reinterpret_cast<Function>(context), &result);
    if (status != 0) {
      call.report(take_error());
      return status;
    }
    if (result.type >= kFirstObject) runtime().release(result.value.pointer);
    if (!arguments.release())
      refuse("it kept one of its tensors, which are only lent for the call");
    return 0;
  } catch (const std::exception& error) {
    call.report(error.what());
    return -1;
  }
}

}  // namespace opbridge::ffi
