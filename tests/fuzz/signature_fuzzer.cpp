// Signatures, and the manifests that carry them.
#include "kernels/loader/manifest.h"
#include "kernels/signature/signature.h"
#include "tests/fuzz/attempt.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  using opbridge::testing::attempt;
  attempt([&] { return opbridge::parse_signature("op", {data, size}); });
  attempt([&] { return opbridge::parse_manifest({data, size}, "input"); });
  return 0;
}
