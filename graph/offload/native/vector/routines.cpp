// Built once for each CPU level. It calls no inline function outside that level's namespace, since
// the linker keeps one copy of such a function and might keep this one.
#include "graph/offload/native/routines.h"

#include "graph/offload/native/vector/multiply.h"
#include "graph/offload/native/vector/pack.h"
#include "graph/offload/native/vector/slide.h"
#include "graph/offload/native/vector/softmax.h"
#include "graph/offload/native/vector/winograd.h"

namespace opbridge::cpu {

const Routines OPBRIDGE_ROUTINES = {
    .lanes = kLanes,
    .panel_width = kPanelWidth,
    .panel_depth = 512,
    .multiply = multiply,
    .multiply_by_dots = multiply_by_dots,
    .finish = finish_in_place,
    .pack_panel = pack_panel,
    .pack_tiles = pack_tiles,
    .depthwise_row = depthwise_row,
    .max_pool_row = max_pool_row,
    .winograd_input = winograd_input,
    .winograd_weights = winograd_weights,
    .winograd_output = winograd_output,
    .softmax = softmax,
    .softmax_backward = softmax_backward,
};

}  // namespace opbridge::cpu
