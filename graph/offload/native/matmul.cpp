#include "graph/offload/native/matmul.h"

#include <algorithm>
#include <cmath>

#include "graph/offload/native/left_factor.h"

namespace opbridge::cpu {
namespace {

/// Up to this many rows, copying b costs more than reading it where it lies.
constexpr std::int64_t kFewRows = 12;
constexpr std::int64_t kTaskColumns = 64;
/// For a task that must make the most of `a`, having copied it or fetched it from memory.
constexpr std::int64_t kWideTaskColumns = 640;
/// From this depth, a task's rows of `a` have left every cache before the next task wants them.
constexpr std::int64_t kLongSum = 8192;
/// How much of `a` a task keeps in the second-level cache.
constexpr std::int64_t kBlockFloats = 128 * 1024;
constexpr std::int64_t kMostRows = 516;
/// From this many rows, one copy of all of b costs little.
constexpr std::int64_t kManyRows = 256;
constexpr std::int64_t kStreamAhead = 2048;

/// One block of the result, which one thread computes.
struct Block {
  std::int64_t batch, row, rows, column, columns;
};

struct Blocking {
  std::int64_t rows, columns;

  [[nodiscard]] std::int64_t count(const Matmul& p) const {
    return p.batch * divide_up(p.m, rows) * divide_up(p.n, columns);
  }

  [[nodiscard]] Block block(const Matmul& p, std::int64_t task) const {
    const std::int64_t across = divide_up(p.n, columns);
    const std::int64_t down = divide_up(p.m, rows);
    const std::int64_t row = task / across % down * rows;
    const std::int64_t column = task % across * columns;
    return {task / across / down, row, std::min(rows, p.m - row), column,
            std::min(columns, p.n - column)};
  }
};

/// A matrix-vector product waits for memory, so it counts as if it had a few rows.
int workers_for(const Machine& machine, const Matmul& p) {
  return machine.workers_for(static_cast<double>(p.batch * p.n) *
                             static_cast<double>(words_for(p.k, p.precision) + 8) *
                             static_cast<double>(p.m + 2));
}

/// Those go at the speed of the writes to c, which like to stay within a few pages.
bool has_short_sums(const Matmul& p) {
  return words_for(p.k, p.precision) * p.n <= kBlockFloats / 2;
}

/// A block from `column` on, but for its factors.
PanelProduct product_of(const Matmul& p, const Block& block, std::int64_t column) {
  return {.rows = block.rows,
          .columns = block.column + block.columns - column,
          .c = p.c + (block.batch * p.c_batch_stride + block.row * p.c_row_stride + column),
          .c_stride = p.c_row_stride,
          .epilogue = moved(p.epilogue, block.batch * p.m + block.row, column)};
}

/// How a task reads its rows of `a`.
enum class Reading : std::uint8_t {
  kInPlace,
  /// It lies by columns, and each stretch of the sum is copied into tiles.
  kTiles,
  /// Whole rows are copied as words, and kept for the next task.
  kWords,
  /// The same, but they stay floats beside int8 weights.
  kFloats,
};

Reading choose_reading(const Matmul& p, const Routines& routines) {
  if (p.precision == Precision::kInt8)
    return p.m <= kMostFloatRows ? Reading::kFloats : Reading::kWords;
  const bool is_usable = lies_in_words(p.a, p.k, p.precision);
  const bool is_slow = p.a.column_stride > kLineFloats && p.n > routines.panel_width;
  if (p.a.row_stride == 1 && p.a.column_stride > 1 && p.m > 1 && (is_slow || !is_usable))
    return Reading::kTiles;
  return is_usable ? Reading::kInPlace : Reading::kWords;
}

/// Exactly one of `plain` and `packed` is given. Depths count words.
class BlockedProduct {
 public:
  BlockedProduct(const Machine& machine, const Matmul& problem, const Matrix* plain,
                 const PackedMatrix* packed)
      : machine_(machine),
        routines_(machine.routines()),
        products_(machine.products(problem.precision)),
        p_(problem),
        plain_(plain),
        packed_(packed),
        reading_(choose_reading(p_, routines_)),
        workers_(workers_for(machine, p_)),
        words_(words_for(p_.k, p_.precision)),
        depth_(even_block(words_, reading_ == Reading::kTiles ? 256 : routines_.panel_depth,
                          kLineFloats)),
        blocking_(choose_blocking()) {}

