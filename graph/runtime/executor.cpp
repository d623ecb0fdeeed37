#include "graph/runtime/executor.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <utility>

#include "graph/runtime/thread_tuner.h"
#include "kernels/base/error.h"
#include "kernels/foreign/tvm/tvm_abi.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Plan::Storage::Kind;

constexpr std::uint32_t kNone = UINT32_MAX;
/// Steps that touch less memory than this between them are over too soon to read the clock for.
constexpr std::size_t kBytesPerLook = std::size_t{256} << 10;
constexpr Clock::duration kUninterrupted = std::chrono::milliseconds(10);

template <class Id>
std::size_t index_of(Id id) {
  return static_cast<std::size_t>(id);
}

}  // namespace

/// What all runs share. A slot is a value as one ABI sees it.
struct Executor::Layout {
  struct Slot {
    DLTensor tensor;
    std::size_t offset;
    /// The next slot in the same storage.
    std::uint32_t next;
  };

  /// A step's arguments are `count` items from `first`. A backend step has no function, and its
  /// arguments are its operands and then its results.
  struct Call {
    Kernel kernel;
    std::uint32_t first;
    int count;
    /// Whether a returned storage is last used here.
    bool releases = false;
    /// Whether to look for an interrupt afterwards.
    bool looks_up = false;
  };

  explicit Layout(const Plan& plan)
      : plan(plan),
        strides(plan.values.size()),
        slot_of(2 * plan.values.size(), kNone),
        first_slot(plan.storages.size(), kNone),
        last_use(plan.storages.size(), kNone) {
    for (const Plan::Step& step : plan.steps) add(step);
    for (const Plan::ValueId id : plan.outputs) last_use[index_of(plan[id].storage)] = kNone;
    for (std::size_t storage = 0; storage < plan.storages.size(); ++storage) {
      if (plan.storages[storage].kind != Kind::kReturned) continue;
      returned.push_back(static_cast<Plan::StorageId>(storage));
      if (last_use[storage] != kNone) calls[last_use[storage]].releases = true;
    }
    std::ranges::sort(returned, {}, [&](Plan::StorageId id) { return last_use[index_of(id)]; });
  }

  void add(const Plan::Step& step) {
    const auto first = static_cast<std::uint32_t>(codes.size());
    Kernel kernel;
    if (const auto* packed = std::get_if<Plan::PackedCall>(&step.call)) {
      kernel = packed->kernel;
      for (const Plan::Argument& argument : packed->arguments) add(argument, !kernel.takes_context);
    } else {
      for (const Plan::ValueId id : std::get<Plan::BackendCall>(step.call).operands) add(id, false);
      for (const Plan::ValueId id : step.results) add(id, false);
      most_results = std::max(most_results, step.results.size());
    }
    calls.push_back({kernel, first, static_cast<int>(codes.size() - first)});
    if (touched_bytes >= kBytesPerLook) {
      calls.back().looks_up = true;
      touched_bytes = 0;
    }
  }

  void add(const Plan::Argument& argument, bool for_tvm) {
    OpbridgeValue& value = arguments.emplace_back();
    int& code = codes.emplace_back(kOpbridgeNull);
    if (const auto* id = std::get_if<Plan::ValueId>(&argument)) {
      code = kOpbridgeTensor;
      value.integer = slot(*id, for_tvm);
      touched_bytes += spanned_bytes(plan[*id]);
      if (first_cpu_step == nullptr && plan[plan[*id].storage].on_cpu) {
        first_cpu_step = &plan.steps[calls.size()];
      }
      last_use[index_of(plan[*id].storage)] = static_cast<std::uint32_t>(calls.size());
    } else if (const auto* integer = std::get_if<std::int64_t>(&argument)) {
      code = kOpbridgeInt;
      value.integer = *integer;
    } else if (const auto* real = std::get_if<double>(&argument)) {
      code = kOpbridgeFloat;
      value.real = *real;
    }
  }

  std::uint32_t slot(Plan::ValueId id, bool for_tvm) {
    std::uint32_t& known = slot_of[2 * index_of(id) + (for_tvm ? 1 : 0)];
    if (known != kNone) return known;
    known = static_cast<std::uint32_t>(slots.size());
    const Plan::Value& value = plan[id];
    DLTensor tensor = describe(value);
    if (for_tvm) {
      tensor.dtype = tvm_dtype(value.dtype);
    } else if (value.strides.empty()) {
      tensor.strides = (strides[index_of(id)] = compact_strides(value.shape)).data();
    }
    slots.push_back(
        {tensor, value.offset, std::exchange(first_slot[index_of(value.storage)], known)});
    return known;
  }

