// Threads share a list of items: the points of the kept axes, and pieces of a long axis.
//
// - If the vectors run along a reduced axis, an item is a row, whose results stay in registers.
// - If they run along a kept axis, an item is a tile of it, with an array of results. A kernel
//   that reduces nothing is the simplest case of that.
// - If every axis is reduced, an item is a fixed share of the outermost, and the shares' results
//   are merged in order. So no result depends on the number of threads.
#include "graph/codegen/cpu/cpu_kernel.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "graph/codegen/cpu/cpu_terms.h"
#include "graph/codegen/loops.h"
#include "kernels/base/digest.h"
#include "kernels/base/error.h"

namespace opbridge {
namespace {

using Kind = Fused::Term::Kind;
using Variation = Sweeps::Variation;

/// The vector instructions that make a thread worth waking; see benchmarks/thresholds.py.
constexpr std::int64_t kWorkPerThread = 16'000;
constexpr std::int64_t kShares = 64;
/// A value that costs this much is kept for the next sweep, rather than computed again.
constexpr std::int64_t kWorthKeeping = 12;
constexpr std::int64_t kMostVectorsOnStack = 256;

class Writer {
 public:
  Writer(const Fused& fused, std::vector<DType> tensors, int vector_bytes)
      : fused_(arrange_loops(fused)),
        sweeps_(fused_),
        terms_(fused_, vector_bytes),
        tensors_(std::move(tensors)),
        lanes_(terms_.lanes()),
        inner_(fused_.domain.size() - 1),
        is_tiled_(!fused_.reduced.back()) {
    for (std::size_t axis = 0; axis < fused_.domain.size(); ++axis) {
      if (fused_.reduced[axis]) {
        row_size_ = row_size_ * fused_.domain[axis];
      } else if (axis != inner_) {
        counters_.push_back({concat("i", axis), fused_.domain[axis]});
      }
    }
    if (is_tiled_) {
      tile_ = lanes_ * (row_size_ == 1 ? 64 : fused_.domain.back().typical() > 256 ? 16 : 4);
      counters_.push_back({"tile", ceiling(fused_.domain.back(), tile_)});
    }
    is_shared_ = counters_.empty() && sweeps_.count == 1 && row_size_.typical() > 1000 &&
                 std::ranges::count(sweeps_.levels, 1) != 0;
    if (is_shared_) counters_.push_back({"share", kShares});
    if (!is_tiled_) choose_kept_values();
  }

  KernelSource run(std::string_view setting) {
    const std::string body = capture([&] { write_body(); });
    const std::string entry = capture([&] { write_entry(); });
    const std::string names = capture([&] { write_names(); });
    const auto text_for = [&](const std::string& symbol) {
      return concat(
          "static int ", symbol, "_items(void* shared, long begin, long end) {\n",
          "const Job& job = *static_cast<Job*>(shared);\n", names, body, "}\n", "extern \"C\" int ",
          symbol, "(OpbridgeValue* arguments, int*, int, OpbridgeValue*, int*, void* context) {\n",
          "Job job{arguments, static_cast<OpbridgeContext*>(context)};\n",
          "const OpbridgeRangeBody items = ", symbol, "_items;\n", names, entry, "}\n");
    };
    const std::string symbol = "fused_" + digest_of(concat(setting, text_for("")));
    return {symbol, text_for(symbol), terms_.arguments()};
  }

 private:
  struct Counter {
    std::string name;
    Size extent;
  };

  /// The terms that a block of code has named.
  using Scope = std::set<std::size_t>;

  static Size ceiling(const Size& size, std::int64_t step) {
    return Size::apply(Size::Op::kFloorDivide, size + (step - 1), step);
  }

  template <class... Parts>
  void line(const Parts&... parts) {
    (out_ << ... << parts) << '\n';
  }

  template <class Write>
  std::string capture(const Write& write) {
    write();
    return std::exchange(out_, {}).str();
  }

  [[nodiscard]] std::vector<std::size_t> reductions_of(int sweep) const {
    return sweeps_.reductions(fused_, sweep);
  }

  [[nodiscard]] std::vector<const Fused::Store*> stores(bool of_elements) const {
    return sweeps_.stores(fused_, of_elements);
  }

