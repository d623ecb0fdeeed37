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

}  // namespace opbridge