  void run() const {
    machine_.run(
        blocking_.count(p_), workers_, b_floats() + sum_floats() + a_floats(),
        [this](std::int64_t task, Worker& worker) { compute(blocking_.block(p_, task), worker); });
  }

 private:
  // The scratch memory holds these three in turn.
  [[nodiscard]] std::int64_t b_floats() const {
    return plain_ != nullptr ? depth_ * routines_.panel_width : 0;
  }
  [[nodiscard]] std::int64_t sum_floats() const {
    return p_.c.is_float() || words_ <= depth_ ? 0 : blocking_.rows * blocking_.columns;
  }
  [[nodiscard]] std::int64_t a_floats() const {
    if (reading_ == Reading::kInPlace) return 0;
    if (reading_ == Reading::kTiles) return blocking_.rows * depth_;
    const std::int64_t spare_row = copy_floats_for(1, p_.k, Precision::kFloat32);
    return copy_floats_for(std::min(blocking_.rows, p_.m), p_.k, copy_precision()) + spare_row;
  }

  [[nodiscard]] Precision copy_precision() const {
    return reading_ == Reading::kFloats ? Precision::kFloat32 : p_.precision;
  }

  /// Threads divide the longer side, so that each reads only its part of the larger operand.
  [[nodiscard]] Blocking choose_blocking() const {
    const std::int64_t sharers = divide_up(workers_, p_.batch);
    const bool is_wide = reading_ == Reading::kTiles || words_ >= kLongSum;
    const std::int64_t held = reading_ == Reading::kWords ? std::max(words_, depth_) : depth_;
    const std::int64_t tallest = packed_ != nullptr && has_short_sums(p_) ? 48 : kMostRows;
    std::int64_t down = divide_up(p_.m, std::clamp(kBlockFloats / held, 2 * kFewRows, tallest));
    std::int64_t across = divide_up(p_.n, is_wide ? kWideTaskColumns : kTaskColumns);
    const bool a_is_larger = p_.m * bytes_each(p_.a.data.type) >= p_.n * bytes_each(p_.precision);
    if (a_is_larger || divide_up(p_.n, kTaskColumns) < 2 * sharers) {
      down = round_up(down, sharers);
    } else {
      across = round_up(across, sharers);
    }
    return {round_up(divide_up(p_.m, down), kTileRows),
            round_up(divide_up(p_.n, across), kTaskColumns)};
  }

  [[nodiscard]] Matrix rows_of(const Block& block) const {
    return {p_.a.at(block.batch, block.row, 0), p_.a.row_stride, p_.a.column_stride};
  }

  void compute(const Block& block, Worker& worker) const {
    const Matrix a = rows_of(block);
    float* const copy = worker.scratch + b_floats() + sum_floats();
    if (reading_ == Reading::kTiles) return sum(block, reading_, {copy}, worker.scratch);
    if (reading_ == Reading::kInPlace) {
      return sum(block, reading_, {a.data.as(), a.row_stride / per_word(p_.precision)},
                 worker.scratch);
    }
    if (const std::int64_t first = block.batch * p_.m + block.row; worker.held != first) {
      copy_as_words(machine_, a, block.rows, p_.k, copy_precision(), copy);
      worker.held = first;
    }
    const WordRows rows = copied_words(block.rows, p_.k, copy_precision(), copy);
    sum(block, reading_, rows, worker.scratch);
    for (std::int64_t row = 0; rows.quantizations != nullptr && row < block.rows; ++row) {
      if (!std::isnan(rows.quantizations[row].step)) continue;
      // Bytes cannot hold this row, so it is computed again from floats.
      const Block one{block.batch, block.row + row, 1, block.column, block.columns};
      float* const spare = copy + copy_floats_for(block.rows, p_.k, Precision::kInt8);
      sum(one, Reading::kFloats,
          copy_as_words(machine_, rows_of(one), 1, p_.k, Precision::kFloat32, spare),
          worker.scratch);
    }
  }

