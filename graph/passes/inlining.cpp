#include "graph/passes/inlining.h"

#include <algorithm>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/rewrite.h"
#include "graph/ir/uses.h"
#include "graph/ir/views.h"

namespace opbridge {
namespace {

/// How often a node's work may appear in the text of kernels: enough for a 3x3 stencil.
constexpr std::size_t kMostCopies = 9;
/// How many nodes one kernel may take in this way.
constexpr std::size_t kMostInlined = 64;
/// In vector instructions for each element: about what storing and loading it would cost.
constexpr double kMostRepeatedWork = 32;

double elements_of(const Value& value) { return std::max(product(value.shape).typical(), 1.0); }

/// Works from the last node to the first, so that it knows where all of a node's readers run.
class Inliner {
 public:
  explicit Inliner(const Graph& graph)
      : graph_(graph),
        uses_(graph),
        chosen_(graph.values.size()),
        demands_(graph.nodes.size()),
        taken_(graph.nodes.size()),
        is_epilogue_(graph.nodes.size()) {}

  std::vector<const Node*> run() {
    for (std::size_t at = 0; at < graph_.nodes.size(); ++at) is_epilogue_[at] = is_epilogue(at);
    for (std::size_t at = graph_.nodes.size(); at-- != 0;) {
      const Node& node = graph_.nodes[at];
      if (is_generated(node)) {
        chosen_[node.results[0]] = &node;
      } else if (can_be_repeated(node) && !uses_.is_output(node.results[0])) {
        consider(at);
      }
    }
    return std::move(chosen_);
  }

 private:
  /// What a node needs of an operand.
  enum class Reading : std::uint8_t { kShape, kElements, kIndices, kMemory };

  /// What a node's readers ask of it, apart from reading it in place.
  struct Demand {
    /// The kernels that compute it, once for each copy.
    std::vector<std::size_t> hosts;
    /// How often they compute each element, on average.
    double evaluations = 0;
    /// The work that is repeated for its readers' sake.
    double repeated_work = 0;
    bool makes_indices = false;
    /// Whether it also stays a node, for those that read it in place.
    bool stays = true;
  };

  static bool can_be_repeated(const Node& node) {
    const Match* match = node.match();
    return match != nullptr && (match->is_pointwise() || match->rewrite) && node.updates.empty() &&
           !can_fail(node);
  }

  /// Whether it can be the last part of a kernel that must store something anyway.
  [[nodiscard]] bool is_epilogue(std::size_t at) const {
    const Node& node = graph_.nodes[at];
    if (node.match() == nullptr || !node.updates.empty()) return false;
    return !can_be_repeated(node) || std::ranges::any_of(node.operands, [&](ValueId id) {
      const std::optional<std::size_t> from = uses_.producer(graph_.values[id].base);
      return from && is_epilogue_[*from] && reads_in_place(graph_, node, graph_.values[id]);
    });
  }

  void consider(std::size_t at) {
    const Node& node = graph_.nodes[at];
    std::vector<std::size_t> readers = uses_.readers(node.results[0]);
    readers.erase(std::ranges::unique(readers).begin(), readers.end());
    Demand demand{.stays = readers.empty()};
    for (const std::size_t reader : readers) {
      const std::vector<ValueId>& operands = graph_.nodes[reader].operands;
      for (std::size_t operand = 0; operand < operands.size(); ++operand) {
        if (graph_.values[operands[operand]].base != node.results[0]) continue;
        if (!add_read(demand, reader, operand) || demand.hosts.size() > kMostCopies) return;
      }
    }
    if (!pays(at, demand) || !fits(at, demand)) return;
    for (const std::size_t host : demand.hosts) ++taken_[host];
    chosen_[node.results[0]] = &node;
    demands_[at] = std::move(demand);
  }

