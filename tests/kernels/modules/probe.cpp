// "CUDA" kernels that run on the CPU, and report what the host gave them.
#include <opbridge/kernel.h>

namespace {

using namespace opbridge;

void probe(Context context, Out<int64_t, 1> seen, bool should_fail) {
  seen[0] = reinterpret_cast<int64_t>(context.stream());
  seen[1] = reinterpret_cast<int64_t>(context.workspace<float>(10));
  context.parallel_for(seen.numel() - 2, 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) *context.workspace<int64_t>(1) = ++seen[2 + i];
    if (should_fail && begin > 0) fail("asked to fail");
  });
}

}  // namespace

OPBRIDGE_EXPORT_CUDA(probe, "(seen: mut int64[...], should_fail: bool) -> ()");
