// The CPU and CUDA kernel of every op: allocates the outputs, packs the arguments and calls.
#include <ATen/core/LegacyTypeDispatch.h>

#include <bitset>
#include <forward_list>

#include "bridge/host/torch_host.h"
#include "bridge/ops/audit.h"
#include "bridge/ops/formula_call.h"
#include "bridge/ops/python_call.h"
#include "bridge/ops/recorded_call.h"
#include "bridge/ops/slot.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {
namespace {

class EagerCall final : private OutputAllocator {
 public:
  /// The last two are as for run_kernel_into.
  EagerCall(const Invocation& call, RealCall& bound, const Variant& variant,
            std::span<const at::Tensor> given, std::optional<RecordedCall>* record)
      : call_(call),
        given_(given),
        record_(record),
        signature_(call.signature()),
        bound_(bound),
        variant_(variant),
        presenter_(signature_, bound_, variant_),
        outputs_(call.outputs().size()) {}

  void run() {
    add_inputs();
    if (signature_.has_mut) find_overlaps(call_.definition.name, slots_);
    add_outputs();
    if (has_work()) {
      if (Audit::is_on()) audit_ = std::make_unique<Audit>();
      for (Slot& slot : slots_) present(slot);
      &variant_ == &kPythonVariant ? invoke_python() : invoke();
      if (audit_) audit_->finish(call_.definition.name);
      copy_back();
    }
    call_.finish(outputs_);
  }

 private:
  struct PackedList {
    std::vector<const DLTensor*> items;
    OpbridgeList list;
  };

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    refuse(call_.definition.name, ": ", parts...);
  }

