#include "bridge/graphs/writes.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>

#include "bridge/ops/storage.h"
#include "kernels/base/layout.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

struct Stretch {
  std::intptr_t begin;
  std::intptr_t end;
  Layout layout;
  std::size_t position;
  bool is_written;
};

}  // namespace

void refuse_shared_memory(const std::string& graph, std::span<const at::Tensor* const> tensors,
                          std::span<const std::size_t> written,
                          const std::function<std::string(std::size_t)>& name_of) {
  c10::SmallVector<bool, 32> is_written;
  is_written.resize(tensors.size());
  for (const std::size_t at : written) is_written[at] = true;
  c10::SmallVector<Stretch, 8> stretches;
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    const at::Tensor& tensor = innermost(*tensors[at]);
    if (!has_own_memory(tensor) || tensor.numel() == 0) continue;
    // A lazy clone shares its memory until it is written.
    const void* data = is_written[at] ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
    const Layout layout{data, tensor.element_size(), tensor.sizes(), tensor.strides()};
    TORCH_CHECK_VALUE(
        !is_written[at] || tensor.is_contiguous() || !may_overlap_itself(layout), graph,
        ": it writes an argument whose elements share memory, as after expand or unfold. Clone ",
        in_quotes(name_of(at)), ".");
    const auto begin = reinterpret_cast<std::intptr_t>(data);
    stretches.push_back({begin, begin + bytes_spanned(layout), layout, at, is_written[at]});
  }
  std::ranges::sort(stretches, {}, &Stretch::begin);
  for (const Stretch* a = stretches.begin(); a != stretches.end(); ++a) {
    for (const Stretch* b = a + 1; b != stretches.end() && b->begin < a->end; ++b) {
      if (!(a->is_written || b->is_written) || !may_overlap(a->layout, b->layout)) continue;
      const auto [own, other] = a->is_written ? std::pair(a, b) : std::pair(b, a);
      TORCH_CHECK_VALUE(false, graph, ": it writes ", in_quotes(name_of(own->position)),
                        ", which shares memory with ", in_quotes(name_of(other->position)),
                        ". Give each its own memory.");
    }
  }
}

}  // namespace opbridge
