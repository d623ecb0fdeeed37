// The loops of a CPU kernel. cpu_schedule.h says what they do.
#include "graph/codegen/cpu/cpu_kernel.h"

#include <algorithm>
#include <utility>

#include "graph/codegen/cpu/cpu_terms.h"
#include "kernels/base/digest.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

/// The vector instructions that make a thread worth waking; see benchmarks/thresholds.py.
constexpr std::int64_t kWorkPerThread = 16'000;
constexpr std::int64_t kMostVectorsOnStack = 256;

class Writer {
 public:
  Writer(const CpuSchedule& schedule, std::vector<DType> tensors)
      : schedule_(schedule),
        fused_(schedule.fused),
        sweeps_(schedule.sweeps),
        terms_(schedule, sizes_, code_),
        tensors_(std::move(tensors)) {}

  KernelSource run(std::string_view setting) {
    const std::string body = code_.capture([&] { write_body(); });
    const std::string entry = code_.capture([&] { write_entry(); });
    const std::string names = code_.capture([&] { write_names(); });
    const auto text_for = [&](const std::string& symbol) {
      return concat(
          "static int ", symbol, "_items(void* shared, long begin, long end) {\n",
          "const Job& job = *static_cast<Job*>(shared);\n", names, body, "}\n", "extern \"C\" int ",
          symbol, "(OpbridgeValue* arguments, int*, int, OpbridgeValue*, int*, void* context) {\n",
          "Job job{arguments, static_cast<OpbridgeContext*>(context)};\n",
          "const OpbridgeRangeBody items = ", symbol, "_items;\n", names, entry, "}\n");
    };
    const std::string symbol = "fused_" + digest_of(concat(setting, text_for("")));
    return {symbol, text_for(symbol), sizes_.arguments()};
  }

 private:
  static constexpr std::int64_t kShares = CpuSchedule::kShares;

  [[nodiscard]] std::vector<TermId> reductions_of(int sweep) const {
    return sweeps_.reductions(fused_, sweep);
  }
  [[nodiscard]] std::int64_t tile_vectors() const {
    return schedule_.tile / schedule_.lanes + schedule_.extra_vectors;
  }

  void write_names() {
    for (std::size_t at = 0; at < tensors_.size(); ++at) {
      code_.line("auto* const p", at, " = job.tensor<", memory_type(tensors_[at]), ">(", at, ");");
    }
    for (std::size_t at = 0; at < sizes_.arguments().size(); ++at) {
      code_.line("const long n", at, " = job.arguments[", tensors_.size() + at, "].integer;");
    }
  }

  /// From the position along the last axis to `stop`. `write` gives the code for one vector.
  template <class Write>
  void write_stretch(const Write& write) {
    const std::optional<std::int64_t> extent = fused_.domain.back().constant();
    const std::string at = concat("i", schedule_.inner);
    const std::int64_t lanes = schedule_.lanes;
    if (!extent || *extent >= lanes) {
      code_.line("for (; ", at, " + ", lanes, " <= stop; ", at, " += ", lanes, ", ++slot) {");
      write(false);
      code_.line("}");
    }
    if (!extent || *extent % lanes != 0 || schedule_.extra_vectors != 0) {
      code_.line("if (const long count = stop - ", at, "; count > 0) {");
      write(true);
      code_.line("++slot; }");
    }
  }

  /// Covers [first, last) of the last axis.
  template <class Write>
  void write_vector_loop(const std::string& first, const std::string& last, const Write& write) {
    terms_.add_cuts_to_head();
    const std::string stretch = code_.capture([&] { write_stretch(write); });
    const std::string at = concat("i", schedule_.inner);
    code_.line("{ long ", at, " = ", first, schedule_.is_tiled ? ", slot = 0;" : ";");
    if (schedule_.cutting_tests.empty()) {
      code_.line("if (const long stop = ", last, "; ", at, " < stop) {");
    } else {
      code_.line("for (long stop; ", at, " < (stop = ", last, "); ", at, " = stop) {");
    }
    code_.line(terms_.take_head(), stretch, "}}");
  }

