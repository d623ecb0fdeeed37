// The loops of a CUDA kernel. Loads and stores move whole items, and between them the terms are
// scalar code for each lane. cuda_tiling.h says which thread does what.
#include "graph/codegen/cuda/cuda_kernel.h"

#include <algorithm>
#include <utility>

#include "cuda_preamble_text.h"
#include "graph/codegen/cuda/cuda_terms.h"
#include "graph/codegen/cuda/nvrtc.h"
#include "kernels/base/digest.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// A short row stays in registers from one sweep to the next, if each thread has no more items.
constexpr std::int64_t kMostHeldItems = 8;

class CudaWriter {
 public:
  CudaWriter(const Fused& fused, std::vector<DType> tensors)
      : fused_(arrange_loops(fused)),
        sweeps_(fused_),
        tensors_(std::move(tensors)),
        tiling_(fused_, sweeps_, tensors_),
        terms_(fused_, sweeps_, tiling_.width, sizes_, code_) {}

  CudaKernel run() {
    fused_.has_rows() ? write_rows_kernel() : write_items_kernel();
    std::vector<std::string> parameters;
    for (const DType dtype : tensors_)
      parameters.push_back(concat(memory_type(dtype), "* p", parameters.size()));
    for (std::size_t at = 0; at < sizes_.arguments().size(); ++at)
      parameters.push_back(concat("long n", at));
    if (tiling_.can_split) parameters.emplace_back("double* partial, long shares, long phase");
    const std::string rest = concat("(", join(parameters), ") {\n", code_.take(), "}\n");
    const std::string head = concat(
        "namespace fused {\nextern \"C\" __global__ void __launch_bounds__(", most_threads(), ") ");
    const std::string symbol =
        "fused_" + digest_of(concat(join(kCudaOptions), cuda_preamble(), head, rest));
    return {symbol, concat(head, symbol, rest, "}\n"), sizes_.arguments(), tiling_};
  }

 private:
  using Scope = CudaTerms::Scope;
  using Stores = std::vector<const Fused::Store*>;

  [[nodiscard]] std::int64_t most_threads() const {
    const auto& block = tiling_.fixed_block;
    return block ? block->team * block->teams : CudaTiling::kMostThreads;
  }

  [[nodiscard]] std::string pack_type(const Fused::Access& access) const {
    return concat("Pack<", memory_type(tensors_[access.tensor]), ", ", tiling_.width, ">");
  }

  /// Turns `number` into the positions along the kept axes or the reduced ones.
  void write_indices(const char* number, bool reduced) {
    const Size& total = reduced ? tiling_.row_items : tiling_.rows;
    const bool is_small = total.constant().value_or(INT64_MAX) <= INT32_MAX;
    const char* type = is_small ? "unsigned" : "unsigned long";
    const auto outermost = static_cast<std::size_t>(std::ranges::find(fused_.reduced, reduced) -
                                                    fused_.reduced.begin());
    code_.line(type, " rest = ", number, ";");
    for (std::size_t axis = fused_.domain.size(); axis-- > outermost;) {
      if (fused_.reduced[axis] != reduced) continue;
      const std::string count =
          concat("static_cast<", type, ">(", sizes_.size(tiling_.counts[axis]), ")");
      const std::int64_t step = axis + 1 == fused_.domain.size() ? tiling_.width : 1;
      code_.line("const long i", axis, " = ", step, "L * (rest",
                 axis == outermost ? "" : " % " + count, ");");
      if (axis != outermost) code_.line("rest /= ", count, ";");
    }
  }

  void write_count() {
    const Size& extent = fused_.domain.back();
    if (tiling_.counts.back() * tiling_.width == extent)
      return code_.line("const int count = ", tiling_.width, ";");
    code_.line("const int count = minimum(", sizes_.size(extent), " - i", fused_.domain.size() - 1,
               ", ", literal(tiling_.width), ");");
  }

