// Built once for each CPU level. It calls no inline function outside that level's namespace, since
// the linker keeps one copy of such a function and might keep this one.
#include "graph/offload/native/routines.h"

#include "graph/offload/native/vector/multiply.h"
#include "graph/offload/native/vector/multiply_narrow.h"
#include "graph/offload/native/vector/pack.h"
#include "graph/offload/native/vector/pack_narrow.h"
#include "graph/offload/native/vector/slide.h"
#include "graph/offload/native/vector/softmax.h"
#include "graph/offload/native/vector/winograd.h"

namespace opbridge::cpu {

const Routines OPBRIDGE_ROUTINES = {
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .panel_depth = 512,
    .products = {{multiply, nullptr, pack_panel, pack_tiles},
                 {multiply_narrow<PairTerms>, kMultiplyPairs, pack_pair_panel, pack_pair_tiles},
                 {multiply_narrow<ByteTerms>, kMultiplyBytes, pack_byte_panel, nullptr}},
    .multiply_floats_by_bytes = multiply_narrow<FloatByteTerms>,
    .multiply_by_dots = multiply_by_dots,
    .finish = finish_any,
    .copy_rows = copy_rows,
    .interleave = interleave,
    .quantize = quantize,
    .depthwise_row = depthwise_row,
    .max_pool_row = max_pool_row,
    .winograd_input = winograd_input,
    .winograd_weights = winograd_weights,
    .winograd_output = winograd_output,
    .softmax = softmax,
    .softmax_backward = softmax_backward,
};

}  // namespace opbridge::cpu
