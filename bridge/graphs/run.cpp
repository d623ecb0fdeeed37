#include "bridge/graphs/run.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <chrono>
#include <forward_list>
#include <optional>
#include <utility>

#include "bridge/host/convert.h"
#include "graph/format/text.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using c10::DispatchKey;

constexpr c10::DispatchKeySet kPlainKeys{DispatchKey::CPU,
                                         DispatchKey::CUDA,
                                         DispatchKey::AutogradCPU,
                                         DispatchKey::AutogradCUDA,
                                         DispatchKey::AutocastCPU,
                                         DispatchKey::AutocastCUDA,
                                         DispatchKey::ADInplaceOrView};

bool within(c10::DispatchKeySet keys, c10::DispatchKeySet allowed) {
  return (keys.raw_repr() & ~allowed.raw_repr()) == 0;
}

std::string label(const Program::Interface& interface, std::size_t position) {
  return concat(interface.name, position < interface.input_count ? ": input " : ": weight ",
                in_quotes(interface.arguments[position].name));
}

[[noreturn]] void refuse_type(const Program::Interface& interface, std::size_t position,
                              const at::Tensor& tensor) {
  const Program::Argument& wanted = interface.arguments[position];
  const std::optional<DType> dtype = from_torch(tensor.scalar_type());
  refuse(label(interface, position), " is ",
         dtype ? name_of(*dtype) : c10::toString(tensor.scalar_type()), "[",
         join(tensor.sym_sizes()), "], but the graph was built for ",
         type_text(name_of(wanted.dtype), wanted.shape), ". Convert it, or build the graph again.");
}

template <class Sizes, class Equal>
void check_type(const Program::Interface& interface, std::size_t position, const at::Tensor& tensor,
                Sizes sizes, const Equal& equal) {
  const Program::Argument& wanted = interface.arguments[position];
  bool fits = tensor.scalar_type() == to_torch(wanted.dtype) && sizes.size() == wanted.shape.size();
  for (std::size_t axis = 0; fits && axis < sizes.size(); ++axis) {
    fits = wanted.shape[axis] == Program::kAnySize || equal(sizes[axis], wanted.shape[axis]);
  }
  if (!fits) refuse_type(interface, position, tensor);
}

DLTensor describe(const at::Tensor& tensor, DType dtype, DLDevice device) {
  return {
      .data = const_cast<void*>(tensor.const_data_ptr()),
      .device = device,
      .ndim = static_cast<std::int32_t>(tensor.dim()),
      .dtype = to_dlpack(dtype),
      .shape = const_cast<std::int64_t*>(tensor.sizes().data()),
      .strides = const_cast<std::int64_t*>(tensor.strides().data()),
      .byte_offset = 0,
  };
}

bool has_layout(const at::Tensor& tensor, const Plan::Value& value) {
  if (value.strides.empty()) return tensor.is_contiguous();
  for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
    if (value.shape[axis] > 1 && tensor.strides()[axis] != value.strides[axis])
      return tensor.numel() == 0;
  }
  return true;
}

at::Tensor copy_with_layout(const at::Tensor& tensor, const Plan::Value& value) {
  const c10::AutoGradMode no_grad(false);
  return at::empty_strided(value.shape,
                           value.strides.empty() ? compact_strides(value.shape) : value.strides,
                           tensor.options())
      .copy_(tensor);
}

GraphOutputs run(const Program& program, GraphArguments arguments, StepObserver* observer) {
  const Program::Interface& interface = program.interface();
  check_argument_count(interface, arguments.size());
  c10::SmallVector<DLTensor, 32> described;
  described.reserve(arguments.size());
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    check_argument(interface, at, *arguments[at]);
    described.push_back(describe(*arguments[at], interface.arguments[at].dtype, interface.device));
  }
  const std::shared_ptr<const Executor> executor = program.executor_for(described);
  const Plan& plan = executor->plan();

  std::forward_list<at::Tensor> copies;
  c10::SmallVector<const void*, 32> data(arguments.size());
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    const Plan::Value& value = plan[plan.arguments[at]];
    data[at] = has_layout(*arguments[at], value)
                   ? described[at].data
                   : copies.emplace_front(copy_with_layout(*arguments[at], value)).const_data_ptr();
  }
  c10::SmallVector<Buffer, 4> buffers;
  buffers.resize(plan.outputs.size());
  executor->run(data, buffers, observer);
  GraphOutputs outputs;
  for (std::size_t at = 0; at < buffers.size(); ++at) {
    outputs.push_back(adopt(std::move(buffers[at]), plan[plan.outputs[at]], plan.device));
  }
  return outputs;
}

class ProfilerEvents final : public StepObserver {
 public:
  void before(const Plan::Step& step) override {
    if (event_.emplace(at::RecordScope::FUNCTION).isActive()) event_->before(step.name);
  }
  void after(const Plan::Step& /*step*/, std::span<const DLTensor> /*results*/) override {
    event_.reset();
  }

