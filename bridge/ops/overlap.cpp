// Finds the inputs that share memory with one that is written. Lists may hold thousands of
// tensors, so only neighbours in memory are compared.
#include "bridge/ops/slot.h"
#include "kernels/base/layout.h"

namespace opbridge {

void find_overlaps(const std::string& op, std::span<Slot> inputs) {
  struct Range {
    Slot* slot;
    Layout layout;
  };
  c10::SmallVector<Range, 8> ranges;
  for (Slot& slot : inputs) {
    const at::Tensor& tensor = *slot.tensor;
    if (tensor.numel() == 0) continue;
    ranges.push_back(
        {&slot,
         {tensor.const_data_ptr(), tensor.element_size(), tensor.sizes(), tensor.strides()}});
    if (slot.written && !tensor.is_contiguous() && may_overlap_itself(ranges.back().layout)) {
      refuse(op, ": '", slot.parameter->name, "' is written in place, but its elements share ",
             "memory, as after expand(). Clone it first.");
    }
  }
  std::ranges::sort(ranges, std::less(), [](const Range& range) { return range.layout.data; });
  for (const Range* low = ranges.begin(); low != ranges.end(); ++low) {
    const void* end = static_cast<const char*>(low->layout.data) + bytes_spanned(low->layout);
    for (const Range* high = low + 1; high != ranges.end() && high->layout.data < end; ++high) {
      const auto [a, b] = std::minmax(low->slot, high->slot);
      if ((!a->written && !b->written) || !may_overlap(low->layout, high->layout)) continue;
      if (a->written && b->written) {
        refuse(op, ": '", a->parameter->name, "' and '", b->parameter->name,
               "' are both written in place, and may share memory. Clone one of them.");
      }
      (a->written ? b : a)->overlaps = true;
    }
  }
}

std::vector<bool> inspect_memory(const Invocation& call) {
  std::vector<Slot> slots;
  bool can_tell = true;
  for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
    const Parameter& parameter = call.signature().parameters[index];
    const Slot& slot = slots.emplace_back(parameter, innermost(tensor), parameter.mut);
    can_tell &= has_own_memory(*slot.tensor);
    if (can_tell) check_storage(call.definition.name, parameter, *slot.tensor);
  });
  std::vector<bool> overwritten(slots.size());
  if (!call.signature().has_mut) return overwritten;
  if (can_tell) find_overlaps(call.definition.name, slots);
  for (std::size_t at = 0; at < slots.size(); ++at)
    overwritten[at] = can_tell ? slots[at].overlaps : !slots[at].written;
  return overwritten;
}

}  // namespace opbridge