  /// False if the reader needs the value in memory.
  bool add_read(Demand& demand, std::size_t at, std::size_t operand) const {
    const Node& reader = graph_.nodes[at];
    const Value& view = graph_.values[reader.operands[operand]];
    const Reading reading = reading_of(reader, operand);
    if (reading == Reading::kShape) return true;
    if (reading == Reading::kMemory) return false;
    const Demand& own = demands_[at];
    const bool is_in_place = reads_in_place(graph_, reader, view);
    const bool hosts_it = own.stays && !is_in_place;
    demand.stays |= own.stays && is_in_place;
    if (!hosts_it && own.hosts.empty()) return true;
    demand.hosts.insert(demand.hosts.end(), own.hosts.begin(), own.hosts.end());
    if (hosts_it) demand.hosts.push_back(at);
    demand.evaluations += (own.evaluations + (hosts_it ? 1 : 0)) * loads_of(reader, view, reading) /
                          elements_of(graph_.values[view.base]);
    demand.repeated_work = std::max(demand.repeated_work, own.repeated_work);
    demand.makes_indices |= own.makes_indices || reading == Reading::kIndices;
    return Placement::of(view, graph_.values[view.base]).has_value();
  }

  static Reading reading_of(const Node& reader, std::size_t operand) {
    const Match* match = reader.match();
    const auto is_updated = [&](const Update& update) {
      return update.whole == operand || update.target == operand;
    };
    if (match == nullptr || std::ranges::any_of(reader.updates, is_updated))
      return Reading::kMemory;
    if (match->rewrite) {
      const bool is_index = std::ranges::count(match->rewrite->index_operands, operand) != 0;
      return is_index ? Reading::kIndices : Reading::kElements;
    }
    for (std::size_t at = 0; at < match->operands.size(); ++at) {
      const auto* tensor = match->operands[at].as<Attribute::Tensor>();
      if (tensor == nullptr || tensor->position != operand) continue;
      return is_factor(*match, at) ? Reading::kMemory : Reading::kElements;
    }
    return Reading::kShape;
  }

  /// A movement takes each element from one of its operands.
  [[nodiscard]] double loads_of(const Node& reader, const Value& view, Reading reading) const {
    if (reading == Reading::kIndices) return elements_of(view);
    const double points = product(space_of(graph_, reader)).typical();
    if (!reader.match()->rewrite) return points;
    double all = 0;
    for (std::size_t operand = 0; operand < reader.operands.size(); ++operand) {
      if (reading_of(reader, operand) != Reading::kElements) continue;
      all += elements_of(graph_.values[reader.operands[operand]]);
    }
    return points * elements_of(view) / all;
  }

  /// Adds the node's own share to the repeated work.
  bool pays(std::size_t at, Demand& demand) const {
    const Node& node = graph_.nodes[at];
    const Match& match = *node.match();
    const double repeats = std::max(demand.evaluations - (demand.stays ? 0 : 1), 0.0);
    demand.repeated_work += repeats * (match.rewrite ? 3 : match.row->formula.cost() + 1);
    const auto large = std::ranges::count_if(node.operands, [&](ValueId id) {
      return 2 * elements_of(graph_.values[id]) > elements_of(graph_.values[node.results[0]]);
    });
    const bool adds_traffic = !match.rewrite && large > 1 && repeats > 0.25;
    // Indices are computed one at a time.
    const bool is_slow =
        demand.makes_indices && std::ranges::any_of(node.operands, [&](ValueId id) {
          return is_inexact(graph_.values[id].dtype);
        });
    const bool is_stored_for_free = is_epilogue_[at] && demand.evaluations > 0.5;
    return demand.repeated_work <= kMostRepeatedWork && !adds_traffic && !is_slow &&
           !is_stored_for_free;
  }

  [[nodiscard]] bool fits(std::size_t at, const Demand& demand) const {
    const std::size_t deadline = uses_.deadline(graph_, at);
    return std::ranges::all_of(demand.hosts, [&](std::size_t host) {
      return host < deadline && taken_[host] < kMostInlined;
    });
  }

  const Graph& graph_;
  Uses uses_;
  std::vector<const Node*> chosen_;
  /// The rest are by node.
  std::vector<Demand> demands_;
  std::vector<std::size_t> taken_;
  std::vector<bool> is_epilogue_;
};

}  // namespace

std::vector<const Node*> choose_inlined(const Graph& graph) { return Inliner(graph).run(); }

bool reads_in_place(const Graph& graph, const Node& reader, const Value& view) {
  if (reader.match()->rewrite) return false;
  const Value& base = graph.values[view.base];
  return &view == &base || covers_base(graph, view);
}

}  // namespace opbridge
