#include "graph/offload/native/matmul.h"

#include <algorithm>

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
  return machine.workers_for(static_cast<double>(p.batch * p.n) * static_cast<double>(p.k + 8) *
                             static_cast<double>(p.m + 2));
}

/// Those go at the speed of the writes to c, which like to stay within a few pages.
bool has_short_sums(const Matmul& p) { return p.k * p.n <= kBlockFloats / 2; }

/// The whole of one panel of a block, but for `b`.
PanelProduct product_of(const Matmul& p, const Block& block, std::int64_t column) {
  return {.rows = block.rows,
          .columns = block.column + block.columns - column,
          .a = p.a.data + block.batch * p.a.batch_stride + block.row * p.a.row_stride,
          .a_step = p.a.column_stride,
          .depth = p.k,
          .a_stride = p.a.row_stride,
          .c = p.c + block.batch * p.c_batch_stride + block.row * p.c_row_stride + column,
          .c_stride = p.c_row_stride,
          .epilogue = moved(p.epilogue, block.batch * p.m + block.row, column)};
}

/// Exactly one of `plain` and `packed` is given.
class BlockedProduct {
 public:
  BlockedProduct(const Machine& machine, const Matmul& problem, const Matrix* plain,
                 const PackedMatrix* packed)
      : machine_(machine),
        routines_(machine.routines()),
        p_(problem),
        plain_(plain),
        packed_(packed),
        packs_a_(p_.a.row_stride == 1 && p_.a.column_stride > kLineFloats && p_.m > 1 &&
                 p_.n > routines_.panel_width),
        workers_(workers_for(machine, p_)),
        depth_(even_block(p_.k, packs_a_ ? 256 : routines_.panel_depth, kLineFloats)),
        blocking_(choose_blocking()) {}

  void run() const {
    const std::int64_t a_floats = packs_a_ ? blocking_.rows * depth_ : 0;
    machine_.run(blocking_.count(p_), workers_, b_floats() + a_floats,
                 [this](std::int64_t task, Worker& worker) {
                   compute(blocking_.block(p_, task), worker.scratch);
                 });
  }

 private:
  [[nodiscard]] std::int64_t b_floats() const {
    return plain_ != nullptr ? depth_ * routines_.panel_width : 0;
  }

  /// Threads divide the longer side, so that each reads only its part of the larger operand.
  [[nodiscard]] Blocking choose_blocking() const {
    const std::int64_t sharers = divide_up(workers_, p_.batch);
    const std::int64_t widest = packs_a_ || p_.k >= kLongSum ? kWideTaskColumns : kTaskColumns;
    const std::int64_t tallest = packed_ != nullptr && has_short_sums(p_) ? 48 : kMostRows;
    std::int64_t down = divide_up(p_.m, std::min(kBlockFloats / depth_, tallest));
    std::int64_t across = divide_up(p_.n, widest);
    if (p_.m >= p_.n || divide_up(p_.n, kTaskColumns) < 2 * sharers) {
      down = round_up(down, sharers);
    } else {
      across = round_up(across, sharers);
    }
    return {round_up(divide_up(p_.m, down), kTileRows),
            round_up(divide_up(p_.n, across), kTaskColumns)};
  }

  void compute(const Block& block, float* scratch) const {
    std::int64_t row_offsets[kMostRows];
    float* const a_copy = scratch + b_floats();
    const std::int64_t end = block.column + block.columns;
    for (std::int64_t k = 0; k == 0 || k < p_.k; k += depth_) {
      const std::int64_t depth = std::min(depth_, p_.k - k);
      if (packs_a_) {
        const float* a = product_of(p_, block, block.column).a + k * p_.a.column_stride;
        routines_.pack_tiles({a, depth, p_.a.column_stride, block.rows, 1}, a_copy);
        for (std::int64_t row = 0; row < block.rows; ++row) {
          row_offsets[row] = row / kTileRows * kTileRows * depth + row % kTileRows;
        }
      }
      for (std::int64_t column = block.column; column < end; column += routines_.panel_width) {
        PanelProduct product = product_of(p_, block, column);
        product.columns = std::min(product.columns, routines_.panel_width);
        product.depth = depth;
        product.a += k * product.a_step;
        if (packs_a_) {
          product.a = a_copy;
          product.a_step = kTileRows;
          product.row_offsets = row_offsets;
        }
        continue_sum(product, k == 0, k + depth == p_.k);
        if (packed_ != nullptr) {
          read_packed(product, block, k, column);
        } else {
          read_plain(product, block, k, column, scratch);
        }
        routines_.multiply(product);
      }
    }
  }

  void read_packed(PanelProduct& product, const Block& block, std::int64_t k,
                   std::int64_t column) const {
    product.b = packed_->at(k, column);
    product.b_stride = packed_->stride(column);
    column += routines_.panel_width;
    if (column >= block.column + block.columns) {
      k += product.depth;
      if (k < p_.k) {
        column = block.column;
      } else {
        k = 0;
      }
    }
    if (column >= p_.n) return;
    product.upcoming = packed_->at(k, column);
    product.upcoming_count = std::min(depth_, p_.k - k) * packed_->stride(column);
  }

