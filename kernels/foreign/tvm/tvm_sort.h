// The functions under `tvm.contrib.sort`, which TVM's CPU kernels call by name.
//
// Equal values keep their order in both directions. NaN sorts above every number, as in PyTorch.
#pragma once

#include <opbridge/abi.h>

#include <span>

#include "kernels/loader/call.h"

namespace opbridge {

struct PackedArguments {
  std::span<const OpbridgeValue> values;
  const int* codes;
};

/// Each throws Error if the arguments are not those that TVM passes.
void tvm_sort(KernelCall& call, PackedArguments arguments);
void tvm_argsort(KernelCall& call, PackedArguments arguments);
void tvm_argsort_nms(KernelCall& call, PackedArguments arguments);
void tvm_topk(KernelCall& call, PackedArguments arguments);

}  // namespace opbridge
