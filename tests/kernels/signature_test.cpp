#include "kernels/signature/signature.h"

#include <gmock/gmock.h>

#include "kernels/signature/mangle.h"
#include "kernels/signature/wiring.h"
#include "tests/support/refusal.h"

namespace opbridge {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using testing::refusal;

TEST(Signature, ReadsEveryPiece) {
  const Signature op = parse_signature("ignored", R"(
      norm (x: T[..., D], w: mut nograd float32[D]?, mask: bool[], n: int = -2, eps: float = 1,
            fast: bool = True,) -> (y: T[..., 2*D], r: saved zeros float8_e4m3fn[...])
      @broadcast @strided(x, y) @align(16) @autocast(lower) = other(y, x, w, D, 1.5, false))");

  EXPECT_EQ(op.name, "norm");
  ASSERT_EQ(op.parameters.size(), 8);
  EXPECT_EQ(op.input_count, 6);
  const auto& p = op.parameters;
  EXPECT_TRUE(p[0].leading && p[0].strided && !p[0].dtype);
  EXPECT_TRUE(p[1].mut && p[1].nograd && p[1].optional && p[1].dtype == DType::kFloat32);
  EXPECT_TRUE(p[2].is_tensor() && p[2].extents.empty() && !p[2].leading);
  EXPECT_EQ(p[3].default_value, Literal(std::int64_t{-2}));
  EXPECT_EQ(p[4].default_value, Literal(1.0));
  EXPECT_EQ(p[5].default_value, Literal(true));
  EXPECT_EQ(p[6].extents[0].text, "2*D");
  EXPECT_TRUE(p[7].saved && p[7].zeros && p[7].dtype == DType::kFloat8E4M3FN);
  EXPECT_TRUE(op.broadcast && op.alignment == 16 && op.autocast == Autocast::kLower);
  EXPECT_EQ(op.symbol, "other");
  EXPECT_EQ(op.call.size(), 6);
}

TEST(Signature, ReadsListsChoicesAndSizesThatTheKernelPicks) {
  const Signature op = parse_signature("f", R"(
      (xs: mut list T[*], b: T[..., D]?, how: {mean, sum} = sum, cap: float? = None, s: rng(2))
      -> (m: bool like b, keep: int64[dyn K, 2], values: T[dyn K]))");

  const auto& p = op.parameters;
  EXPECT_TRUE(p[0].list && p[0].any_shape && p[0].mut);
  EXPECT_THAT(p[2].choices, ElementsAre("mean", "sum"));
  EXPECT_EQ(p[2].default_value, Literal(std::int64_t{1}));
  EXPECT_TRUE(p[3].optional && !p[3].default_value && p[4].random);
  EXPECT_TRUE(p[5].optional && p[5].present_with == 1 && p[5].dtype == DType::kBool);
  EXPECT_THAT(op.dynamic_variables, ElementsAre(op.find_variable("K")));
  EXPECT_EQ(mangle(op, false, {DType::kFloat32}, 3), "ffloat32_1int64_1int64_2float32_1");
}

TEST(Signature, SpacingAndLineEndsDoNotMatter) {
  const DTypeChoice floats{DType::kFloat32};
  for (const char* text :
       {"(a:T[...],b:T[N,2*N])->(c:T[...])",
        "\t( a : T [ ... ] ,\r\n b : T [ N , 2 * N ] )\r\n -> ( c : T[...] )\n"}) {
    EXPECT_EQ(mangle(parse_signature("f", text), false, floats, 3), "ffloat32_3float32_2float32_3");
  }
}

TEST(Signature, ASyntaxErrorShowsTheLineWithACaret) {
  EXPECT_EQ(refusal([] { return parse_signature("f", "(x: T[N]\n   y: T[N]) -> ()"); }),
            "f: bad signature: expected ',' or ')'.\n"
            "  (x: T[N] y: T[N]) -> ()\n"
            "           ^");
}

TEST(Signature, RefusesWhatNoOpCouldMean) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "expected '('"},
      {"(x: T[N])", "expected '->'"},
      {"(x: T[N], x: T[N]) -> ()", "'x' is used twice"},
      {"(x: flaot32[N]) -> ()", "'flaot32' is not a dtype"},
      {"(x: float[N]) -> ()", "such as float32"},
      {"(x: T[N, ...]) -> ()", "only be the first axis"},
      {"(x: T[-1]) -> ()", "a whole number"},
      {"(x: T[99999999999999999999]) -> ()", "too large"},
      {"(x: saved T[N]) -> ()", "only an output can be saved"},
      {"(x: T[N]) -> (y: mut T[N])", "only a parameter can be mut"},
      {"(x: T[N]) -> (n: int)", "outputs are tensors"},
      {"(x: T[N], n: int = 1.5) -> ()", "a default of type int"},
      {"(n: int = 1, x: T[n]) -> ()", "no default follows"},
      {"(n: int) -> (y: float32[n])", "needs a tensor parameter"},
      {"(x: T[N]) -> (y: T[M])", "nothing determines M"},
      {"(x: T[N*M]) -> ()", "nothing determines N"},
      {"(x: T[N*N]) -> ()", "nothing determines N"},
      {"(x: T[N//2]) -> ()", "nothing determines N"},
      {"(x: T[N], b: T[M]?) -> (y: T[M])", "nothing determines M"},
      {"(x: T[N]) -> (y: U[N])", "the dtype U"},
      {"(x: T[N]) -> (y: T[...])", "nothing determines '...'"},
      {"(x: T[eps], eps: float) -> ()", "not an int parameter"},
      {"(x: T[N]) -> (y: T[N]?)", "must be named grad_b"},
      {"(x: T[..., D]) -> (y: T[D]) @rowwise", "needs '...'"},
      {"(x: T[N]) -> () @broadcast", "which no parameter has"},
      {"(x: T[N]) -> () @fast", "expected rowwise"},
      {"(x: T[N]) -> () @align(3)", "a power of two"},
      {"(x: T[N]) -> () @align(4) @align(8)", "given twice"},
      {"(x: T[N]) -> () @strided(y)", "one of the signature's tensors"},
      {"(x: T[N]) -> (y: T[N]) = g(x)", "leaves out 'y'"},
      {"(x: T[N]) -> () = g(z)", "'z' is not in the signature"},
      {"(x: T[dyn K]) -> ()", "in an output's shape"},
      {"(x: T[N]) -> (y: T[dyn K+1])", "one bare variable"},
      {"(x: T[N]) -> (y: T[dyn N])", "so it is not dyn"},
      {"(x: T[N], b: T[K]?) -> (y: T[dyn K])", "so it is not dyn"},
      {"(x: T[N]) -> (y: T[dyn K], z: T[K])", "nothing determines K"},
      {"(x: T[N]) -> (y: zeros T[dyn K]) = g(x)", "leaves out 'y'"},
      {"(x: T[...]) -> (y: T[..., dyn K]) @rowwise", "Remove @rowwise"},
      {"(x: T[...], s: rng(2)) -> () @rowwise", "Remove @rowwise"},
      {"(x: T[N], s: rng(M)) -> ()", "nothing determines M"},
      {"(s: rng(2)) -> ()", "needs a tensor parameter"},
      {"(x: T[*]) -> (y: T[*])", "Write 'like x'"},
      {"(x: T[*, N]) -> ()", "expected ']'"},
      {"(x: list T[N]) -> ()", "'list T[*]'"},
      {"(x: T[N]) -> (y: list T[*])", "only a parameter can be a list"},
      {"(x: list T[*]) -> (y: like x)", "the name of a tensor parameter"},
      {"(x: T[N], z: like x) -> ()", "only an output"},
      {"(x: T[...], z: T[...]) -> (y: like x) @broadcast", "Write out its shape"},
      {"(x: T[N], how: {}) -> ()", "needs a choice"},
      {"(x: T[N], how: {a, a}) -> ()", "is repeated"},
      {"(x: T[N], how: {a, b} = c) -> ()", "one of a, b"},
      {"(x: T[n], n: int?) -> ()", "always given"},
      {"(x: T[N]) -> () @device(tpu)", "cpu or cuda"},
      {"(\xc3\xa9: T[N]) -> ()", "expected a parameter's name"},
      {"(x: T[" + std::string(5000, '(') + "N", "more than 64 terms"},
      {std::string(kMaxSignatureBytes + 1, ' '), "longer than"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { return parse_signature("f", bad.first); }), HasSubstr(bad.second));
  }
}