 private:
  std::optional<at::RecordFunction> event_;
};

class Watcher final : public StepObserver {
 public:
  Watcher(bool copy_results, const StepWatcher& watch)
      : copy_results_(copy_results), watch_(watch) {}

  void before(const Plan::Step& /*step*/) override { start_ = Clock::now(); }

  void after(const Plan::Step& step, std::span<const DLTensor> results) override {
    const std::chrono::duration<double> time = Clock::now() - start_;
    std::vector<at::Tensor> copies;
    for (const DLTensor& result : results.first(copy_results_ ? results.size() : 0)) {
      const auto rank = static_cast<std::size_t>(result.ndim);
      const auto options = at::TensorOptions(to_torch(from_dlpack(result.dtype).value()))
                               .device(to_torch(result.device));
      copies.push_back(
          at::from_blob(result.data, {result.shape, rank}, {result.strides, rank}, options)
              .clone());
    }
    watch_(step.name, time.count(), std::move(copies));
  }

 private:
  using Clock = std::chrono::steady_clock;

  bool copy_results_;
  const StepWatcher& watch_;
  Clock::time_point start_;
};

}  // namespace

bool can_skip_dispatcher(GraphArguments arguments) {
  if (!within(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set))
    return false;
  const bool grad_mode = c10::GradMode::is_enabled();
  for (const at::Tensor* tensor : arguments) {
    if (!within(tensor->key_set(), kPlainKeys)) return false;
    if (tensor->unsafeGetTensorImpl()->autograd_meta() == nullptr) continue;
    if ((grad_mode && tensor->requires_grad()) || tensor->_fw_grad(/*level=*/0).defined())
      return false;
  }
  return true;
}

GraphOutputs run_program(const Program& program, GraphArguments arguments) {
  if (!at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION))
    return run(program, arguments, nullptr);
  ProfilerEvents events;
  return run(program, arguments, &events);
}

void watch_program(const Program& program, at::TensorList arguments, bool copy_results,
                   const StepWatcher& watch) {
  std::vector<at::Tensor> resolved;
  for (const at::Tensor& tensor : arguments)
    resolved.push_back(tensor.resolve_conj().resolve_neg());
  Watcher watcher(copy_results, watch);
  run(program, borrow(resolved), &watcher);
}

void check_argument_count(const Program::Interface& interface, std::size_t count) {
  if (count == interface.arguments.size()) return;
  refuse(interface.name, ": it takes ", interface.input_count, " inputs and then ",
         interface.weights().size(), " weights, but got ", count, " tensors.",
         count < interface.arguments.size()
             ? " The first one missing is " + in_quotes(interface.arguments[count].name) + "."
             : "");
}

void check_argument(const Program::Interface& interface, std::size_t position,
                    const at::Tensor& tensor) {
  if (!tensor.defined()) refuse(label(interface, position), " has no value. Set it first.");
  if (tensor.device() != to_torch(interface.device)) {
    refuse(label(interface, position), " is on ", tensor.device(), ", but the graph runs on ",
           to_torch(interface.device), ". Move it there.");
  }
  if (!within(tensor.key_set(),
              kPlainKeys.add(DispatchKey::Python).add(DispatchKey::PythonTLSSnapshot)) ||
      (tensor.storage().data() == nullptr && tensor.numel() != 0)) {
    refuse(label(interface, position),
           " is not a dense tensor with data of its own. Convert it to one.");
  }
  check_type(interface, position, tensor, tensor.sizes(), std::equal_to<>());
}

void check_traced_argument(const Program::Interface& interface, std::size_t position,
                           const at::Tensor& tensor) {
  check_type(interface, position, tensor, tensor.sym_sizes(),
             [](const c10::SymInt& size, std::int64_t wanted) {
               return size.sym_eq(wanted).expect_true(__FILE__, __LINE__);
             });
}

at::Tensor adopt(Buffer buffer, const Plan::Value& value, DLDevice device) {
  const bool on_cpu = device.device_type == kDLCPU;
  const c10::DeleterFnPtr deleter = buffer.owner.get_deleter();
  c10::Storage storage(c10::Storage::use_byte_size_t(), spanned_bytes(value),
                       c10::DataPtr(buffer.data, buffer.owner.release(), deleter, to_torch(device)),
                       on_cpu ? c10::GetCPUAllocator() : c10::GetAllocator(c10::kCUDA),
                       /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(on_cpu ? DispatchKey::CPU : DispatchKey::CUDA),
      c10::scalarTypeToTypeMeta(to_torch(value.dtype)));
  if (value.strides.empty()) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(value.shape);
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(value.shape),
                                                        value.strides);
  }
  return tensor;
}

c10::SmallVector<const at::Tensor*, 32> borrow(at::TensorList tensors) {
  c10::SmallVector<const at::Tensor*, 32> pointers;
  for (const at::Tensor& tensor : tensors) pointers.push_back(&tensor);
  return pointers;
}

}  // namespace opbridge