  void read_plain(PanelProduct& product, const Block& block, std::int64_t k, std::int64_t column,
                  float* scratch) const {
    const Matrix& b = *plain_;
    product.b = b.data + block.batch * b.batch_stride + k * b.row_stride + column * b.column_stride;
    product.b_stride = b.row_stride;
    const bool suits = block.rows <= kFewRows || b.row_stride <= routines_.panel_width;
    if (suits && b.column_stride == 1 && product.columns % routines_.lanes == 0) return;
    routines_.pack_panel({product.b, product.depth, b.row_stride, product.columns, b.column_stride},
                         scratch);
    product.b = scratch;
    product.b_stride = round_up(product.columns, routines_.lanes);
    product.scattered = next_panel(block, k, column);
  }

  [[nodiscard]] Runs next_panel(const Block& block, std::int64_t k, std::int64_t column) const {
    const Matrix& b = *plain_;
    column += routines_.panel_width;
    if (column >= block.column + block.columns) {
      k = k + depth_ < p_.k ? k + depth_ : 0;
      if (k > 0) column = block.column;
    }
    if (column >= p_.n) return {};
    const float* data =
        b.data + block.batch * b.batch_stride + k * b.row_stride + column * b.column_stride;
    const std::int64_t depth = std::min(depth_, p_.k - k);
    const std::int64_t width = std::min(routines_.panel_width, p_.n - column);
    if (b.column_stride == 1) return {data, depth, width, b.row_stride};
    return b.row_stride == 1 ? Runs{data, width, depth, b.column_stride} : Runs{};
  }

  const Machine& machine_;
  const Routines& routines_;
  const Matmul& p_;
  const Matrix* plain_;
  const PackedMatrix* packed_;
  bool packs_a_;
  int workers_;
  std::int64_t depth_;
  Blocking blocking_;
};

void multiply_by_dots(const Machine& machine, const Matmul& p, const Matrix& b) {
  const Blocking blocking{p.n < kFewRows ? 4 * kFewRows : kFewRows, kTaskColumns};
  machine.run(blocking.count(p), workers_for(machine, p), 0, [&](std::int64_t task, Worker&) {
    const Block block = blocking.block(p, task);
    PanelProduct product = product_of(p, block, block.column);
    product.b = b.data + block.batch * b.batch_stride + block.column * b.column_stride;
    product.b_stride = b.column_stride;
    machine.routines().multiply_by_dots(product);
  });
}

bool is_empty(const Matmul& p) { return p.batch == 0 || p.m == 0 || p.n == 0; }

}  // namespace

PackedMatrix::PackedMatrix(const Machine& machine, const Matrix& b, std::int64_t k, std::int64_t n)
    : k_(k),
      padded_n_(round_up(n, machine.routines().lanes)),
      panel_width_(machine.routines().panel_width),
      memory_(machine.host().allocate(k * padded_n_ * sizeof(float), kCpu)) {
  const int workers = machine.workers_for(16.0 * static_cast<double>(k * n));
  machine.run(divide_up(n, panel_width_), workers, 0, [&](std::int64_t panel, Worker&) {
    const std::int64_t column = panel * panel_width_;
    machine.routines().pack_panel({b.data + column * b.column_stride, k, b.row_stride,
                                   std::min(panel_width_, n - column), b.column_stride},
                                  static_cast<float*>(memory_.data) + column * k);
  });
}

void matmul(const Machine& machine, const Matmul& problem, const Matrix& b) {
  if (is_empty(problem)) return;
  const bool sums_are_contiguous = problem.a.column_stride == 1 && b.row_stride == 1;
  const bool is_thin = problem.m <= kFewRows || problem.n <= 4;
  if (sums_are_contiguous && is_thin && problem.k >= 2 * machine.routines().lanes) {
    multiply_by_dots(machine, problem, b);
  } else if (problem.batch == 1 && problem.m >= kManyRows && has_short_sums(problem) &&
             problem.a.column_stride == 1) {
    matmul(machine, problem, PackedMatrix(machine, b, problem.k, problem.n));
  } else {
    BlockedProduct(machine, problem, &b, nullptr).run();
  }
}

void matmul(const Machine& machine, const Matmul& problem, const PackedMatrix& b) {
  if (!is_empty(problem)) BlockedProduct(machine, problem, nullptr, &b).run();
}

void apply_epilogue(const Machine& machine, float* c, std::int64_t m, std::int64_t n,
                    const Epilogue& epilogue) {
  const Matmul p{.m = m, .n = n, .c = c, .c_row_stride = n, .epilogue = epilogue};
  if (is_empty(p)) return;
  const Blocking blocking{divide_up(kBlockFloats / 32, n), n};
  machine.run(blocking.count(p), workers_for(machine, p), 0, [&](std::int64_t task, Worker&) {
    machine.routines().finish(product_of(p, blocking.block(p, task), 0));
  });
}

}  // namespace opbridge::cpu
