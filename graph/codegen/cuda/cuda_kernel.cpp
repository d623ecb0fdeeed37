// Loads and stores move whole items, and between them the terms are scalar code for each lane.
// The index along axis 2 is `i2`. cuda_tiling.h says which thread does what.
#include "graph/codegen/cuda/cuda_kernel.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "cuda_preamble_text.h"
#include "graph/codegen/cpu/cpu_terms.h"
#include "graph/codegen/cuda/nvrtc.h"
#include "graph/ir/match.h"
#include "kernels/base/digest.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Kind = Fused::Term::Kind;
using Variation = Sweeps::Variation;

/// A short row stays in registers from one sweep to the next, if each thread has no more items.
constexpr std::int64_t kMostHeldItems = 8;

std::string real_literal(double value) {
  if (std::isfinite(value)) return literal(value);
  return concat("real_from_bits(", literal(std::bit_cast<std::int64_t>(value)), ")");
}

std::string converter(DType dtype) {
  return dtype == DType::kBool ? "truth" : concat("cast<", CpuTerms::memory_type(dtype), ">");
}

const char* fold_of(const Fused::Term& term) {
  const Gathering gathering = term.row->gathering;
  return gathering == Gathering::kSum   ? "kSum"
         : gathering == Gathering::kMax ? "kMax"
         : gathering == Gathering::kMin ? "kMin"
                                        : "kProduct";
}

class CudaWriter {
 public:
  CudaWriter(const Fused& fused, std::vector<DType> tensors)
      : fused_(arrange_loops(fused)),
        sweeps_(fused_),
        tensors_(std::move(tensors)),
        tiling_(fused_, sweeps_, tensors_),
        has_rows_(std::ranges::count(fused_.reduced, true) != 0) {}

  CudaKernel run() {
    has_rows_ ? write_rows_kernel() : write_items_kernel();
    std::vector<std::string> parameters;
    for (const DType dtype : tensors_) {
      parameters.push_back(concat(CpuTerms::memory_type(dtype), "* p", parameters.size()));
    }
    for (std::size_t at = 0; at < sizes_.size(); ++at) parameters.push_back(concat("long n", at));
    if (tiling_.can_split) parameters.emplace_back("double* partial, long shares, long phase");
    const std::string bounds =
        concat("__launch_bounds__(", tiling_.threads_x * tiling_.threads_y, ") ");
    const std::string rest = concat("(", join(parameters), ") {\n", out_.str(), "}\n");
    const std::string head = "namespace fused {\nextern \"C\" __global__ void " + bounds;
    const std::string symbol =
        "fused_" + digest_of(concat(join(kCudaOptions), cuda_preamble(), head, rest));
    return {symbol, concat(head, symbol, rest, "}\n"), sizes_, tiling_};
  }

 private:
  /// The terms that a block of code has named.
  using Scope = std::set<std::size_t>;

  template <class... Parts>
  void line(const Parts&... parts) {
    (out_ << ... << parts) << '\n';
  }

  std::string size(const Size& size) { return size_text(size, sizes_); }

  std::string address(const Fused::Access& access) { return address_text(access, sizes_); }

  /// The address, the stride and the number of an item's elements.
  std::string item_at(const Fused::Access& access) {
    return concat(address(access), ", ", size(access.strides.back()), ", count");
  }

  [[nodiscard]] std::string pack_type(const Fused::Access& access) const {
    return concat("Pack<", CpuTerms::memory_type(tensors_[access.tensor]), ", ", tiling_.width,
                  ">");
  }

  /// Turns `number` into the indices along the kept axes or the reduced ones.
  void write_indices(const char* number, bool reduced) {
    const Size& total = reduced ? tiling_.row_items : tiling_.rows;
    const bool is_small = total.constant().value_or(INT64_MAX) <= INT32_MAX;
    const char* type = is_small ? "unsigned" : "unsigned long";
    const auto outermost = static_cast<std::size_t>(std::ranges::find(fused_.reduced, reduced) -
                                                    fused_.reduced.begin());
    line(type, " rest = ", number, ";");
    for (std::size_t axis = fused_.domain.size(); axis-- > outermost;) {
      if (fused_.reduced[axis] != reduced) continue;
      const std::string count = concat("static_cast<", type, ">(", size(tiling_.counts[axis]), ")");
      const std::int64_t step = axis + 1 == fused_.domain.size() ? tiling_.width : 1;
      line("const long i", axis, " = ", step, "L * (rest", axis == outermost ? "" : " % " + count,
           ");");
      if (axis != outermost) line("rest /= ", count, ";");
    }
  }