  void choose_kept_values() {
    std::vector<std::int64_t> costs;
    for (const Fused::Term& term : fused_.terms) {
      std::int64_t most = 0;
      for (const std::size_t input : term.inputs) most = std::max(most, costs[input]);
      const bool is_element = sweeps_.variations[costs.size()] == Variation::kByElement;
      costs.push_back(is_element ? most + cost_of(term) : 0);
    }
    std::map<std::size_t, int> first_sweep;
    for (int sweep = 0; sweep < sweeps_.count; ++sweep) {
      std::vector<std::size_t> wanted;
      for (const std::size_t at : reductions_of(sweep))
        wanted.push_back(fused_.terms[at].inputs[0]);
      for (const Fused::Store* store : stores(true)) {
        if (sweep + 1 == sweeps_.count) wanted.push_back(store->term);
      }
      for (Scope seen; !wanted.empty();) {
        const std::size_t at = wanted.back();
        wanted.pop_back();
        if (costs[at] < kWorthKeeping || !seen.insert(at).second) continue;
        if (const auto [first, is_new] = first_sweep.emplace(at, sweep); !is_new) {
          kept_.insert(*first);
          continue;
        }
        wanted.insert(wanted.end(), fused_.terms[at].inputs.begin(), fused_.terms[at].inputs.end());
      }
    }
  }

  void write_names() {
    for (std::size_t at = 0; at < tensors_.size(); ++at) {
      line("auto* const p", at, " = job.tensor<", CpuTerms::memory_type(tensors_[at]), ">(", at,
           ");");
    }
    for (std::size_t at = 0; at < terms_.arguments().size(); ++at) {
      line("const long n", at, " = job.arguments[", tensors_.size() + at, "].integer;");
    }
  }

  /// Of a reducer or a row's value, which is an array in a tile.
  [[nodiscard]] std::string row_name(char letter, std::size_t term) const {
    return concat(letter, term, is_tiled_ ? "[slot]" : "");
  }

  /// Names the term in the current block. `sweep` is -1 outside the sweeps.
  std::string need(std::size_t at, Scope& scope, int sweep, bool is_tail) {
    if (sweeps_.variations[at] == Variation::kByRow) return row_name('r', at);
    const auto kept = kept_.find(at);
    if (kept != kept_.end() && kept->second < sweep) return concat("kept", at, "[slot]");
    std::string name = concat("t", at);
    if (!scope.insert(at).second) return name;
    const std::string value = value_of(at, scope, sweep, is_tail);
    line("const auto ", name, " = ", value, ";");
    if (kept != kept_.end()) line("kept", at, "[slot] = ", name, ";");
    return name;
  }

  std::string value_of(std::size_t at, Scope& scope, int sweep, bool is_tail) {
    const Fused::Term& term = fused_.terms[at];
    if (term.kind == Kind::kReduce) {
      return is_tiled_ ? row_name('a', at) + ".lanes()"
                       : concat("splat<", lanes_, ">(a", at, ".total())");
    }
    std::vector<std::string> inputs;
    for (const std::size_t input : term.inputs) {
      const Kind kind = fused_.terms[input].kind;
      const bool is_inlined =
          term.kind == Kind::kCast && (kind == Kind::kInteger || kind == Kind::kReal);
      inputs.push_back(is_inlined ? "" : need(input, scope, sweep, is_tail));
    }
    return terms_.value(term, inputs, is_tail);
  }

  /// Covers [first, last) of the last axis. `write` gives the code for one vector.
  template <class Write>
  void write_vector_loop(const std::string& first, const std::string& last, const Write& write) {
    const std::optional<std::int64_t> extent = fused_.domain.back().constant();
    const std::string index = concat("i", inner_);
    line("{ long ", index, " = ", first, is_tiled_ ? ", slot = 0;" : ";");
    if (!extent || *extent >= lanes_) {
      line("for (; ", index, " + ", lanes_, " <= ", last, "; ", index, " += ", lanes_,
           ", ++slot) {");
      write(false);
      line("}");
    }
    if (!extent || *extent % lanes_ != 0) {
      line("if (const long count = ", last, " - ", index, "; count > 0) {");
      write(true);
      line("++slot; }");
    }
    line("}");
  }