  /// One element's part in a sweep. A lane past the end repeats the last that exists.
  void write_lane(int sweep, const Stores& stores, Scope scope) {
    const std::string at = concat("i", fused_.domain.size() - 1);
    code_.line("const long at = ", at, " + (lane < count ? lane : count - 1);\nconst long ", at,
               " = at;");
    for (const TermId id : sweeps_.reductions(fused_, sweep)) {
      const std::string value = terms_.need(fused_.terms[id].inputs[0], scope);
      code_.line("if (lane < count) a", id, " = fold<", name_of(fused_.terms[id].reduction), ">(a",
                 id, ", ", value, ");");
    }
    for (const Fused::Store* store : stores) {
      const std::string value = terms_.need(store->term, scope);
      if (store->block_stride) {
        code_.line("sums", store->access.tensor, "[step].at[lane] += ", value, ";");
      } else if (sweeps_.is_strided(store->access.index)) {
        code_.line("put(s", store->access.tensor, ".at[lane], ", value, ");");
      } else {
        const std::string place = terms_.address(store->access, scope);
        code_.line("if (lane < count) put(*(", place, "), ", value, ");");
      }
    }
  }

  /// One item's part in a sweep. The compiler drops the loads that this sweep does not need.
  void write_item(int sweep) {
    write_count();
    Scope scope;
    for (const TermId at : terms_.holds_items ? std::vector<TermId>() : terms_.item_loads) {
      const std::string item = terms_.load_item(at, scope);
      code_.line("const auto l", at, " = ", item, ";");
    }
    const Stores stores = sweep + 1 == sweeps_.count ? sweeps_.stores(fused_, true) : Stores();
    std::vector<std::string> writes;
    for (const Fused::Store* store : stores) {
      if (store->block_stride || !sweeps_.is_strided(store->access.index)) continue;
      writes.push_back(concat("store(", terms_.item_at(store->access, scope), ", s",
                              store->access.tensor, ");"));
      code_.line(pack_type(store->access), " s", store->access.tensor, ";");
    }
    code_.line("#pragma unroll\nfor (int lane = 0; lane < ", tiling_.width, "; ++lane) {");
    write_lane(sweep, stores, scope);
    code_.line("}\n", join(writes, "\n"));
  }

  void write_items_kernel() {
    code_.line("const long item = blockIdx.x * ", literal(most_threads()), " + threadIdx.x;");
    code_.line("if (item >= ", sizes_.size(tiling_.rows), ") return;");
    write_indices("item", false);
    write_item(0);
  }

  /// Over the items of the row that fall to this thread.
  template <class Write>
  void write_item_loop(const Write& write) {
    const std::string end = sizes_.size(tiling_.row_items);
    if (terms_.holds_items || fused_.rows_per_block != 0) {
      code_.line("#pragma unroll\nfor (int step = 0; step < ", tiling_.most_steps(), "; ++step) {");
      code_.line("const long item = step * team + member;\nif (!exists || item >= ", end,
                 ") continue;");
    } else {
      code_.line("#pragma unroll 4\nfor (long item = blockIdx.y * team + member; exists && item < ",
                 end, "; item += gridDim.y * team) {");
    }
    write_indices("item", true);
    write();
    code_.line("}");
  }

  void hold_short_rows() {
    const std::vector<TermId>& loads = terms_.item_loads;
    if (tiling_.can_split || sweeps_.count == 1 || loads.empty() ||
        tiling_.most_steps() * std::ssize(loads) > kMostHeldItems) {
      return;
    }
    terms_.holds_items = true;
    for (const TermId at : loads) {
      code_.line(pack_type(fused_.terms[at].accesses[0]), " l", at, "[", tiling_.most_steps(),
                 "];");
    }
    write_item_loop([&] {
      write_count();
      Scope scope;
      for (const TermId at : loads) {
        const std::string item = terms_.load_item(at, scope);
        code_.line("l", at, "[step] = ", item, ";");
      }
    });
  }

  /// The values of rows that `level` sweeps make known.
  void write_row_values(int level) {
    for (TermId at = 0; at < fused_.terms.size(); ++at) {
      if (sweeps_.variations[at] != Sweeps::Variation::kByRow || sweeps_.levels[at] != level)
        continue;
      const std::string value = terms_.compute(at, row_scope_);
      code_.line("const auto r", at, " = ", value, ";");
    }
  }

  /// Where a share of this row leaves its result for a reduction.
  std::string partial(TermId at, const char* share) {
    const auto earlier = std::ranges::count(std::span(fused_.terms).first(at),
                                            Fused::Term::Kind::kReduce, &Fused::Term::kind);
    return concat("*reinterpret_cast<decltype(a", at, ")*>(partial + (", earlier, " * ",
                  sizes_.size(tiling_.rows), " + row) * shares + ", share, ")");
  }