  [[nodiscard]] DLTensor describe(const Plan::Value& value) const {
    return {
        .data = nullptr,
        .device = plan.device_of(value),
        .ndim = static_cast<std::int32_t>(value.shape.size()),
        .dtype = to_dlpack(value.dtype),
        .shape = const_cast<std::int64_t*>(value.shape.data()),
        .strides =
            value.strides.empty() ? nullptr : const_cast<std::int64_t*>(value.strides.data()),
        .byte_offset = 0,
    };
  }

  const Plan& plan;
  /// By value, where the plan leaves them out.
  std::vector<std::vector<std::int64_t>> strides;
  std::vector<Slot> slots;
  /// Two for each value: in DLPack's terms, then in TVM's.
  std::vector<std::uint32_t> slot_of;
  /// Both by storage.
  std::vector<std::uint32_t> first_slot;
  std::vector<std::uint32_t> last_use;

  std::vector<Call> calls;
  /// A tensor is given as its slot's number.
  std::vector<OpbridgeValue> arguments;
  std::vector<int> codes;
  /// In the order of their release.
  std::vector<Plan::StorageId> returned;
  std::size_t most_results = 0;
  /// Since the last step that looks for an interrupt.
  std::size_t touched_bytes = 0;
  const Plan::Step* first_cpu_step = nullptr;
};

/// What one run at a time owns: the tensors, and the argument lists that point at them.
struct Executor::Frame {
  explicit Frame(const Layout& layout)
      : layout(layout),
        arguments(layout.arguments),
        operands(arguments.size()),
        addresses(layout.plan.storages.size()),
        held(layout.returned.empty() ? 0 : layout.plan.storages.size()),
        results(layout.most_results),
        tuner(layout.calls.size()) {
    tensors.reserve(layout.slots.size());
    for (const Layout::Slot& slot : layout.slots) tensors.push_back(slot.tensor);
    for (std::size_t at = 0; at < arguments.size(); ++at) {
      if (layout.codes[at] != kOpbridgeTensor) continue;
      DLTensor* tensor = &tensors[index_of(arguments[at].integer)];
      arguments[at].pointer = tensor;
      operands[at] = tensor;
    }
    bind_all(Kind::kConstant, [](const Plan::Storage& storage) { return storage.constant; });
  }

  void bind(Plan::StorageId storage, const void* data) {
    char* const start = static_cast<char*>(const_cast<void*>(data));
    if (std::exchange(addresses[index_of(storage)], start) == start) return;
    for (std::uint32_t at = layout.first_slot[index_of(storage)]; at != kNone;
         at = layout.slots[at].next) {
      tensors[at].data = start == nullptr ? nullptr : start + layout.slots[at].offset;
    }
  }

  template <class Locate>
  void bind_all(Kind kind, const Locate& locate) {
    const std::vector<Plan::Storage>& storages = layout.plan.storages;
    for (std::size_t at = 0; at < storages.size(); ++at) {
      if (storages[at].kind == kind) bind(static_cast<Plan::StorageId>(at), locate(storages[at]));
    }
  }

  const Layout& layout;
  std::vector<DLTensor> tensors;
  std::vector<OpbridgeValue> arguments;
  /// `arguments`, in the type that backend steps take.
  std::vector<const DLTensor*> operands;
  /// Both by storage.
  std::vector<char*> addresses;
  std::vector<Buffer> held;
  std::vector<Buffer> results;
  ThreadTuner tuner;
  const void* arena = nullptr;
  std::unique_ptr<Frame> next_idle;
};

class Executor::Run {
 public:
  explicit Run(const Executor& executor)
      : executor_(executor),
        plan_(executor.plan_),
        layout_(*executor.layout_),
        frame_(executor.frames_.take()),
        arena_(on_cpu() ? executor.arenas_->take() : nullptr) {
    if (!frame_) frame_ = std::make_unique<Frame>(layout_);
    if (!arena_) arena_ = std::make_unique<Arena>();
  }

  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  ~Run() {
    while (released_ < layout_.returned.size()) release_next();
    for (Buffer& buffer : frame_->results) buffer = {};
    executor_.frames_.give_back(std::move(frame_));
    // Device memory belongs to a stream, so there the host's allocator is the pool.
    if (on_cpu()) executor_.arenas_->give_back(std::move(arena_));
  }

