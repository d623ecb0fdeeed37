#include <opbridge/half.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "tests/kernels/simd/levels.h"

namespace opbridge::probe {
namespace {

/// A page of memory, followed by one that faults when touched.
class GuardedPage {
 public:
  GuardedPage() { mprotect(end(), size_, PROT_NONE); }
  GuardedPage(const GuardedPage&) = delete;
  GuardedPage& operator=(const GuardedPage&) = delete;
  ~GuardedPage() { munmap(start_, 2 * size_); }

  [[nodiscard]] char* end() const { return static_cast<char*>(start_) + size_; }

 private:
  std::size_t size_ = sysconf(_SC_PAGESIZE);
  void* start_ =
      mmap(nullptr, 2 * size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
};

template <class T>
void expect_tails_in_bounds(const Access<Wide<T>> (&widths)[kWidths]) {
  const GuardedPage page;
  constexpr Wide<T> kFill = 200;
  for (const auto& simd : widths) {
    std::vector<Wide<T>> values(simd.lanes);
    std::iota(values.begin(), values.end(), 1);
    for (int count = 0; count <= simd.lanes; ++count) {
      T* tail = reinterpret_cast<T*>(page.end()) - count;
      std::fill_n(tail, count, T(0));
      simd.store_first(values.data(), tail, count);
      EXPECT_TRUE(std::equal(tail, tail + count, values.begin()));

      std::vector<Wide<T>> loaded(simd.lanes);
      simd.load_first(tail, loaded.data(), count, kFill);
      std::vector<Wide<T>> expected = values;
      std::fill(expected.begin() + count, expected.end(), kFill);
      EXPECT_EQ(loaded, expected) << count << " of " << simd.lanes << " lanes";
    }
  }
}

template <class T>
T from_bits(unsigned bits) {
  return std::bit_cast<T>(static_cast<unsigned short>(bits));
}

/// The value of a 16-bit format, from its definition. Infinity counts as the next power of two.
double magnitude_of(unsigned bits, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1;
  const int exponent = static_cast<int>(bits & 0x7fffU) >> fraction_bits;
  const unsigned one = 1U << fraction_bits;
  return std::ldexp((bits & (one - 1)) + (exponent == 0 ? 0 : one),
                    std::max(exponent, 1) - bias - fraction_bits);
}

constexpr unsigned infinity_bits(int fraction_bits) { return 0x8000U - (1U << fraction_bits); }

template <class T>
void expect_exact_loads(const Access<float>& simd, int fraction_bits) {
  const unsigned infinity = infinity_bits(fraction_bits);
  std::vector<unsigned short> all(1 << 16);
  std::iota(all.begin(), all.end(), 0);
  std::vector<float> loaded(all.size());
  for (std::size_t i = 0; i < all.size(); i += simd.lanes) simd.load(&all[i], &loaded[i]);
  for (const unsigned bits : all) {
    const unsigned magnitude = bits & 0x7fffU;
    double value = magnitude < infinity ? magnitude_of(bits, fraction_bits) : HUGE_VAL;
    if (magnitude > infinity) value = NAN;
    const auto expected = static_cast<float>(bits == magnitude ? value : -value);
    ASSERT_TRUE(identical(loaded[bits], expected)) << bits;
    ASSERT_TRUE(identical<float>(from_bits<T>(bits), expected)) << bits;
  }
}

/// Tries each value, the midpoint to the next one, and the floats on both sides of that.
template <class T>
void expect_nearest_even_stores(const Access<float>& simd, int fraction_bits) {
  const unsigned infinity = infinity_bits(fraction_bits);
  std::vector<float> inputs = {HUGE_VALF, NAN, std::bit_cast<float>(0x7f800001U),
                               std::bit_cast<float>(0xffffffffU)};
  std::vector<unsigned> expected = {infinity, infinity + 1, infinity + 1, infinity + 1};
  for (unsigned bits = 0; bits < infinity; ++bits) {
    const double value = magnitude_of(bits, fraction_bits);
    const auto middle = static_cast<float>((value + magnitude_of(bits + 1, fraction_bits)) / 2);
    inputs.insert(inputs.end(), {static_cast<float>(-value), std::nextafter(middle, 0.0F), middle,
                                 std::nextafter(middle, HUGE_VALF)});
    expected.insert(expected.end(), {bits | 0x8000U, bits, bits + bits % 2, bits + 1});
  }
  inputs.resize(inputs.size() + simd.lanes);
  std::vector<T> stored(inputs.size());
  for (std::size_t i = 0; i < expected.size(); i += simd.lanes) simd.store(&inputs[i], &stored[i]);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    ASSERT_TRUE(identical<float>(stored[i], from_bits<T>(expected[i]))) << inputs[i];
    ASSERT_TRUE(identical<float>(T(inputs[i]), from_bits<T>(expected[i]))) << inputs[i];
  }
}

using Memory = AtEachLevel;
INSTANTIATE_AT_EACH_LEVEL(Memory);

TEST_P(Memory, TailsTouchNothingPastTheirEnd) {
  expect_tails_in_bounds<float>(level().float_access);
  expect_tails_in_bounds<Half>(level().half_access);
  expect_tails_in_bounds<BFloat16>(level().bfloat16_access);
  expect_tails_in_bounds<double>(level().double_access);
  expect_tails_in_bounds<long>(level().int64_access);
  expect_tails_in_bounds<unsigned char>(level().byte_access);
}

TEST_P(Memory, Every16BitValueLoadsExactly) {
  for (const auto& simd : level().half_access) expect_exact_loads<Half>(simd, 10);
  for (const auto& simd : level().bfloat16_access) expect_exact_loads<BFloat16>(simd, 7);
}

TEST_P(Memory, StoresRoundToNearestEven) {
  for (const auto& simd : level().half_access) expect_nearest_even_stores<Half>(simd, 10);
  for (const auto& simd : level().bfloat16_access) expect_nearest_even_stores<BFloat16>(simd, 7);
}

}  // namespace
}  // namespace opbridge::probe
