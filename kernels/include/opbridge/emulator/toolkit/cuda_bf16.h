// Stands in for the toolkit's header.
#pragma once

#include <cuda_fp16.h>

OPBRIDGE_NARROW_FLOAT(__nv_bfloat16, bfloat16, opbridge::BFloat16)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