  void write_count() {
    const Size& extent = fused_.domain.back();
    if (tiling_.counts.back() * tiling_.width == extent) {
      return line("const int count = ", tiling_.width, ";");
    }
    line("const int count = minimum(", size(extent), " - i", fused_.domain.size() - 1, ", ",
         literal(tiling_.width), ");");
  }

  /// Names the term in the current block.
  std::string need(std::size_t at, Scope& scope) {
    if (sweeps_.variations[at] == Variation::kByRow) return concat("r", at);
    if (scope.insert(at).second) {
      const std::string value = value_of(at, scope);
      line("const auto t", at, " = ", value, ";");
    }
    return concat("t", at);
  }

  std::string value_of(std::size_t at, Scope& scope) {
    const Fused::Term& term = fused_.terms[at];
    if (term.kind == Kind::kReduce) return concat("a", at);
    std::vector<std::string> inputs;
    for (const std::size_t input : term.inputs) inputs.push_back(need(input, scope));
    switch (term.kind) {
      case Kind::kInteger:
        return size(term.size);
      case Kind::kReal:
        return real_literal(term.real);
      case Kind::kCast:
        return concat(converter(term.dtype), "(", inputs[0], ")");
      case Kind::kFormula:
        return concat(converter(term.dtype), "(",
                      formula_text(*term.row, inputs, converter(term.compute)), ")");
      case Kind::kDot:
        return concat("dot<", term.size, ">(", address(term.accesses[0]), ", ", size(term.steps[0]),
                      ", ", address(term.accesses[1]), ", ", size(term.steps[1]), ")");
      default:
        if (!is_item_load(at)) return concat("widen(*(", address(term.accesses[0]), "))");
        return concat("widen(l", at, held_steps_ == 0 ? "" : "[step]", ".at[lane])");
    }
  }

  [[nodiscard]] bool is_item_load(std::size_t at) const {
    return fused_.terms[at].kind == Kind::kLoad && sweeps_.variations[at] == Variation::kByElement;
  }

  [[nodiscard]] std::vector<std::size_t> item_loads() const {
    std::vector<std::size_t> loads;
    for (std::size_t at = 0; at < fused_.terms.size(); ++at) {
      if (is_item_load(at)) loads.push_back(at);
    }
    return loads;
  }

  std::string loaded(std::size_t at) {
    return concat("load<", tiling_.width, ">(", item_at(fused_.terms[at].accesses[0]), ");");
  }

  /// One item's part in a sweep. The compiler drops the loads that this sweep does not need.
  void write_item(int sweep) {
    write_count();
    for (const std::size_t at : item_loads()) {
      if (held_steps_ == 0) line("const auto l", at, " = ", loaded(at));
    }
    const std::vector<const Fused::Store*> stores = sweep + 1 == sweeps_.count
                                                        ? sweeps_.stores(fused_, true)
                                                        : std::vector<const Fused::Store*>();
    for (const Fused::Store* store : stores)
      line(pack_type(store->access), " s", store->access.tensor, ";");
    line("#pragma unroll\nfor (int lane = 0; lane < ", tiling_.width, "; ++lane) {");
    Scope scope;
    for (const std::size_t at : sweeps_.reductions(fused_, sweep)) {
      const std::string value = need(fused_.terms[at].inputs[0], scope);
      line("if (lane < count) a", at, " = fold<", fold_of(fused_.terms[at]), ">(a", at, ", ", value,
           ");");
    }
    for (const Fused::Store* store : stores) {
      const std::string value = need(store->term, scope);
      line("put(s", store->access.tensor, ".at[lane], ", value, ");");
    }
    line("}");
    for (const Fused::Store* store : stores) {
      line("store(", item_at(store->access), ", s", store->access.tensor, ");");
    }
  }

  void write_items_kernel() {
    line("const long item = blockIdx.x * ", literal(tiling_.threads_x), " + threadIdx.x;");
    line("if (item >= ", size(tiling_.rows), ") return;");
    write_indices("item", false);
    write_item(0);
  }

  /// Over the items of the row that fall to this thread.
  template <class Write>
  void write_item_loop(const Write& write) {
    const std::string team = literal(tiling_.team());
    const std::string end = size(tiling_.row_items);
    if (held_steps_ != 0) {
      line("#pragma unroll\nfor (int step = 0; step < ", held_steps_, "; ++step) {");
      line("const long item = step * ", team, " + member;\nif (!exists || item >= ", end,
           ") continue;");
    } else {
      line("#pragma unroll 4\nfor (long item = blockIdx.y * ", team, " + member; exists && item < ",
           end, "; item += gridDim.y * ", team, ") {");
    }
    write_indices("item", true);
    write();
    line("}");
  }

