// Kernels that show how arguments reach them.
#include <opbridge/kernel.h>
#include <unistd.h>

#include <atomic>
#include <stdexcept>

namespace {

using namespace opbridge;

template <class T>
void add_one(In<T, 1> x, Out<T, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] + 1;
}

template <class T>
void add_one_in_place(Out<T, 1> x) {
  for (int64_t i = 0; i < x.numel(); ++i) x[i] += 1;
}

void strided_add_one(StridedIn<uint8_t, 1> x, Out<uint8_t, 1> y) {
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = x[i] + 1;
}

void address(In<float, 1> x, Out<int64_t, 0> where) {
  where() = reinterpret_cast<int64_t>(x.data());
}

void describe(StridedIn<float, 2> x, Out<int64_t, 1> facts) {
  const int64_t all[] = {reinterpret_cast<int64_t>(x.data()), x.size(0), x.stride(0), x.stride(1)};
  for (int i = 0; i < 4; ++i) facts[i] = all[i];
}

template <int Alignment>
void aligned_double(In<float, 1> x, Out<float, 1> y) {
  if ((reinterpret_cast<uintptr_t>(x.data()) | reinterpret_cast<uintptr_t>(y.data())) % Alignment) {
    fail("not aligned to %d", Alignment);
  }
  for (int64_t i = 0; i < x.numel(); ++i) y[i] = 2 * x[i];
}

void column_sum(In<float, 2> x, Out<float, 1> sum) {
  for (int64_t column = 0; column < x.size(1); ++column) {
    sum[column] = 0;
    for (int64_t row = 0; row < x.size(0); ++row) sum[column] += x(row, column);
  }
}

template <class T>
void is_bool(In<T, 1> /*x*/, Out<bool, 1> y) {
  for (int64_t i = 0; i < y.numel(); ++i) y[i] = std::is_same_v<T, bool>;
}

template <int Rank>
void rank_seen(In<float, Rank> x, Out<int64_t, 1> facts) {
  facts[0] = Rank;
  facts[1] = x.size(0);
}

void reverse_into(Out<float, 1> target, In<float, 1> source) {
  for (int64_t i = 0; i < target.numel(); ++i) target[i] = source[source.numel() - 1 - i];
}

void fill_two(StridedOut<float, 1> a, StridedOut<float, 1> b, In<float, 1> x) {
  for (int64_t i = 0; i < x.numel(); ++i) {
    a[i] += x[i];
    b[i] += 2 * x[i];
  }
}

void histogram(In<int64_t, 1> x, int64_t /*bins*/, Out<int64_t, 1> counts) {
  for (int64_t i = 0; i < x.numel(); ++i) ++counts[x[i]];
}

void evens(In<float, 2> x, Out<float, 2> y) {
  for (int64_t row = 0; row < y.size(0); ++row) {
    for (int64_t i = 0; i < y.size(1); ++i) y[row][i] = x[row][2 * i];
  }
}

void echo(In<float, 1> /*x*/, int64_t count, double real, bool flag, Out<double, 1> seen) {
  seen[0] = static_cast<double>(count);
  seen[1] = real;
  seen[2] = flag;
}

void failing(Context context, In<float, 1> /*x*/, int64_t how, Out<float, 1> /*y*/) {
  static_cast<void>(context.workspace<char>(how == 3 ? int64_t{1} << 62 : 4096));
  if (how == 0) fail("gave up after %d tries", 3);
  if (how == 1) throw 1;  // NOLINT(bugprone-std-exception-baseclass)
  context.parallel_for(64, 1, [](int64_t /*begin*/, int64_t end) {
    if (end == 64) throw std::runtime_error("the last range broke");
  });
}

void thread_ids(Context context, In<float, 1> /*x*/, Out<int64_t, 1> ids) {
  context.parallel_for(ids.numel(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ids[i] = gettid();
  });
}

// Sets flags[0], then waits up to ten seconds for another thread to set flags[1].
void handshake(Out<int64_t, 1> flags) {
  std::atomic_ref(flags[0]).store(1);
  for (int tries = 0; std::atomic_ref(flags[1]).load() == 0; ++tries) {
    if (tries == 10000) fail("no other thread ran");
    usleep(1000);
  }
}

}  // namespace

OPBRIDGE_EXPORT(add_one, "(x: T[...]) -> (y: T[...]) @rowwise", float, double, uint8_t);
OPBRIDGE_EXPORT(add_one_in_place, "add_one_(x: mut T[...]) -> () @rowwise", float, uint8_t);
OPBRIDGE_EXPORT(strided_add_one, "(x: uint8[...]) -> (y: uint8[...]) @strided(x)");
OPBRIDGE_EXPORT(address, "(x: float32[...]) -> (where: int64[])");
OPBRIDGE_EXPORT(describe, "(x: float32[..., D]) -> (facts: int64[4]) @strided(x) @align(4)");
OPBRIDGE_EXPORT(aligned_double<64>, "double64(x: float32[...]) -> (y: float32[...])");
OPBRIDGE_EXPORT(aligned_double<1024>,
                "double1024(x: float32[...]) -> (y: float32[...]) @align(1024)");
OPBRIDGE_EXPORT(column_sum, "(x: float32[N, D]) -> (sum: float32[D])");
OPBRIDGE_EXPORT(is_bool, "(x: T[...]) -> (y: bool[...])", bool, uint8_t);
OPBRIDGE_EXPORT(rank_seen<1>, "exact_or_flat(x: float32[...]) -> (facts: int64[2])");
OPBRIDGE_EXPORT(rank_seen<3>, "exact_or_flat(x: float32[...]) -> (facts: int64[2])");
OPBRIDGE_EXPORT(rank_seen<3>, "padded(x: float32[...]) -> (facts: int64[2])");
OPBRIDGE_EXPORT(rank_seen<5>, "padded(x: float32[...]) -> (facts: int64[2])");
OPBRIDGE_EXPORT(reverse_into, "(target: mut float32[N], source: float32[N]) -> ()");
OPBRIDGE_EXPORT(fill_two, R"((a: mut float32[...], b: mut float32[...], x: float32[...]) -> ()
                             @strided(a, b) @align(4) @broadcast)");
OPBRIDGE_EXPORT(histogram, "(x: int64[N], bins: int) -> (counts: zeros int64[bins])");
OPBRIDGE_EXPORT(evens, "(x: float32[..., 2*D+1]) -> (y: float32[..., D+1])");
OPBRIDGE_EXPORT(echo, R"((x: float32[...], count: int = -3, real: float = 0.5, flag: bool = true)
                         -> (seen: float64[3]))");
OPBRIDGE_EXPORT(failing, "(x: float32[...], how: int) -> (y: float32[...])");
OPBRIDGE_EXPORT(thread_ids, "(x: float32[N]) -> (ids: int64[N])");
OPBRIDGE_EXPORT(handshake, "(flags: mut int64[2]) -> ()");
