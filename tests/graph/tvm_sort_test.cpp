#include "kernels/foreign/tvm/tvm_sort.h"

#include <gmock/gmock.h>

#include <numeric>
#include <random>

#include "tests/support/fake_host.h"
#include "tests/support/refusal.h"

namespace opbridge {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct Integers {
  explicit Integers(std::vector<std::int64_t> extents, std::vector<std::int32_t> values = {})
      : shape(std::move(extents)), data(std::move(values)) {
    data.resize(std::reduce(shape.begin(), shape.end(), 1L, std::multiplies()));
    view = {data.data(), kCpu, static_cast<int>(shape.size()), {kDLInt, 32, 1}, shape.data()};
  }

  std::vector<std::int64_t> shape;
  std::vector<std::int32_t> data;
  DLTensor view{};
};

std::pair<OpbridgeValue, int> pack(Integers* tensor) { return {{.pointer = &tensor->view}, 7}; }
std::pair<OpbridgeValue, int> pack(int number) { return {{.integer = number}, 0}; }
std::pair<OpbridgeValue, int> pack(const char* text) {
  return {{.pointer = const_cast<char*>(text)}, 11};
}

template <class... Arguments>
void call(void (*function)(KernelCall&, PackedArguments), Arguments... arguments) {
  const testing::FakeHost host;
  KernelCall kernel_call(host, kCpu);
  const std::array values{pack(arguments).first...};
  const std::array codes{pack(arguments).second...};
  function(kernel_call, {values, codes.data()});
}

TEST(TvmSort, TopKAgreesWithAStableSortInBothDirections) {
  std::mt19937 random(0);  // NOLINT(*-random-generator-seed)
  for (int round = 0; round < 100; ++round) {
    const int ascending = round % 2;
    const int k = 1 + round % 9;
    Integers data({9}), values({k}), indices({k});
    for (std::int32_t& item : data.data) item = static_cast<int>(random() % 5) - 2;
    std::vector<std::int32_t> order(9);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](int at) { return data.data[at] * (2 * ascending - 1); });
    order.resize(k);

    call(tvm_topk, &data, &values, &indices, k, -1, "both", ascending);

    EXPECT_EQ(indices.data, order);
    EXPECT_EQ(values.data.back(), data.data[order.back()]);
  }
}

TEST(TvmSort, SortsAlongAnOuterAxis) {
  Integers data({3, 2}, {5, 1, 4, 3, 6, 2}), result({3, 2});
  call(tvm_sort, &data, &result, 0, 0);
  EXPECT_THAT(result.data, ElementsAre(6, 3, 5, 2, 4, 1));
  call(tvm_argsort, &data, &result, 0, 1);
  EXPECT_THAT(result.data, ElementsAre(1, 0, 0, 2, 2, 1));
}

TEST(TvmSort, LeavesItemsPastTheCountInPlace) {
  Integers data({2, 3}, {1, 2, 3, 1, 2, 3}), counts({2}, {2, 3}), indices({2, 3});
  call(tvm_argsort_nms, &data, &counts, &indices, 1, 0);
  EXPECT_THAT(indices.data, ElementsAre(1, 0, 2, 2, 1, 0));
}

TEST(TvmSort, RefusesArgumentsThatDoNotFit) {
  Integers data({3}), small({2});
  const auto fault = [](auto... all) { return testing::refusal([&] { call(all...); }); };
  EXPECT_THAT(fault(tvm_sort, &data, &small, 0, 1), HasSubstr("shapes do not agree"));
  EXPECT_THAT(fault(tvm_sort, &data, &data, 1, 1), HasSubstr("axis 1 is out of range"));
  EXPECT_THAT(fault(tvm_sort, &data, &data), HasSubstr("argument 2 is missing"));
  EXPECT_THAT(fault(tvm_topk, &data, &small, 4, 0, "values", 1), HasSubstr("k is 4"));
}

}  // namespace
}  // namespace opbridge