TEST(Mangle, NamesTensorsInCallOrderAndLeavesOutOptionalOnes) {
  const Signature op =
      parse_signature("f", "(x: T[..., D], b: T[D]?, k: int) -> (m: bool[]) = g(m, k, b, x)");
  const std::string symbol = mangle(op, true, {DType::kBFloat16}, 2);

  EXPECT_EQ(symbol, "cuda_gbool_0bfloat16_3");
  EXPECT_EQ(describe(demangle(op, true, symbol).value()), "m: bool rank 0, x: bfloat16 rank 3");
  EXPECT_FALSE(demangle(op, true, "cuda_g_backwardbool_0bfloat16_3"));
}

Wiring wire_to_norm(const char* backward) {
  return wire(parse_signature("f", "(x: T[N], b: T[N]?, m: mut T[N], k: float) -> (y: T[N])"),
              parse_signature("f_backward", backward));
}

TEST(Wiring, FollowsNamesNotPositions) {
  const Wiring wiring = wire_to_norm("(k: float, y: T[N], grad_y: T[N], N: int) -> (grad_x: T[N])");

  using enum Wiring::Source::Kind;
  EXPECT_THAT(wiring.sources,
              ElementsAre(FieldsAre(kInput, 3, false), FieldsAre(kOutput, 4, false),
                          FieldsAre(kGradient, 4, false), FieldsAre(kExtent, 0, false)));
  EXPECT_THAT(wiring.results, ElementsAre(0, std::nullopt, std::nullopt, std::nullopt));
}

TEST(Wiring, RefusesNamesThatDoNotFit) {
  const std::pair<const char*, const char*> cases[] = {
      {"(grad_y: T[N], kk: float = 1) -> ()", "'kk' is not a parameter"},
      {"(grad_y: T[M], N: float) -> ()", "make it an int"},
      {"(grad_y: T[N], x: rng(2)) -> ()", "would be drawn again"},
      {"(x: list T[*]) -> ()", "is a list"},
      {"(grad_y: T[N], k: int) -> ()", "another type"},
      {"(b: T[N]) -> ()", "may be absent"},
      {"(m: T[N]) -> ()", "is overwritten"},
      {"(grad_y: mut T[N]) -> ()", "cannot be mut"},
      {"(grad_y: T[N]) -> (dx: T[N])", "'dx' is not grad_"},
      {"(grad_y: T[N]) -> (grad_k: T[N])", "'grad_k' is not grad_"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(refusal([&] { return wire_to_norm(bad.first); }), HasSubstr(bad.second));
  }
}

}  // namespace
}  // namespace opbridge
