#include "graph/runtime/plan.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "kernels/base/error.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {
namespace {

using Kind = Plan::Storage::Kind;

int copy_kernel(OpbridgeValue* arguments, int* /*codes*/, int /*count*/, OpbridgeValue* /*result*/,
                int* /*result_code*/, void* /*context*/) {
  const auto& from = *static_cast<const DLTensor*>(arguments[0].pointer);
  const auto& to = *static_cast<const DLTensor*>(arguments[1].pointer);
  std::size_t bytes = to.dtype.bits / 8U;
  for (int axis = 0; axis < to.ndim; ++axis) bytes *= static_cast<std::size_t>(to.shape[axis]);
  KernelCall& call = *KernelCall::current();
  try {
    copy_bytes(call, to.data, to.device, from.data, from.device, bytes);
    return 0;
  } catch (const Error& error) {
    call.report(error.what());
    return -1;
  }
}

class Checker {
 public:
  explicit Checker(const Plan& plan) : plan_(plan), bound_(plan.storages.size()) {}

  void check() {
    require(std::has_single_bit(plan_.alignment), "its alignment is not a power of two");
    check_storages();
    for (const Plan::Value& value : plan_.values) check(value);
    for (const Plan::ValueId id : plan_.arguments) bind(id, Kind::kArgument);
    for (const Plan::ValueId id : plan_.outputs) {
      if (kind_of(id) != Kind::kReturned) bind(id, Kind::kOutput);
    }
    for (const Plan::Step& step : plan_.steps) check(step);
    check_outputs();
  }

 private:
  void require(bool condition, const char* fault, std::string_view step = {}) const {
    if (condition) return;
    refuse(plan_.name, ": its plan is invalid, which is a bug in opbridge: ", step, fault, ".");
  }

  [[nodiscard]] Kind kind_of(Plan::ValueId id) const {
    require(static_cast<std::size_t>(id) < plan_.values.size(), "a value does not exist");
    return plan_[plan_[id].storage].kind;
  }

  [[nodiscard]] std::size_t storage_of(Plan::ValueId id) const {
    return static_cast<std::size_t>(plan_[id].storage);
  }

  void check_storages() {
    for (std::size_t at = 0; at < plan_.storages.size(); ++at) {
      const Plan::Storage& storage = plan_.storages[at];
      bound_[at] = storage.kind == Kind::kArena || storage.kind == Kind::kConstant;
      const std::size_t room = storage.on_cpu ? plan_.cpu_arena_bytes : plan_.arena_bytes;
      require(storage.kind != Kind::kArena ||
                  (storage.bytes <= room && storage.arena_offset <= room - storage.bytes),
              "a storage lies outside the arena");
    }
  }

  void check(const Plan::Value& value) const {
    const auto is_negative = [](std::int64_t number) { return number < 0; };
    require(static_cast<std::size_t>(value.storage) < plan_.storages.size(),
            "a storage does not exist");
    require((value.strides.empty() || value.strides.size() == value.shape.size()) &&
                std::ranges::none_of(value.shape, is_negative) &&
                std::ranges::none_of(value.strides, is_negative),
            "a value has a malformed layout");
    const std::size_t bytes = spanned_bytes(value);
    const std::size_t room = plan_[value.storage].bytes;
    require(bytes == 0 || (bytes <= room && value.offset <= room - bytes),
            "a value lies outside its storage");
  }

  void bind(Plan::ValueId id, Kind kind) {
    require(kind_of(id) == kind && plan_[id].offset == 0 && !bound_[storage_of(id)],
            "an argument, output or returned value does not start a storage of its own");
    bound_[storage_of(id)] = true;
  }

  void read(Plan::ValueId id, const Plan::Step& step) const {
    static_cast<void>(kind_of(id));
    require(bound_[storage_of(id)], " uses a storage that has no memory yet", step.name);
  }

  void check(const Plan::Step& step) {
    const auto* backend = std::get_if<Plan::BackendCall>(&step.call);
    if (backend != nullptr) {
      for (const Plan::ValueId id : backend->operands) read(id, step);
    } else {
      for (const Plan::Argument& argument : std::get<Plan::PackedCall>(step.call).arguments) {
        if (const auto* id = std::get_if<Plan::ValueId>(&argument)) read(*id, step);
      }
    }
    for (const Plan::ValueId id : step.results) {
      const Kind kind = kind_of(id);
      const bool may_change = plan_[plan_[id].storage].is_written && plan_.alignment == 1;
      require((kind != Kind::kArgument || may_change) && kind != Kind::kConstant,
              " writes read-only memory", step.name);
      if (backend != nullptr && plan_.is_returned(plan_[id])) bind(id, kind);
      read(id, step);
    }
  }

  void check_outputs() {
    for (const Plan::ValueId id : plan_.outputs) {
      require(bound_[storage_of(id)] && plan_[id].offset == 0,
              "an output does not start a storage of its own");
      bound_[storage_of(id)] = false;
    }
  }

  const Plan& plan_;
  /// By storage: whether it has memory at the point that the check has reached.
  std::vector<bool> bound_;
};

}  // namespace

Plan::StorageId Plan::add(const Storage& storage) {
  storages.push_back(storage);
  return static_cast<StorageId>(storages.size() - 1);
}

Plan::ValueId Plan::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size() - 1);
}

std::vector<std::int64_t> compact_strides(std::span<const std::int64_t> shape) {
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * std::max<std::int64_t>(shape[axis - 1], 1);
  }
  return strides;
}

std::size_t spanned_bytes(const Plan::Value& value) {
  std::size_t elements = 1;
  for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
    const auto extent = static_cast<std::size_t>(value.shape[axis]);
    if (extent == 0) return 0;
    elements = value.strides.empty()
                   ? elements * extent
                   : elements + (extent - 1) * static_cast<std::size_t>(value.strides[axis]);
  }
  return elements * size_of(value.dtype);
}

Plan::Step copy_step(std::string name, Plan::ValueId from, Plan::ValueId to) {
  return {std::move(name), Plan::PackedCall{{copy_kernel, true}, {from, to}}, {to}};
}

void copy_bytes(const KernelCall& call, void* to, DLDevice to_device, const void* from,
                DLDevice from_device, std::size_t bytes) {
  if (bytes == 0) return;
  if (to_device.device_type == kDLCPU && from_device.device_type == kDLCPU) {
    std::memmove(to, from, bytes);
    return;
  }
  CudaStream(call.device().device_id, call.stream).copy(to, from, bytes);
  // Also on the way to the GPU: a copy from pinned memory has not read it yet.
  if (to_device.device_type != from_device.device_type) cuda_driver().wait_for_stream(call.stream);
}

void check_plan(const Plan& plan) { Checker(plan).check(); }

}  // namespace opbridge