  /// The values of rows that `level` sweeps make known, and after the last sweep their stores.
  void write_rows(int level) {
    std::vector<std::size_t> rows;
    for (std::size_t at = 0; at < fused_.terms.size(); ++at) {
      if (sweeps_.variations[at] != Variation::kByRow || sweeps_.levels[at] != level) continue;
      rows.push_back(at);
      line(terms_.vector_type(fused_.terms[at].dtype), " r", at,
           is_tiled_ ? concat("[", tile_ / lanes_, "];") : ";");
    }
    const auto stored = level == sweeps_.count ? stores(false) : std::vector<const Fused::Store*>();
    if (rows.empty() && stored.empty()) return;
    const auto write = [&](bool is_tail) {
      Scope scope;
      for (const std::size_t at : rows) {
        line(row_name('r', at), " = ", value_of(at, scope, -1, is_tail), ";");
      }
      for (const Fused::Store* store : stored) {
        line(terms_.store(store->access, need(store->term, scope, -1, is_tail), is_tail));
      }
    };
    if (is_tiled_) return write_vector_loop("first", "last", write);
    line("{");
    write(false);
    line("}");
  }

  void write_elements(int sweep, bool is_tail) {
    Scope scope;
    for (const std::size_t at : reductions_of(sweep)) {
      std::string value = need(fused_.terms[at].inputs[0], scope, sweep, is_tail);
      if (is_tail && !is_tiled_) {
        value = concat("keep_first(", value, ", count, ", identity_of(fused_.terms[at]), ")");
      }
      line(row_name('a', at), ".add(", value, is_tiled_ ? ", turn);" : ", slot);");
    }
    if (sweep + 1 != sweeps_.count) return;
    std::vector<std::string> writes;
    for (const Fused::Store* store : stores(true)) {
      writes.push_back(
          terms_.store(store->access, need(store->term, scope, sweep, is_tail), is_tail));
    }
    line(join(writes, "\n"));
  }

  void write_reducers(int sweep) {
    for (const std::size_t at : reductions_of(sweep)) {
      const std::string fresh = terms_.reducer(fused_.terms[at]);
      if (is_tiled_) {
        line("decltype(", fresh, ") a", at, "[", tile_ / lanes_, "];");
        line("for (auto& each : a", at, ") each = ", fresh, ";");
      } else {
        line("auto a", at, " = ", fresh, ";");
      }
    }
  }

  void write_sweep(int sweep) {
    write_reducers(sweep);
    const auto bounds = [&](std::size_t axis) -> std::pair<std::string, std::string> {
      if ((is_shared_ && axis == 0) || (is_tiled_ && axis == inner_)) return {"first", "last"};
      return {"0", terms_.size(fused_.domain[axis])};
    };
    line(is_tiled_ ? "{ long turn = -1;" : "{ long slot = 0;");
    for (std::size_t axis = 0; axis < inner_; ++axis) {
      if (!fused_.reduced[axis]) continue;
      const auto [first, last] = bounds(axis);
      line("for (long i", axis, " = ", first, "; i", axis, " < ", last, "; ++i", axis, ")");
    }
    const auto [first, last] = bounds(inner_);
    if (is_tiled_) line("if (++turn; true)");
    write_vector_loop(first, last, [&](bool is_tail) { write_elements(sweep, is_tail); });
    line("}");
  }

  void write_kept_arrays() {
    Size vectors = ceiling(fused_.domain.back(), lanes_);
    for (std::size_t axis = 0; axis < inner_; ++axis) {
      if (fused_.reduced[axis]) vectors = vectors * fused_.domain[axis];
    }
    for (const auto& [at, sweep] : kept_) {
      const std::string type = terms_.vector_type(fused_.terms[at].dtype);
      if (vectors.constant() && *vectors.constant() * std::ssize(kept_) <= kMostVectorsOnStack) {
        line(type, " kept", at, "[", vectors, "];");
      } else {
        line("auto* const kept", at, " = job.scratch<", type, ">(", terms_.size(vectors), ");");
        line("if (kept", at, " == nullptr) return 1;");
      }
    }
  }