  void add_inputs() {
    const std::span<c10::IValue> inputs = call_.inputs();
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      first_slots_[index] = slots_.size();
      const Parameter& input = signature_.parameters[index];
      for (const c10::IValue& item : items_of(inputs[index])) {
        const at::Tensor* tensor = tensor_in(item);
        if (tensor == nullptr) continue;
        check_storage(call_.definition.name, input, *tensor);
        slots_.emplace_back(input, *tensor, input.mut);
      }
    }
  }

  void add_outputs() {
    for (std::size_t index = 0; index < outputs_.size(); ++index) {
      first_slots_[signature_.input_count + index] = slots_.size();
      const Parameter& output = call_.outputs()[index];
      const bool is_given = index < given_.size() && given_[index].defined();
      if (!bound_->exists(output) && !is_given) continue;
      outputs_[index] = is_given ? adopt(output, given_[index]) : allocate(output);
      slots_.emplace_back(output, outputs_[index], true);
    }
    first_slots_[signature_.parameters.size()] = slots_.size();
  }

  [[nodiscard]] std::span<Slot> slots_of(std::size_t parameter) {
    return {slots_.data() + first_slots_[parameter], slots_.data() + first_slots_[parameter + 1]};
  }

  [[nodiscard]] at::Tensor allocate(const Parameter& output) const {
    const RealCall::Shape strides =
        output.like ? RealCall::strides_like(call_.inputs()[*output.like].toTensor())
                    : RealCall::Shape();
    return cleared(output,
                   allocate_tensor(bound_.shape_of(output), strides, bound_.dtype_of(output),
                                   bound_.device(), signature_.alignment));
  }

  [[nodiscard]] at::Tensor adopt(const Parameter& output, const at::Tensor& given) const {
    if (!bound_->exists(output) || output.is_dynamic() ||
        given.scalar_type() != bound_.dtype_of(output) ||
        given.sizes() != c10::IntArrayRef(bound_.shape_of(output))) {
      fail("its output '", output.name, "' is no longer the ", given.scalar_type(), given.sizes(),
           " that tracing gave. Compile the graph again if the op has changed.");
    }
    return cleared(output, given);
  }

  [[nodiscard]] static at::Tensor cleared(const Parameter& output, at::Tensor tensor) {
    if (output.zeros) {
      const at::AutoDispatchBelowADInplaceOrView guard;
      tensor.zero_();
    }
    return tensor;
  }

  /// An op that writes nothing by its signature, such as a check, still runs.
  [[nodiscard]] bool has_work() const {
    bool writes = false;
    for (const Slot& slot : slots_) {
      if (slot.written && slot.tensor->numel() != 0) return true;
      writes |= slot.written;
    }
    return !writes || !signature_.dynamic_variables.empty();
  }

  void present(Slot& slot) {
    presenter_.present(slot);
    if (audit_) audit_->watch(slot, slot.written && !slot.parameter->mut);
  }

  void allocate_output(DLTensor* view, std::span<const std::int64_t> sizes) override {
    for (std::size_t index = 0; index < outputs_.size(); ++index) {
      const Parameter& output = call_.outputs()[index];
      if (!output.is_dynamic()) continue;
      Slot& slot = slots_of(signature_.input_count + index).front();
      if (&slot.view != view) continue;
      if (sized_[index]) refuse("it allocates '", output.name, "' twice");
      choose_extents(output, sizes);
      outputs_[index] = allocate(output);
      slot.copy.reset();
      present(slot);
      sized_[index] = true;
      return;
    }
    refuse("it allocates a tensor that is no output with a dyn extent");
  }

  void choose_extents(const Parameter& output, std::span<const std::int64_t> sizes) {
    const auto wanted = std::ranges::count(output.extents, true, &Extent::dynamic);
    if (std::ssize(sizes) != wanted) {
      refuse("it gives '", output.name, "' ", sizes.size(), " sizes, but that has ", wanted,
             " dyn extents");
    }
    auto size = sizes.begin();
    for (const Extent& extent : output.extents) {
      if (!extent.dynamic) continue;
      if (*size < 0) refuse("it gives '", output.name, "' the size ", *size);
      if (chosen_[extent.variable()] && bound_->variable(extent.variable()) != *size) {
        refuse("it makes ", extent.text, " both ", bound_->variable(extent.variable()), " and ",
               *size);
      }
      chosen_[extent.variable()] = true;
      bound_->choose(extent.variable(), *size++);
    }
  }

  int pack_tensors(std::size_t parameter, OpbridgeValue& value) {
    const std::span<Slot> slots = slots_of(parameter);
    value.pointer = slots.empty() ? nullptr : &slots.front().view;
    if (!signature_.parameters[parameter].list)
      return slots.empty() ? kOpbridgeNull : kOpbridgeTensor;
    PackedList& packed = lists_.emplace_front();
    for (const Slot& slot : slots) packed.items.push_back(&slot.view);
    packed.list = {packed.items.data(), std::ssize(slots)};
    value.pointer = &packed.list;
    return kOpbridgeList;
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
    const Parameter::Kind kind = signature_.parameters[argument.index].kind;
    if (kind == kTensor) return pack_tensors(argument.index, value);
    const c10::IValue& input = items_of(call_.inputs()[argument.index])[argument.item];
    if (input.isNone()) return value.pointer = nullptr, kOpbridgeNull;
    if (kind == kFloat) return real(input.toDouble());
    if (kind == kInt) return integer(input.toInt());
    return integer(kind == kBool ? std::int64_t{input.toBool()} : bound_.integer(argument.index));
  }

  [[nodiscard]] bool is_kernel_alone() const {
    const auto needs_more = [](const Slot& slot) {
      return slot.copy.defined() || slot.parameter->zeros;
    };
    return !audit_ && lists_.empty() && !signature_.no_capture &&
           signature_.dynamic_variables.empty() && std::ranges::none_of(slots_, needs_more);
  }

  [[nodiscard]] RecordedCall record(std::span<const OpbridgeValue> values, const int* codes) const {
    RecordedCall recorded{
        variant_.kernel, {values.begin(), values.end()}, {codes, codes + values.size()}};
    for (std::size_t at = 0; at < values.size(); ++at) {
      if (codes[at] != kOpbridgeTensor) continue;
      const Slot& slot = *std::ranges::find(
          slots_, values[at].pointer, [](const Slot& each) -> const void* { return &each.view; });
      const DLTensor& view = slot.view;
      RecordedCall::Tensor& tensor = recorded.tensors.emplace_back(
          RecordedCall::Tensor{at,
                               slot.tensor->unsafeGetTensorImpl(),
                               view,
                               {view.shape, view.shape + view.ndim},
                               {},
                               bytes_needed(*slot.tensor),
                               std::max(signature_.alignment, slot.tensor->itemsize())});
      tensor.view.shape = tensor.shape.data();
      if (view.strides == nullptr) continue;
      tensor.strides.assign(view.strides, view.strides + view.ndim);
      tensor.view.strides = tensor.strides.data();
    }
    return recorded;
  }

  void invoke() {
    std::array<OpbridgeValue, kMaxParameters> values;  // NOLINT(*-member-init)
    std::array<int, kMaxParameters> codes;             // NOLINT(*-member-init)
    int count = 0;
    for (const CallArgument& argument : signature_.call) {
      codes[count] = pack(argument, values[count]);
      ++count;
    }
    if (record_ != nullptr && is_kernel_alone())
      *record_ = record({values.data(), static_cast<std::size_t>(count)}, codes.data());
    KernelCall kernel_call(torch_host(), to_dlpack(bound_.device()));
    kernel_call.set_output_allocator(this);
    kernel_call.set_workspace_allocator(audit_.get());
    if (!kernel_call.run(variant_.kernel, values.data(), codes.data(), count)) {
      fail("the kernel failed: ", kernel_call.take_error());
    }
    for (std::size_t index = 0; !signature_.dynamic_variables.empty() && index < outputs_.size();
         ++index) {
      const Parameter& output = call_.outputs()[index];
      if (!output.is_dynamic() || sized_[index]) continue;
      fail("the kernel did not allocate '", output.name, "'. It must, even if that is empty.");
    }
  }

  void invoke_python() {
    torch::jit::Stack arguments(call_.inputs().begin(), call_.inputs().end());
    arguments.insert(arguments.end(), outputs_.begin(), outputs_.end());
    run_python_kernel(call_.definition, bound_.device(), std::move(arguments), slots_,
                      audit_.get());
  }

  void copy_back() const {
    for (const Slot& slot : slots_) {
      if (!slot.copy.defined() || !slot.written) continue;
      const at::AutoDispatchBelowADInplaceOrView guard;
      slot.tensor->copy_(slot.copy);
    }
  }

  const Invocation& call_;
  std::span<const at::Tensor> given_;
  std::optional<RecordedCall>* record_;
  const Signature& signature_;
  RealCall& bound_;
  const Variant& variant_;
  Presenter presenter_;
  c10::SmallVector<at::Tensor, 4> outputs_;
  /// One for each tensor, in the signature's order. A parameter's begin at its `first_slots_`.
  c10::SmallVector<Slot, 12> slots_;
  std::array<std::uint32_t, kMaxParameters + 1> first_slots_;
  std::unique_ptr<Audit> audit_;
  std::forward_list<PackedList> lists_;
  /// The outputs that the kernel has allocated, and the variables that it has chosen.
  std::bitset<kMaxParameters> sized_;
  std::bitset<kMaxExtentVariables> chosen_;
};

void serve(const Invocation& call, std::span<const at::Tensor> outputs,
           std::optional<RecordedCall>* record) {
  RealCall bound(call);
  const VariantKey key = bound.variant_key();
  if (call.signature().no_capture && key.cuda) {
    refuse_if_capturing(call.definition.name, torch_host(), to_dlpack(bound.device()));
  }
  const Variant* variant = call.definition.python_kernels[key.cuda]
                               ? &kPythonVariant
                               : call.definition.variants.find(key);
  if (variant == nullptr) return run_formula(call, bound, outputs);
  EagerCall(call, bound, *variant, outputs, record).run();
}

}  // namespace

void run_kernel(const Invocation& call) { serve(call, {}, nullptr); }

std::optional<RecordedCall> run_kernel_into(const Invocation& call,
                                            std::span<const at::Tensor> outputs) {
  std::optional<RecordedCall> record;
  serve(call, outputs, &record);
  return record;
}

Server server_of(const Invocation& call) {
  return call.definition.server_of(BoundCall<SymbolicSizes>(call).variant_key());
}

}  // namespace opbridge
