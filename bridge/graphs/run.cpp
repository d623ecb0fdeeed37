#include "bridge/graphs/run.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <forward_list>
#include <optional>
#include <utility>

#include "bridge/graphs/writes.h"
#include "bridge/host/convert.h"
#include "bridge/host/torch_host.h"
#include "bridge/ops/storage.h"
#include "bridge/steps/tensors.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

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

DLTensor describe(const at::Tensor& tensor, DType dtype) {
  return {
      .data = const_cast<void*>(tensor.const_data_ptr()),
      .device = to_dlpack(tensor.device()),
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

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  const auto bytes = [](const at::Tensor& x) { return x.contiguous().view(-1).view(at::kByte); };
  return bytes(a).equal(bytes(b));
}

/// If the argument was expanded when it was traced, only one that repeats itself fits that layout.
at::Tensor copy_with_layout(const Program::Interface& interface, std::size_t position,
                            const at::Tensor& tensor, const Plan::Value& value) {
  const c10::AutoGradMode no_grad(false);
  at::Tensor copy = copy_with_strides(
      tensor, value.strides.empty() ? compact_strides(value.shape) : value.strides);
  if (at::has_internal_overlap(copy) == at::MemOverlap::No || have_same_bits(copy, tensor))
    return copy;
  refuse(label(interface, position),
         " had elements that shared memory when it was traced, and they now differ. Compile the "
         "graph again.");
}

void check_one_gpu(const Program::Interface& interface, std::span<const DLTensor> arguments) {
  const int gpu = gpu_for(arguments, torch_host()).device_id;
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    const DLDevice device = arguments[at].device;
    if (device.device_type == kDLCPU || device.device_id == gpu) continue;
    refuse(label(interface, at), " is on ", to_torch(device),
           ", but an earlier argument is on cuda:", gpu,
           ". Move the inputs and the module to one GPU.");
  }
}

/// Bumps first, since a run may write and then fail.
void prepare_writes(const Program::Interface& interface, GraphArguments arguments) {
  check_writes(interface, arguments);
  if (!interface.bumps_versions) return;
  for (const std::size_t at : interface.writes)
    arguments[at]->unsafeGetTensorImpl()->bump_version();
}

void execute(const std::shared_ptr<const Executor>& executor, std::span<const void* const> data,
             std::span<Buffer> outputs, StepObserver* observer, CudaGraphs* cuda_graphs) {
  if (cuda_graphs != nullptr) return cuda_graphs->run(executor, data, outputs);
  try {
    executor->run(data, outputs, observer);
  } catch (const IndexOutOfRange& error) {
    TORCH_CHECK_INDEX(false, error.what());
  }
}

GraphOutputs run(const Program& program, GraphArguments arguments, StepObserver* observer,
                 CudaGraphs* cuda_graphs = nullptr) {
  const Program::Interface& interface = program.interface();
  check_argument_count(interface, arguments.size());
  c10::SmallVector<DLTensor, 32> described;
  described.reserve(arguments.size());
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    check_argument(interface, at, *arguments[at]);
    described.push_back(describe(*arguments[at], interface.arguments[at].dtype));
  }
  if (interface.device.device_type != kDLCPU) check_one_gpu(interface, described);
  const std::shared_ptr<const Executor> executor = program.executor_for(described);
  const Plan& plan = executor->plan();
  if (!interface.writes.empty()) prepare_writes(interface, arguments);

  std::forward_list<std::pair<std::size_t, at::Tensor>> copies;
  c10::SmallVector<const void*, 32> data(arguments.size());
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    const Plan::Value& value = plan[plan.arguments[at]];
    data[at] =
        has_layout(*arguments[at], value)
            ? (plan[value.storage].is_written ? arguments[at]->mutable_data_ptr()
                                              : described[at].data)
            : copies.emplace_front(at, copy_with_layout(interface, at, *arguments[at], value))
                  .second.const_data_ptr();
  }
  c10::SmallVector<Buffer, 4> buffers;
  buffers.resize(plan.outputs.size());
  execute(executor, data, buffers, observer, cuda_graphs);
  for (const auto& [at, copy] : copies) {
    const BelowAutograd below;
    if (plan[plan[plan.arguments[at]].storage].is_written) arguments[at]->copy_(copy);
  }
  GraphOutputs outputs;
  for (std::size_t at = 0; at < buffers.size(); ++at) {
    const Plan::Value& value = plan[plan.outputs[at]];
    outputs.push_back(adopt(std::move(buffers[at]), value, plan.device_of(value)));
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

}  // namespace

bool is_plain(const at::Tensor& tensor) { return within(tensor.key_set(), kPlainKeys); }

bool can_skip_dispatcher(GraphArguments arguments) {
  if (!within(c10::impl::tls_local_dispatch_key_set().included_, c10::default_included_set))
    return false;
  const bool grad_mode = c10::GradMode::is_enabled();
  for (const at::Tensor* tensor : arguments) {
    if (!is_plain(*tensor)) return false;
    if (tensor->unsafeGetTensorImpl()->autograd_meta() == nullptr) continue;
    if ((grad_mode && tensor->requires_grad()) || tensor->_fw_grad(/*level=*/0).defined())
      return false;
  }
  return true;
}

GraphOutputs run_program(const Program& program, GraphArguments arguments,
                         CudaGraphs* cuda_graphs) {
  if (cuda_graphs != nullptr || !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) {
    return run(program, arguments, nullptr, cuda_graphs);
  }
  ProfilerEvents events;
  return run(program, arguments, &events);
}

GraphOutputs run_observed(const Program& program, GraphArguments arguments,
                          StepObserver& observer) {
  return run(program, arguments, &observer);
}

void check_writes(const Program::Interface& interface, GraphArguments arguments) {
  refuse_shared_memory(interface.name, arguments, interface.writes,
                       [&](std::size_t at) { return interface.arguments[at].name; });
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
  const c10::Device wanted = to_torch(interface.device_of(interface.arguments[position]));
  if (wanted.has_index() ? tensor.device() != wanted : tensor.device().type() != wanted.type()) {
    refuse(label(interface, position), " is on ", tensor.device(), ", but the graph takes it on ",
           wanted, ". Move it there.");
  }
  if (!within(tensor.key_set(),
              kPlainKeys.add(DispatchKey::Python).add(DispatchKey::PythonTLSSnapshot))) {
    refuse(label(interface, position),
           " is not a dense tensor with data of its own. Convert it to one.");
  }
  if (bytes_held(tensor) < bytes_needed(tensor)) {
    refuse(label(interface, position),
           " has a storage that was freed or is too small for it. Bring its data back first.");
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
                       on_cpu ? c10::GetCPUAllocator() : cuda_allocator(),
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