  void hold_short_rows() {
    const std::vector<std::size_t> loads = item_loads();
    if (tiling_.can_split || sweeps_.count == 1) return;
    const std::int64_t steps =
        (*tiling_.row_items.constant() + tiling_.team() - 1) / tiling_.team();
    if (loads.empty() || steps * std::ssize(loads) > kMostHeldItems) return;
    held_steps_ = steps;
    for (const std::size_t at : loads) {
      line(pack_type(fused_.terms[at].accesses[0]), " l", at, "[", steps, "];");
    }
    write_item_loop([&] {
      write_count();
      for (const std::size_t at : loads) line("l", at, "[step] = ", loaded(at));
    });
  }

  /// The values of rows that `level` sweeps make known.
  void write_row_values(int level) {
    for (std::size_t at = 0; at < fused_.terms.size(); ++at) {
      if (sweeps_.variations[at] != Variation::kByRow || sweeps_.levels[at] != level) continue;
      const std::string value = value_of(at, row_scope_);
      line("const auto r", at, " = ", value, ";");
    }
  }

  /// Where a share of this row leaves its result for a reduction.
  std::string partial(std::size_t at, const char* share) {
    const auto earlier =
        std::ranges::count(std::span(fused_.terms).first(at), Kind::kReduce, &Fused::Term::kind);
    return concat("*reinterpret_cast<decltype(a", at, ")*>(partial + (", earlier, " * ",
                  size(tiling_.rows), " + row) * shares + ", share, ")");
  }

  static std::string identity(const Fused::Term& term) {
    const Gathering gathering = term.row->gathering;
    if (!is_inexact(term.dtype) || gathering == Gathering::kSum ||
        gathering == Gathering::kProduct) {
      return identity_of(term);
    }
    return real_literal(gathering == Gathering::kMax ? -HUGE_VAL : HUGE_VAL);
  }

  void write_sweep(int sweep) {
    const std::vector<std::size_t> reductions = sweeps_.reductions(fused_, sweep);
    const bool has_phases = tiling_.can_split && !reductions.empty();
    for (const std::size_t at : reductions) {
      line("auto a", at, " = ", converter(fused_.terms[at].dtype), "(", identity(fused_.terms[at]),
           ");");
    }
    if (has_phases) {
      line("if (phase > ", sweep,
           ") for (long share = member; share < shares; share += ", tiling_.team(), ") {");
      for (const std::size_t at : reductions) {
        line("a", at, " = fold<", fold_of(fused_.terms[at]), ">(a", at, ", ", partial(at, "share"),
             ");");
      }
      line("} else");
    }
    line("{");
    write_item_loop([&] { write_item(sweep); });
    line("}");
    for (const std::size_t at : reductions) {
      line("a", at, " = total_along_", tiling_.teams_along_x ? "x<" : "y<",
           fold_of(fused_.terms[at]), ", ", tiling_.threads_x, ", ", tiling_.threads_y, ">(a", at,
           ");");
    }
    if (!has_phases) return;
    line("if (shares > 1 && phase == ", sweep, ") {");
    for (const std::size_t at : reductions) {
      line("if (exists && member == 0) ", partial(at, "blockIdx.y"), " = a", at, ";");
    }
    line("return;\n}");
  }

  void write_rows_kernel() {
    line("const long member = threadIdx.", tiling_.teams_along_x ? "x;" : "y;");
    line("const long wanted = blockIdx.x * ", literal(tiling_.rows_per_block()), " + threadIdx.",
         tiling_.teams_along_x ? "y;" : "x;");
    // A team past the last row still has to meet the others at each barrier.
    line("const bool exists = wanted < ", size(tiling_.rows),
         ";\nconst long row = exists ? wanted : 0;");
    write_indices("row", false);
    hold_short_rows();
    for (int sweep = 0; sweep < sweeps_.count; ++sweep) {
      write_row_values(sweep);
      write_sweep(sweep);
    }
    write_row_values(sweeps_.count);
    line("if (!exists || member != 0 || blockIdx.y != 0) return;");
    for (const Fused::Store* store : sweeps_.stores(fused_, false)) {
      const std::string value = need(store->term, row_scope_);
      line("put(*(", address(store->access), "), ", value, ");");
    }
  }

  Fused fused_;
  Sweeps sweeps_;
  std::vector<DType> tensors_;
  CudaTiling tiling_;
  bool has_rows_;
  /// If not 0, how many items of each load a thread keeps in registers.
  std::int64_t held_steps_ = 0;
  Scope row_scope_;
  Sizes sizes_;
  std::ostringstream out_;
};

}  // namespace

std::string_view cuda_preamble() { return kCudaPreambleText; }

CudaKernel generate_cuda_kernel(const Graph& graph, const Node& node) {
  return CudaWriter(std::get<Fused>(node.work), tensor_dtypes(graph, node)).run();
}

}  // namespace opbridge
