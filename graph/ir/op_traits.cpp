#include "graph/ir/op_traits.h"

#include <algorithm>
#include <map>

#include "graph/ir/op_table.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using TraitsTable = std::map<std::string, OpTraits, std::less<>>;

TraitsTable list_traits() {
  using enum OpTraits::Root;
  TraitsTable table;
  const auto of = [&](std::string_view name) -> OpTraits& { return table[concat("aten::", name)]; };
  of("convolution").root = kConvolution;
  of("mm").root = of("addmm").root = kDense;
  of("embedding").looks_up_rows = true;
  of("bmm").root = kBatchMatmul;
  of("max_pool2d").root = of("max_pool2d_with_indices").root = kMaxPool;
  of("_scaled_dot_product_flash_attention_for_cpu").root = kAttention;
  of("_scaled_dot_product_flash_attention_for_cpu_backward").root = kAttentionBackward;
  for (const std::string_view name :
       words("_adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d cat max_pool2d "
             "max_pool2d_with_indices upsample_bilinear2d upsample_bilinear2d.vec "
             "upsample_nearest2d upsample_nearest2d.vec")) {
    of(name).keeps_channels_last = true;
  }
  for (const std::string_view name :
       words("index_add index_copy index_fill.int_Scalar index_fill.int_Tensor index_put "
             "index_reduce masked_scatter put scatter.reduce scatter.src scatter.value "
             "scatter.value_reduce scatter_add scatter_reduce.two")) {
    const std::size_t dot = std::min(name.find('.'), name.size());
    of(name).in_place = concat("aten::", name.substr(0, dot), "_", name.substr(dot));
  }
  return table;
}

}  // namespace

const OpTraits& traits_of(std::string_view op) {
  static const auto* const table = new TraitsTable(list_traits());
  static const auto* const defaults = new OpTraits();
  const auto found = table->find(op);
  return found == table->end() ? *defaults : found->second;
}

}  // namespace opbridge