  /// The piece of an axis that the counter `name` stands for.
  void write_piece(const char* name, const Size& length, const Size& extent) {
    const std::string step = terms_.size(length);
    const std::string end = terms_.size(extent);
    line("const long first = ", name, " * ", step, ";");
    line("const long last = first + ", step, " < ", end, " ? first + ", step, " : ", end, ";");
  }

  /// The reducers of each share.
  std::string shares_type() {
    std::string members;
    for (const std::size_t at : reductions_of(0)) {
      members += concat("decltype(", terms_.reducer(fused_.terms[at]), ") a", at, "; ");
    }
    return "struct Share { " + members + "};";
  }

  void write_body() {
    write_kept_arrays();
    std::string advance;
    line("long rest = begin;");
    for (std::size_t at = counters_.size(); at-- != 0;) {
      const std::string& name = counters_[at].name;
      const std::string extent = terms_.size(counters_[at].extent);
      line("long ", name,
           at == 0 ? " = rest;" : concat(" = rest % ", extent, "; rest /= ", extent, ";"));
      advance += at == 0 ? concat("++", name, ";")
                         : concat("if (++", name, " < ", extent, ") continue; ", name, " = 0;\n");
    }
    line("for (long item = begin; item < end; ++item) {");
    if (is_tiled_) write_piece("tile", tile_, fused_.domain.back());
    if (is_shared_) {
      const std::int64_t unit = inner_ == 0 ? lanes_ : 1;
      write_piece("share", ceiling(fused_.domain[0], kShares * unit) * unit, fused_.domain[0]);
    }
    for (int sweep = 0; sweep < sweeps_.count; ++sweep) {
      write_rows(sweep);
      write_sweep(sweep);
    }
    if (is_shared_) {
      line(shares_type());
      line("const Share own{a", join(reductions_of(0), ", a"), "};");
      line(
          "__builtin_memcpy(static_cast<Share*>(job.partial_results) + share, &own, sizeof(own));");
    } else {
      write_rows(sweeps_.count);
    }
    line(advance, "\n}\nreturn 0;");
  }

  void write_entry() {
    std::int64_t cost = 2 * std::ssize(fused_.stores);
    for (std::size_t at = 0; at < fused_.terms.size(); ++at) cost += cost_of(fused_.terms[at]);
    Size items = 1;
    for (const Counter& counter : counters_) items = items * counter.extent;
    const Size size = is_shared_ ? ceiling(row_size_, kShares)
                      : is_tiled_
                          ? row_size_ * Size::apply(Size::Op::kMin, tile_, fused_.domain.back())
                          : row_size_;
    const std::string run =
        concat("job.run(items, ", terms_.size(items), ", ", terms_.size(size), ", ",
               std::max<std::int64_t>(kWorkPerThread * lanes_ / cost, 1), ")");
    if (!is_shared_) return line("return ", run, ";");
    line(shares_type(), "\nShare shares[", kShares, "];\njob.partial_results = shares;");
    line("if (", run, " != 0) return 1;");
    write_rows(0);
    write_reducers(0);
    for (const std::size_t at : reductions_of(0)) {
      line("for (const Share& share : shares) a", at, ".merge(share.a", at, ");");
    }
    write_rows(1);
    line("return 0;");
  }

  Fused fused_;
  Sweeps sweeps_;
  CpuTerms terms_;
  std::vector<DType> tensors_;
  std::int64_t lanes_;
  std::size_t inner_;
  bool is_tiled_;
  bool is_shared_ = false;
  std::int64_t tile_ = 0;
  Size row_size_ = 1;
  /// Together they number the items. The last runs fastest.
  std::vector<Counter> counters_;
  /// By term: the sweep that computes it for the later ones.
  std::map<std::size_t, int> kept_;
  std::ostringstream out_;
};

}  // namespace

KernelSource generate_cpu_kernel(const Graph& graph, const Node& node, int cpu_level,
                                 std::string_view setting) {
  const int vector_bytes = cpu_level == 4 ? 64 : cpu_level == 3 ? 32 : 16;
  return Writer(std::get<Fused>(node.work), tensor_dtypes(graph, node), vector_bytes).run(setting);
}

}  // namespace opbridge
