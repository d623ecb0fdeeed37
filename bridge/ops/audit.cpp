#include "bridge/ops/audit.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/library.h>

#include "kernels/base/layout.h"

namespace opbridge {
namespace {

constexpr std::int64_t kGuardBytes = kMaxAlignment;
constexpr int kGuardByte = 0xA5;

/// The same region of another copy of its memory.
at::Tensor same_region(const at::Tensor& memory, const at::Tensor& region) {
  return memory.as_strided(region.sizes(), region.strides(), region.storage_offset());
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  library.def("_audit(bool on) -> ()", [](bool on) { Audit::requests += on ? 1 : -1; });
}

}  // namespace

void Audit::watch(Slot& slot, bool is_output) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  const at::Tensor& seen = slot.copy.defined() ? slot.copy : *slot.tensor;
  const std::int64_t span =
      seen.numel() == 0
          ? 0
          : bytes_spanned({nullptr, seen.element_size(), seen.sizes(), seen.strides()});
  // In a narrow integer the poison is an ordinary value, and only the comparison can show it.
  const bool shows_poison = seen.itemsize() > 2 || seen.scalar_type() == c10::kBool ||
                            (seen.itemsize() == 2 && seen.is_floating_point());
  const bool poisons = is_output && !slot.parameter->zeros;
  Replica replica{slot.parameter, slot.written, poisons && shows_poison};
  replica.bytes = allocate_tensor({span + 3 * kGuardBytes}, {}, c10::kByte, seen.device());
  // A stray read gives NaN, and writing that to a band around an output changes it.
  replica.bytes.fill_(slot.written ? kGuardByte : 0xFF);
  auto* start = static_cast<char*>(replica.bytes.data_ptr());
  const std::int64_t offset =
      kGuardBytes +
      ((reinterpret_cast<std::intptr_t>(slot.view.data) - reinterpret_cast<std::intptr_t>(start)) &
       (kGuardBytes - 1));

  std::vector<std::int64_t> sizes = seen.sizes().vec();
  std::vector<std::int64_t> strides = seen.strides().vec();
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (strides[axis] == 0) sizes[axis] = std::min<std::int64_t>(sizes[axis], 1);
    strides[axis] *= seen.element_size();
  }
  sizes.push_back(seen.element_size());
  strides.push_back(1);
  replica.elements = replica.bytes.as_strided(sizes, strides, offset);
  replica.original = replica.bytes.new_empty({0}).set_(
      seen.storage(), seen.storage_offset() * seen.element_size(), sizes, strides);
  if (poisons) {  // 0xFFF5, repeated, is a NaN in every width.
    replica.elements.fill_(0xFF).slice(-1, 0, std::nullopt, 2).fill_(0xF5);
  } else {
    replica.elements.copy_(replica.original);
  }
  replica.before = replica.bytes.clone();
  slot.view.data = start + offset;
  replicas_.insert_or_assign(&slot, std::move(replica));
}

void Audit::check(const std::string& op, const Replica& replica) {
  const std::string& name = replica.parameter->name;
  const at::Tensor changed = replica.bytes.ne(replica.before);
  const at::Tensor inside = same_region(changed, replica.elements);
  if (!replica.written && inside.any().item<bool>()) {
    refuse(op, ": the kernel changed '", name, "', which the signature does not mark mut.");
  }
  const at::Tensor untouched = inside.any(-1).logical_not().sum();
  inside.fill_(false);
  if (const at::Tensor strays = changed.nonzero(); strays.numel() != 0) {
    refuse(op, ": the kernel wrote outside '", name, "', at byte ",
           strays[0].item<std::int64_t>() - replica.elements.storage_offset(), " from its start.");
  }
  if (replica.poisoned && untouched.item<std::int64_t>() != 0) {
    refuse(op, ": the kernel left ", untouched.item<std::int64_t>(), " elements of '", name,
           "' unwritten. Write them all, or mark the output zeros.");
  }
}

void* Audit::allocate_workspace(std::size_t bytes, DLDevice device) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  if (bytes > std::size_t{INT64_MAX} / 2) throw std::bad_alloc();
  const auto size = static_cast<std::int64_t>(bytes);
  const at::Tensor memory =
      allocate_tensor({size + 2 * kGuardBytes}, {}, c10::kByte, to_torch(device), kWidestAlignment);
  const at::Tensor given = memory.fill_(kGuardByte).narrow(0, kGuardBytes, size).fill_(0xFF);
  const std::scoped_lock lock(mutex_);
  workspaces_.push_back({memory, given});
  return static_cast<char*>(memory.data_ptr()) + kGuardBytes;
}

void Audit::check(const std::string& op, const Workspace& workspace) {
  workspace.given.fill_(kGuardByte);
  const at::Tensor strays = workspace.memory.ne(kGuardByte).nonzero();
  if (strays.numel() == 0) return;
  refuse(op, ": the kernel wrote outside a workspace of ", workspace.given.numel(),
         " bytes, at byte ", strays[0].item<std::int64_t>() - kGuardBytes, " from its start.");
}

void Audit::finish(const std::string& op) const {
  const at::AutoDispatchBelowADInplaceOrView guard;
  for (const auto& [slot, replica] : replicas_) check(op, replica);
  for (const Workspace& workspace : workspaces_) check(op, workspace);
  for (const auto& [slot, replica] : replicas_) {
    if (replica.written) replica.original.copy_(replica.elements);
  }
}

}  // namespace opbridge