  /// The values of rows that `level` sweeps make known, and after the last sweep their stores.
  void write_rows(int level) {
    std::vector<TermId> rows;
    for (TermId at = 0; at < fused_.terms.size(); ++at) {
      if (sweeps_.variations[at] != Sweeps::Variation::kByRow || sweeps_.levels[at] != level ||
          schedule_.forms[at] == CpuSchedule::Form::kUnused) {
        continue;
      }
      rows.push_back(at);
      code_.line(terms_.vector_type(fused_.terms[at].dtype), " r", at,
                 schedule_.is_tiled ? concat("[", tile_vectors(), "];") : ";");
    }
    const auto stored =
        level == sweeps_.count ? sweeps_.stores(fused_, false) : std::vector<const Fused::Store*>();
    if (rows.empty() && stored.empty()) return;
    const auto write = [&](bool is_tail) {
      terms_.begin_vector(-1, is_tail);
      for (const TermId at : rows) {
        const std::string value = terms_.compute(at);
        code_.line(terms_.row_name('r', at), " = ", value, ";");
      }
      terms_.store(stored);
    };
    if (schedule_.is_tiled) return write_vector_loop("first", "last", write);
    const std::string statements = code_.capture([&] { write(false); });
    code_.line("{\n", terms_.take_head(), statements, "}");
  }

  void write_elements(int sweep, bool is_tail) {
    terms_.begin_vector(sweep, is_tail);
    for (const Fused::Access& next : schedule_.read_ahead) {
      if (sweep == (schedule_.is_tiled ? 0 : 1) && !is_tail)
        code_.line("__builtin_prefetch(", sizes_.address(next, {}), ", 0, 2);");
    }
    for (const TermId at : reductions_of(sweep)) {
      std::string value = terms_.vector(fused_.terms[at].inputs[0]);
      if (is_tail && !schedule_.is_tiled) {
        value =
            concat("keep_first(", value, ", count, ", identity_of(fused_.terms[at], literal), ")");
      }
      code_.line(terms_.row_name('a', at), ".add(", value,
                 schedule_.is_tiled ? ", turn);" : ", slot);");
    }
    if (sweep + 1 == sweeps_.count) terms_.store(sweeps_.stores(fused_, true));
  }

  void write_reducers(int sweep) {
    for (const TermId at : reductions_of(sweep)) {
      const std::string fresh = terms_.reducer(at);
      if (schedule_.is_tiled) {
        code_.line("decltype(", fresh, ") a", at, "[", tile_vectors(), "];");
        code_.line("for (auto& each : a", at, ") each = ", fresh, ";");
      } else {
        code_.line("auto a", at, " = ", fresh, ";");
      }
    }
  }

  void write_sweep(int sweep) {
    write_reducers(sweep);
    const auto bounds = [&](std::size_t axis) -> std::pair<std::string, std::string> {
      if ((schedule_.is_shared && axis == 0) || (schedule_.is_tiled && axis == schedule_.inner))
        return {"first", "last"};
      return {"0", sizes_.size(fused_.domain[axis])};
    };
    code_.line(schedule_.is_tiled ? "{ long turn = -1;" : "{ long slot = 0;");
    for (std::size_t axis = 0; axis < schedule_.inner; ++axis) {
      if (!fused_.reduced[axis]) continue;
      const auto [first, last] = bounds(axis);
      code_.line("for (long i", axis, " = ", first, "; i", axis, " < ", last, "; ++i", axis, ")");
    }
    const auto [first, last] = bounds(schedule_.inner);
    if (schedule_.is_tiled) code_.line("if (++turn; true)");
    write_vector_loop(first, last, [&](bool is_tail) { write_elements(sweep, is_tail); });
    code_.line("}");
  }

  void write_held_arrays() {
    Size vectors = pieces_of(fused_.domain.back(), schedule_.lanes) + schedule_.extra_vectors;
    for (std::size_t axis = 0; axis < schedule_.inner; ++axis) {
      if (fused_.reduced[axis]) vectors = vectors * fused_.domain[axis];
    }
    for (const auto& [at, sweep] : schedule_.held) {
      const std::string type = terms_.vector_type(fused_.terms[at].dtype);
      if (vectors.constant() &&
          *vectors.constant() * std::ssize(schedule_.held) <= kMostVectorsOnStack) {
        code_.line(type, " held", at, "[", vectors, "];");
      } else {
        code_.line("auto* const held", at, " = job.scratch<", type, ">(", sizes_.size(vectors),
                   ");");
        code_.line("if (held", at, " == nullptr) return 1;");
      }
    }
  }

  /// The piece of an axis that the counter `name` stands for.
  void write_piece(const char* name, const Size& length, const Size& extent) {
    const std::string step = sizes_.size(length);
    const std::string end = sizes_.size(extent);
    code_.line("const long first = ", name, " * ", step, ";");
    code_.line("const long last = first + ", step, " < ", end, " ? first + ", step, " : ", end,
               ";");
  }