  void execute(std::span<const void* const> arguments, std::span<Buffer> outputs,
               StepObserver* observer) {
    KernelCall call(executor_.host_, plan_.device, &arena_->workspaces);
    check_not_captured(call);
    bind_arena();
    for (std::size_t at = 0; at < arguments.size(); ++at) bind_argument(call, at, arguments[at]);
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      const Plan::Value& value = plan_[plan_.outputs[at]];
      if (plan_[value.storage].kind != Kind::kOutput) continue;
      outputs[at] = allocate(plan_[value.storage].bytes, plan_.alignment, plan_.device_of(value));
      frame_->bind(value.storage, outputs[at].data);
    }
    run_steps(call, observer);
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      const Plan::StorageId storage = plan_[plan_.outputs[at]].storage;
      if (plan_[storage].kind != Kind::kReturned) continue;
      outputs[at] = std::move(frame_->held[index_of(storage)]);
    }
  }

 private:
  [[nodiscard]] bool on_cpu() const { return plan_.device.device_type == kDLCPU; }

  [[nodiscard]] Buffer allocate(std::size_t bytes, std::size_t alignment, DLDevice device) const {
    return allocate_aligned(executor_.host_, bytes, alignment, device);
  }

  void check_not_captured(const KernelCall& call) const {
    if (layout_.first_cpu_step == nullptr) return;
    const CudaStream stream(plan_.device.device_id, call.stream);
    if (stream.capture_status() == CudaDriver::kNotCapturing) return;
    refuse(plan_.name, ": node '", layout_.first_cpu_step->name,
           "' uses memory on the CPU, so a CUDA graph cannot capture it. Run it outside.");
  }

  void bind_arena() {
    if (arena_->bytes < plan_.arena_bytes) {
      arena_->bytes = 0;
      arena_->memory = {};
      arena_->memory = allocate(plan_.arena_bytes, kWidestAlignment, plan_.device);
      arena_->bytes = plan_.arena_bytes;
    }
    const std::size_t cpu_bytes = plan_.cpu_arena_bytes;
    char* const start = static_cast<char*>(arena_->memory.data);
    char* const cpu_start = cpu_bytes == 0 ? nullptr : scratch(cpu_bytes, kCpu);
    if (std::exchange(frame_->arena, start) == start && cpu_bytes == 0) return;
    frame_->bind_all(Kind::kArena, [&](const Plan::Storage& storage) {
      return (storage.on_cpu ? cpu_start : start) + storage.arena_offset;
    });
  }

  /// Lasts until the run ends.
  char* scratch(std::size_t bytes, DLDevice device) {
    return static_cast<char*>(
        scratch_.emplace_back(allocate(bytes, kWidestAlignment, device)).data);
  }

  void bind_argument(const KernelCall& call, std::size_t position, const void* data) {
    const Plan::Value& value = plan_[plan_.arguments[position]];
    if ((reinterpret_cast<std::uintptr_t>(data) & (plan_.alignment - 1)) != 0) {
      const DLDevice device = plan_.device_of(value);
      char* aligned = scratch(spanned_bytes(value), device);
      copy_bytes(call, aligned, device, data, device, spanned_bytes(value));
      data = aligned;
    }
    frame_->bind(value.storage, data);
  }

  void run_steps(KernelCall& call, StepObserver* observer) {
    OpbridgeValue* const arguments = frame_->arguments.data();
    int* const codes = const_cast<int*>(layout_.codes.data());
    ThreadTuner& tuner = frame_->tuner;
    const bool tuning = !tuner.is_settled();
    for (std::size_t at = 0, end = layout_.calls.size(); at < end; ++at) {
      const Layout::Call& step = layout_.calls[at];
      if (observer != nullptr) observer->before(plan_.steps[at]);
      const Clock::time_point start = tuning ? Clock::now() : Clock::time_point{};
      call.prefers_one_task = tuner.runs_alone(at);
      if (step.kernel.function == nullptr) {
        run_backend(plan_.steps[at], step);
      } else if (!call.run(step.kernel, arguments + step.first, codes + step.first, step.count)) {
        fail(plan_.steps[at], call);
      }
      if (tuning) tuner.record(at, Clock::now() - start);
      if (observer != nullptr) show_results(plan_.steps[at], *observer);
      if (step.releases) release_after(at);
      if (step.looks_up) check_interrupt();
    }
    if (tuning) tuner.finish_run();
  }

  [[noreturn]] void fail(const Plan::Step& step, KernelCall& call) const {
    std::string message =
        concat(plan_.name, ": node '", step.name, "' failed: ", call.take_error());
    if (call.status() == kIndexErrorStatus) throw IndexOutOfRange(std::move(message));
    throw Error(std::move(message));
  }

  /// Asking may mean a wait for Python's lock, so it gets at most a twentieth of the time.
  void check_interrupt() {
    const Clock::time_point now = Clock::now();
    if (!next_check_) next_check_ = now + kUninterrupted;
    if (now < *next_check_) return;
    executor_.host_.check_interrupt();
    next_check_ = now + std::max(kUninterrupted, 20 * (Clock::now() - now));
  }

  void run_backend(const Plan::Step& step, const Layout::Call& call) {
    const auto& backend = std::get<Plan::BackendCall>(step.call);
    const auto tensors = std::span(frame_->operands).subspan(call.first, index_of(call.count));
    const auto results = std::span(frame_->results).first(step.results.size());
    backend.step->run(tensors.first(backend.operands.size()), tensors.last(results.size()),
                      results);
    for (std::size_t at = 0; at < results.size(); ++at) {
      const Plan::Value& value = plan_[step.results[at]];
      if (!plan_.is_returned(value)) continue;
      if (results[at].data == nullptr && spanned_bytes(value) != 0) {
        refuse(plan_.name, ": node '", step.name, "' returned no memory for result ", at, ".");
      }
      frame_->bind(value.storage, results[at].data);
      frame_->held[index_of(value.storage)] = std::exchange(results[at], {});
    }
  }

  void release_after(std::size_t step) {
    while (released_ < layout_.returned.size() &&
           layout_.last_use[index_of(layout_.returned[released_])] == step) {
      release_next();
    }
  }

  void release_next() {
    const Plan::StorageId storage = layout_.returned[released_++];
    frame_->held[index_of(storage)] = {};
    frame_->bind(storage, nullptr);
  }

  void show_results(const Plan::Step& step, StepObserver& observer) const {
    std::vector<DLTensor> results;
    std::vector<std::vector<std::int64_t>> strides;
    for (const Plan::ValueId id : step.results) {
      const Plan::Value& value = plan_[id];
      DLTensor& tensor = results.emplace_back(layout_.describe(value));
      if (char* start = frame_->addresses[index_of(value.storage)])
        tensor.data = start + value.offset;
      if (tensor.strides != nullptr) continue;
      tensor.strides = strides.emplace_back(compact_strides(value.shape)).data();
    }
    observer.after(step, results);
  }

  const Executor& executor_;
  const Plan& plan_;
  const Layout& layout_;
  std::unique_ptr<Frame> frame_;
  std::unique_ptr<Arena> arena_;
  std::vector<Buffer> scratch_;
  std::size_t released_ = 0;
  std::optional<Clock::time_point> next_check_;
};

Executor::Executor(Plan plan, const Host& host, std::shared_ptr<ArenaPool> arenas)
    : plan_(std::move(plan)), host_(host), arenas_(std::move(arenas)) {
  check_plan(plan_);
  layout_ = std::make_unique<const Layout>(plan_);
}

Executor::~Executor() = default;

const Plan::Step* Executor::first_cpu_step() const { return layout_->first_cpu_step; }

void Executor::run(std::span<const void* const> arguments, std::span<Buffer> outputs,
                   StepObserver* observer) const {
  if (arguments.size() != plan_.arguments.size() || outputs.size() != plan_.outputs.size()) {
    refuse(plan_.name, ": it takes ", plan_.arguments.size(), " arguments and gives ",
           plan_.outputs.size(), " outputs, not ", arguments.size(), " and ", outputs.size(), ".");
  }
  Run(*this).execute(arguments, outputs, observer);
}

}  // namespace opbridge