  void sum(const Block& block, Reading reading, const WordRows& a, float* scratch) const {
    std::int64_t row_offsets[kMostRows];
    const std::int64_t a_step = reading == Reading::kTiles    ? kTileRows
                                : reading == Reading::kFloats ? per_word(p_.precision)
                                : reading == Reading::kWords  ? 1
                                                              : p_.a.column_stride;
    const Multiply multiply =
        reading == Reading::kFloats ? routines_.multiply_floats_by_bytes : products_.multiply;
    const std::int64_t end = block.column + block.columns;
    for (std::int64_t k = 0; k == 0 || k < words_; k += depth_) {
      const std::int64_t depth = std::min(depth_, words_ - k);
      if (reading == Reading::kTiles) pack_tiles(block, k, scratch, row_offsets);
      for (std::int64_t column = block.column; column < end; column += routines_.panel_width) {
        PanelProduct product = product_of(p_, block, column);
        product.columns = std::min(product.columns, routines_.panel_width);
        product.depth = depth;
        product.a = reading == Reading::kTiles ? a.words : a.words + k * a_step;
        product.a_step = a_step;
        product.a_stride = a.stride;
        product.row_offsets = reading == Reading::kTiles ? row_offsets : nullptr;
        product.quantizations = a.quantizations;
        if (a.quantizations != nullptr) product.column_sums = packed_->column_sums() + column;
        float* const sums =
            sum_floats() == 0 ? nullptr : scratch + b_floats() + column - block.column;
        continue_sum(product, k == 0, k + depth == words_, sums, blocking_.columns);
        if (packed_ != nullptr) {
          read_packed(product, block, k, column);
        } else {
          read_plain(product, block, k, column, scratch);
        }
        multiply(product);
      }
    }
  }

  /// How many values the stretch from word `k` on has.
  [[nodiscard]] std::int64_t values_from(std::int64_t k) const {
    return std::min(depth_ * per_word(p_.precision), p_.k - k * per_word(p_.precision));
  }

  void pack_tiles(const Block& block, std::int64_t k, float* scratch,
                  std::int64_t* row_offsets) const {
    const ConstPointer first = p_.a.at(block.batch, block.row, k * per_word(p_.precision));
    products_.pack_tiles({first, values_from(k), p_.a.column_stride, block.rows, 1},
                         scratch + b_floats() + sum_floats());
    const std::int64_t depth = std::min(depth_, words_ - k);
    for (std::int64_t row = 0; row < block.rows; ++row) {
      row_offsets[row] = row / kTileRows * kTileRows * depth + row % kTileRows;
    }
  }

  /// The word and the column at which the panel after this one starts. It may be past the last.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> next_panel(const Block& block, std::int64_t k,
                                                                 std::int64_t column) const {
    column += routines_.panel_width;
    if (column < block.column + block.columns) return {k, column};
    return k + depth_ < words_ ? std::pair(k + depth_, block.column)
                               : std::pair(std::int64_t{0}, column);
  }

  void read_packed(PanelProduct& product, const Block& block, std::int64_t k,
                   std::int64_t column) const {
    product.b = packed_->at(k, column);
    product.b_stride = packed_->stride(column);
    if (block.rows <= kMostFloatRows) {
      // The weights stream past once, and a whole panel ahead may be another thread's.
      product.upcoming = product.b + std::min(kStreamAhead, packed_->end() - product.b);
      product.upcoming_count = product.depth * product.b_stride;
      return;
    }
    const auto [next_k, next_column] = next_panel(block, k, column);
    if (next_column >= p_.n) return;
    product.upcoming = packed_->at(next_k, next_column);
    product.upcoming_count = std::min(depth_, words_ - next_k) * packed_->stride(next_column);
  }

  [[nodiscard]] Slab slab_at(const Block& block, std::int64_t k, std::int64_t column) const {
    const Matrix& b = *plain_;
    return {b.at(block.batch, k * per_word(p_.precision), column), values_from(k), b.row_stride,
            std::min(routines_.panel_width, p_.n - column), b.column_stride};
  }

