#include "kernels/signature/bind.h"

#include <gmock/gmock.h>

namespace opbridge {
namespace {

using Shape = std::vector<std::int64_t>;
using ::testing::HasSubstr;

/// The last output's shape as text, or the error. A shape of one number stands for an int.
std::string outcome(const char* text, const std::vector<Shape>& shapes) {
  const Signature signature = parse_signature("f", text);
  std::vector<Operand<std::int64_t>> inputs(signature.input_count);
  for (std::size_t index = 0; index < shapes.size(); ++index) {
    if (signature.parameters[index].is_tensor()) {
      inputs[index] = {true, DType::kFloat32, shapes[index]};
    } else {
      inputs[index].integer = shapes[index][0];
    }
  }
  try {
    const std::string name = "ns::f";
    const Binding<ConcreteSizes> binding(signature, name, inputs);
    return join(binding.shape_of<Shape>(signature.parameters.back()));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(Bind, BareVariablesBindBeforeFormsAreSolved) {
  EXPECT_EQ(outcome("(a: T[H*D], b: T[H]) -> (y: T[D, H])", {{12}, {3}}), "4, 3");
  EXPECT_EQ(outcome("(a: T[N+M], b: T[2*N+1]) -> (y: T[M])", {{10}, {7}}), "7");
  EXPECT_EQ(outcome("(a: T[10-N]) -> (y: T[N])", {{4}}), "6");
}

TEST(Bind, ArithmeticIsPythons) {
  const char* pool = "(x: T[N], k: int, s: int) -> (y: T[(N-k)//s + 1, (N-k) % s])";
  EXPECT_EQ(outcome(pool, {{10}, {3}, {2}}), "4, 1");
  EXPECT_EQ(outcome(pool, {{2}, {3}, {2}}), "0, 1");
  EXPECT_THAT(outcome(pool, {{2}, {3}, {0}}), HasSubstr("divides by zero"));
  EXPECT_THAT(outcome(pool, {{2}, {9}, {1}}), HasSubstr("negative extent"));
  EXPECT_THAT(outcome("(x: T[N]) -> (y: T[N*N])", {{std::int64_t{1} << 32}}),
              HasSubstr("overflows"));
}

TEST(Bind, AMismatchSaysWhereTheValueCameFrom) {
  EXPECT_EQ(outcome("(x: T[..., D], weight: T[D]) -> (y: T[..., D])", {{8, 768}, {512}}),
            "ns::f: 'weight' has shape [512], but D is 768 (from 'x', shape [8, 768]).\n"
            "  signature: (x: T[..., D], weight: T[D]) -> (y: T[..., D])");
  EXPECT_THAT(outcome("(x: T[3]) -> (y: T[])", {{4}}), HasSubstr("that axis must be 3"));
  EXPECT_THAT(outcome("(x: T[N], z: T[N//2]) -> (y: T[])", {{8}, {3}}),
              HasSubstr("N//2 is 4, as N is 8"));
  EXPECT_THAT(outcome("(a: T[H*D], b: T[H]) -> (y: T[D])", {{0}, {0}}), HasSubstr("D is unknown"));
}

TEST(Bind, LeadingAxesAreEqualUnlessTheyBroadcast) {
  EXPECT_THAT(outcome("(a: T[...], b: T[...]) -> (y: T[...])", {{2, 3}, {1, 3}}),
              HasSubstr("'...' is [2, 3] (from 'a'"));
  const char* broadcast = "(a: T[..., D], b: T[...]) -> (y: T[..., D]) @broadcast";
  EXPECT_EQ(outcome(broadcast, {{3, 1, 9}, {2, 1, 4}}), "2, 3, 4, 9");
  EXPECT_EQ(outcome(broadcast, {{1, 9}, {0}}), "0, 9");
  EXPECT_EQ(outcome(broadcast, {{9}, {}}), "9");
  EXPECT_THAT(outcome(broadcast, {{2, 9}, {3}}), HasSubstr("does not broadcast"));
}

TEST(Bind, AnOptionalTensorIsCheckedOnlyWhenGiven) {
  const char* text = "(x: T[N], a: T[N, K]?, b: T[K]?) -> (y: T[N])";
  EXPECT_EQ(outcome(text, {{2}}), "2");
  EXPECT_EQ(outcome(text, {{2}, {2, 5}, {5}}), "2");
  EXPECT_THAT(outcome(text, {{2}, {2, 5}, {6}}), HasSubstr("K is 5 (from 'a'"));
}

}  // namespace
}  // namespace opbridge