  /// The reducers of each share.
  std::string shares_type() {
    std::string members;
    for (const TermId at : reductions_of(0)) {
      members += concat("decltype(", terms_.reducer(at), ") a", at, "; ");
    }
    return "struct Share { " + members + "};";
  }

  [[nodiscard]] Size item_count() const {
    Size items = 1;
    for (const CpuSchedule::Counter& counter : schedule_.counters) items = items * counter.extent;
    return items;
  }

  /// Sets the counters for the item `begin`. Gives the code that advances them.
  std::string write_counters() {
    std::string advance;
    code_.line("long rest = begin;");
    for (std::size_t at = schedule_.counters.size(); at-- != 0;) {
      const std::string& name = schedule_.counters[at].name;
      const std::string extent = sizes_.size(schedule_.counters[at].extent);
      code_.line("long ", name,
                 at == 0 ? " = rest;" : concat(" = rest % ", extent, "; rest /= ", extent, ";"));
      advance += at == 0 ? concat("++", name, ";")
                         : concat("if (++", name, " < ", extent, ") continue; ", name, " = 0;\n");
    }
    return advance;
  }

  void write_body() {
    write_held_arrays();
    const std::string block = fused_.rows_per_block == 0 ? "" : sizes_.size(fused_.rows_per_block);
    if (!block.empty()) {
      const std::string rows = sizes_.size(item_count());
      code_.line("begin *= ", block, ";\nend = end * ", block, " < ", rows, " ? end * ", block,
                 " : ", rows, ";");
    }
    const std::string advance = write_counters();
    code_.line("for (long item = begin; item < end; ++item) {");
    if (!block.empty()) {
      code_.line("const long block = item / ", block, ";\nconst bool starts_block = item % ", block,
                 " == 0;");
    }
    if (schedule_.is_tiled) write_piece("tile", schedule_.tile, fused_.domain.back());
    if (schedule_.is_shared) {
      const std::int64_t unit = schedule_.inner == 0 ? schedule_.lanes : 1;
      write_piece("share", pieces_of(fused_.domain[0], kShares * unit) * unit, fused_.domain[0]);
    }
    for (int sweep = 0; sweep < sweeps_.count; ++sweep) {
      write_rows(sweep);
      write_sweep(sweep);
    }
    if (schedule_.is_shared) {
      code_.line(shares_type());
      code_.line("const Share own{a", join(reductions_of(0), ", a"), "};");
      code_.line(
          "__builtin_memcpy(static_cast<Share*>(job.partial_results) + share, &own, sizeof(own));");
    } else {
      write_rows(sweeps_.count);
    }
    code_.line(advance, "\n}\nreturn 0;");
  }

  /// A call that runs all the items.
  std::string run_items() {
    const Size block = fused_.rows_per_block == 0 ? 1 : fused_.rows_per_block;
    const std::string items = sizes_.size(pieces_of(item_count(), block));
    if (schedule_.is_serial) return concat("job.run_alone(items, ", items, ")");
    const Size& row = schedule_.row_size;
    const Size size = schedule_.is_shared  ? pieces_of(row, kShares)
                      : schedule_.is_tiled ? row * least(schedule_.tile, fused_.domain.back())
                                           : row * block;
    return concat("job.run(items, ", items, ", ", sizes_.size(size), ", ",
                  std::max<std::int64_t>(kWorkPerThread * schedule_.lanes / schedule_.cost, 1),
                  ")");
  }

  void write_entry() {
    if (!schedule_.is_shared) return code_.line("return ", run_items(), ";");
    code_.line(shares_type(), "\nShare shares[", kShares, "];\njob.partial_results = shares;");
    code_.line("if (const int status = ", run_items(), ") return status;");
    write_rows(0);
    write_reducers(0);
    for (const TermId at : reductions_of(0)) {
      code_.line("for (const Share& share : shares) a", at, ".merge(share.a", at, ");");
    }
    write_rows(1);
    code_.line("return 0;");
  }

  const CpuSchedule& schedule_;
  const Fused& fused_;
  const Sweeps& sweeps_;
  SizeNames sizes_;
  Code code_;
  CpuTerms terms_;
  std::vector<DType> tensors_;
};

}  // namespace

KernelSource generate_cpu_kernel(const Graph& graph, const Node& node, int cpu_level,
                                 std::string_view setting) {
  const int vector_bytes = cpu_level == 4 ? 64 : cpu_level == 3 ? 32 : 16;
  const CpuSchedule schedule(std::get<Fused>(node.work), vector_bytes);
  return Writer(schedule, tensor_dtypes(graph, node)).run(setting);
}

}  // namespace opbridge