  void write_sweep(int sweep) {
    const std::vector<TermId> reductions = sweeps_.reductions(fused_, sweep);
    const bool has_phases = tiling_.can_split && !reductions.empty();
    const auto fold = [&](TermId at) { return name_of(fused_.terms[at].reduction); };
    for (const TermId at : reductions) {
      code_.line("auto a", at, " = ", CudaTerms::converter(fused_.terms[at].dtype), "(",
                 identity_of(fused_.terms[at], CudaTerms::real), ");");
    }
    if (has_phases) {
      code_.line("if (phase > ", sweep,
                 ") for (long share = member; share < shares; share += team) {");
      for (const TermId at : reductions)
        code_.line("a", at, " = fold<", fold(at), ">(a", at, ", ", partial(at, "share"), ");");
      code_.line("} else");
    }
    code_.line("{");
    write_item_loop([&] { write_item(sweep); });
    code_.line("}");
    for (const TermId at : reductions) {
      code_.line("a", at, " = total_along_", tiling_.teams_along_x ? "x<" : "y<", fold(at), ", ",
                 most_threads(), ">(a", at, ", team, teams);");
    }
    if (!has_phases) return;
    code_.line("if (shares > 1 && phase == ", sweep, ") {");
    for (const TermId at : reductions)
      code_.line("if (exists && member == 0) ", partial(at, "blockIdx.y"), " = a", at, ";");
    code_.line("return;\n}");
  }

  /// All the work on the row `wanted`.
  void write_row() {
    // A team past the last row still has to meet the others at each barrier.
    code_.line("const bool exists = wanted < ", sizes_.size(tiling_.rows),
               ";\nconst long row = exists ? wanted : 0;");
    write_indices("row", false);
    write_row_values(0);
    hold_short_rows();
    for (int sweep = 0; sweep < sweeps_.count; ++sweep) {
      write_sweep(sweep);
      write_row_values(sweep + 1);
    }
    code_.line("if (exists && member == 0 && blockIdx.y == 0) {");
    std::vector<std::string> writes;
    for (const Fused::Store* store : sweeps_.stores(fused_, false)) {
      const std::string place = terms_.address(store->access, row_scope_);
      writes.push_back(concat("put(*(", place, "), ", terms_.need(store->term, row_scope_), ");"));
    }
    code_.line(join(writes, "\n"), "\n}");
  }

  void write_block_of_rows() {
    Stores sums = sweeps_.stores(fused_, true);
    std::erase_if(sums, [](const Fused::Store* store) { return !store->block_stride; });
    for (const Fused::Store* sum : sums) {
      code_.line(pack_type(sum->access), " sums", sum->access.tensor, "[", tiling_.most_steps(),
                 "] = {};");
    }
    const std::string rows = sizes_.size(fused_.rows_per_block);
    code_.line("for (long wanted = own * ", rows, "; wanted < (own + 1) * ", rows, "; ++wanted) {");
    write_row();
    code_.line("}\nconst bool exists = own * ", rows, " < ", sizes_.size(tiling_.rows), ";");
    write_item_loop([&] {
      write_count();
      Scope scope;
      for (const Fused::Store* sum : sums) {
        const std::string start = sizes_.size(*sum->block_stride);
        code_.line("store(own * ", start, " + ", terms_.item_at(sum->access, scope), ", sums",
                   sum->access.tensor, "[step]);");
      }
    });
  }

  void write_rows_kernel() {
    const char* within = tiling_.teams_along_x ? "x" : "y";
    const char* across = tiling_.teams_along_x ? "y" : "x";
    if (const auto& block = tiling_.fixed_block) {
      code_.line("const long team = ", block->team, ", teams = ", block->teams, ";");
    } else {
      code_.line("const long team = blockDim.", within, ", teams = blockDim.", across, ";");
    }
    code_.line("const long member = threadIdx.", within, ";");
    code_.line("const long own = blockIdx.x * teams + threadIdx.", across, ";");
    if (fused_.rows_per_block != 0) return write_block_of_rows();
    code_.line("const long wanted = own;");
    write_row();
  }

  Fused fused_;
  Sweeps sweeps_;
  std::vector<DType> tensors_;
  CudaTiling tiling_;
  SizeNames sizes_;
  Code code_;
  CudaTerms terms_;
  Scope row_scope_;
};

}  // namespace

std::string_view cuda_preamble() { return kCudaPreambleText; }

CudaKernel generate_cuda_kernel(const Graph& graph, const Node& node) {
  return CudaWriter(std::get<Fused>(node.work), tensor_dtypes(graph, node)).run();
}

}  // namespace opbridge
