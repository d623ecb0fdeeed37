#include "kernels/loader/manifest.h"

#include <gmock/gmock.h>

#include "tests/support/refusal.h"

namespace opbridge {
namespace {

using ::testing::HasSubstr;
using testing::refusal;

std::string argument(const char* kind, int rank, int bits = 32, bool optional = false) {
  return concat(R"({"kind":")", kind, R"(","dtype":[2,)", bits, R"(],"rank":)", rank,
                R"(,"strided":false,"optional":)", optional ? "true" : "false", "}");
}

std::string op(const char* signature, const std::vector<std::string>& arguments) {
  return concat(R"({"name":"f","signature":")", signature,
                R"(","variants":[{"entry":0,"device":"cpu","cpu_level":1,"arguments":[)",
                join(arguments), "]}]}");
}

std::string manifest(const std::string& ops) {
  return R"({"abi_major":1,"abi_minor":0,"ops":[)" + ops + "]}";
}

TEST(Manifest, NamesAVariantFromItsParameters) {
  const Manifest parsed =
      parse_manifest(manifest(op("(x: T[..., D]) -> (y: T[...])",
                                 {argument("in", 3, 64), argument("out", 2, 64)})),
                     "m.so");
  EXPECT_EQ(parsed.variants.at(0).symbol, "ffloat64_3float64_2");
}

TEST(Manifest, RefusesAKernelThatDisagreesWithItsSignature) {
  const std::string in = argument("in", 1);
  const std::string out = argument("out", 1);
  const char* plain = "(x: T[...]) -> (y: T[...])";
  const std::pair<std::string, const char*> cases[] = {
      {op(plain, {in}), "takes 1 arguments, but the signature passes 2"},
      {op(plain, {out, out}), "for 'x' must be an In"},
      {op(plain, {in, in}), "for 'y' must be an Out"},
      {op(plain, {in, argument("out", 2)}), "has rank 2, but must have rank 1"},
      {op(plain, {in, argument("out", 1, 64)}), "holds float64, but must hold float32"},
      {op("(x: T[N], n: int) -> ()", {in, argument("float", 0)}), "must be an int64_t"},
      {op("(x: T[N], b: T[N]?) -> ()", {in, in}), "must be Optional"},
      {op("(x: T[N], b: U[N]?) -> ()", {in, argument("in", 1, 32, true)}), "fixed or shared"},
      {op("(x: T[N]) -> () @strided(x)", {in}), "must be a StridedIn"},
      {op(plain, {in, out}) + "," + op(plain, {in, out}), "two kernels are exported"},
      {op(plain, {in, out}) + "," + op("(x: T[N]) -> ()", {in}), "with two signatures"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { return parse_manifest(manifest(bad.first), "m.so"); }),
                HasSubstr(bad.second));
  }
}

TEST(Manifest, RefusesOtherText) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "m.so: its manifest is malformed"},
      {manifest("3"), "m.so: its manifest is malformed"},
      {R"({"abi_major":1,"abi_minor":9})", "kernel ABI 1.9"},
      {std::string(100000, '['), "nests more than"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { return parse_manifest(bad.first, "m.so"); }), HasSubstr(bad.second));
  }
}

}  // namespace
}  // namespace opbridge