  void read_plain(PanelProduct& product, const Block& block, std::int64_t k, std::int64_t column,
                  float* scratch) const {
    const Slab slab = slab_at(block, k, column);
    const bool suits = block.rows <= kFewRows || slab.depth_stride <= routines_.panel_width;
    if (p_.precision == Precision::kFloat32 && suits && slab.width_stride == 1 &&
        slab.width % routines_.lanes == 0) {
      product.b = slab.data.as();
      product.b_stride = slab.depth_stride;
      return;
    }
    products_.pack_panel(slab, scratch);
    product.b = scratch;
    product.b_stride = round_up(slab.width, routines_.lanes);
    const auto [next_k, next_column] = next_panel(block, k, column);
    if (next_column < p_.n) product.scattered = runs_of(slab_at(block, next_k, next_column));
  }

  static Runs runs_of(const Slab& slab) {
    const std::int64_t size = bytes_each(slab.data.type);
    const char* const data = slab.data.as<char>();
    if (slab.width_stride == 1)
      return {data, slab.depth, slab.width * size, slab.depth_stride * size};
    if (slab.depth_stride == 1)
      return {data, slab.width, slab.depth * size, slab.width_stride * size};
    return {};
  }

  const Machine& machine_;
  const Routines& routines_;
  ProductRoutines products_;
  const Matmul& p_;
  const Matrix* plain_;
  const PackedMatrix* packed_;
  Reading reading_;
  int workers_;
  std::int64_t words_;
  std::int64_t depth_;
  Blocking blocking_;
};

void multiply_by_dots(const Machine& machine, const Matmul& p, const Matrix& b) {
  const Blocking blocking{p.n < kFewRows ? 4 * kFewRows : kFewRows, kTaskColumns};
  machine.run(blocking.count(p), workers_for(machine, p), 0, [&](std::int64_t task, Worker&) {
    const Block block = blocking.block(p, task);
    PanelProduct product = product_of(p, block, block.column);
    product.a = p.a.at(block.batch, block.row, 0).as();
    product.a_stride = p.a.row_stride;
    product.depth = p.k;
    product.b = b.at(block.batch, 0, block.column).as();
    product.b_stride = b.column_stride;
    machine.routines().multiply_by_dots(product);
  });
}

bool is_empty(const Matmul& p) { return p.batch == 0 || p.m == 0 || p.n == 0; }

}  // namespace

void matmul(const Machine& machine, const Matmul& problem, const Matrix& b) {
  if (is_empty(problem)) return;
  const bool has_plain_sums =
      problem.precision == Precision::kFloat32 && problem.a.column_stride == 1 && b.row_stride == 1;
  const bool is_thin = problem.m <= kFewRows || problem.n <= 4;
  if (has_plain_sums && is_thin && problem.k >= 2 * machine.routines().lanes) {
    multiply_by_dots(machine, problem, b);
  } else if (problem.batch == 1 && problem.m >= kManyRows && has_short_sums(problem) &&
             problem.a.column_stride == 1) {
    matmul(machine, problem, PackedMatrix(machine, b, problem.k, problem.n, problem.precision));
  } else {
    BlockedProduct(machine, problem, &b, nullptr).run();
  }
}

void matmul(const Machine& machine, const Matmul& problem, const PackedMatrix& b) {
  if (!is_empty(problem)) BlockedProduct(machine, problem, nullptr, &b).run();
}

void apply_epilogue(const Machine& machine, ConstPointer sums, Pointer c, std::int64_t m,
                    std::int64_t n, const Epilogue& epilogue) {
  const Matmul p{.m = m, .n = n, .c = c, .c_row_stride = n, .epilogue = epilogue};
  if (is_empty(p)) return;
  const Blocking blocking{divide_up(kBlockFloats / 32, n), n};
  const std::int64_t width = machine.routines().panel_width;
  machine.run(blocking.count(p), workers_for(machine, p), 0, [&](std::int64_t task, Worker&) {
    const Block block = blocking.block(p, task);
    for (std::int64_t column = 0; column < n; column += width) {
      PanelProduct product = product_of(p, block, column);
      product.columns = std::min(product.columns, width);
      machine.routines().finish(product, sums + (block.row * n + column), n);
    }
  });
}

}  // namespace opbridge::cpu
