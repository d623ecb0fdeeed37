#include "graph/passes/fold_scales.h"

#include <algorithm>
#include <cmath>

#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/narrow.h"
#include "graph/offload/match/activations.h"
#include "graph/offload/match/roots.h"

namespace opbridge {
namespace {

/// Further from 1, the folded weights might overflow or vanish where the result does not.
constexpr double kLargestScale = 0x1p40;
/// A larger one may be there for the digits that it rounds away.
constexpr double kLargestShift = 0x1p16;

struct Channel {
  double scale = 1;
  double shift = 0;

  [[nodiscard]] bool can_fold() const {
    const double size = std::abs(scale);
    return size < kLargestScale && (size == 0 || size > 1 / kLargestScale) &&
           std::abs(shift) < kLargestShift;
  }
};

class ScaleFolder {
 public:
  ScaleFolder(Graph& graph, const Host& host)
      : graph_(graph), host_(host), uses_(graph), folded_(graph.nodes.size()) {}

  void run() {
    for (Node& node : graph_.nodes) {
      if (node.match() != nullptr && !is_factor(*node.match(), 0)) continue;
      const std::optional<Composite> layer = find_root(graph_, uses_, node);
      if (layer && has_own_weights(*layer, uses_)) fold(node, *layer);
    }
    remove_nodes(graph_, folded_);
    rebase(graph_, rebased_);
  }

 private:
  void fold(Node& node, const Composite& layer) {
    std::vector<Channel> channels(*layer.find(Role::kWeight)->shape[0].constant());
    if (const Value* bias = layer.find(Role::kBias)) {
      std::ranges::transform(floats_of(*bias), channels.begin(),
                             [](float shift) { return Channel{1, shift}; });
    }
    ValueId last = node.results[0];
    while (const std::optional<std::size_t> reader = uses_.sole_reader(last)) {
      if (!absorb(graph_.nodes[*reader], last, layer.results[0], channels)) break;
      folded_[*reader] = true;
      last = graph_.nodes[*reader].results[0];
    }
    if (last == node.results[0]) return;
    rebased_.push_back({last, node.results[0]});
    std::vector<std::string> modules = node.modules;
    rewrite(node, layer, channels);
    node.modules = std::move(modules);
  }

  /// The other operand of an arithmetic node, for each channel. Empty if it is not such a constant.
  [[nodiscard]] std::vector<float> constants_of(const Node& node, std::size_t operand,
                                                const Value& view, const Value& result) const {
    if (const std::optional<double> number = scalar_operand(graph_, node, operand)) {
      std::vector<float> same(*result.shape[1].constant(), static_cast<float>(*number));
      return same;
    }
    const std::optional<Value> vector = per_channel(graph_, node, operand, view, result);
    if (!vector || vector->dtype != DType::kFloat32) return {};
    const Value known = with_constant(graph_, *vector);
    return known.constant ? floats_of(known) : std::vector<float>();
  }

  bool absorb(const Node& node, ValueId base, const Value& result,
              std::vector<Channel>& channels) const {
    using enum Primitive;
    if (node.match() == nullptr) return false;
    const Primitive op = node.match()->row->formula.primitive();
    const bool commutes = op == kAdd || op == kMultiply;
    if (!node.match()->is_binary(op) || (!commutes && op != kSubtract && op != kDivide))
      return false;
    const Value* first = matched_tensor(graph_, node, 0);
    const std::size_t own = first != nullptr && first->base == base ? 0 : 1;
    const Value& view = *matched_tensor(graph_, node, own);
    if ((own == 1 && !commutes) || !covers_base(graph_, view) ||
        !are_alike(view, graph_.values[node.results[0]])) {
      return false;
    }
    const std::vector<float> constants = constants_of(node, 1 - own, view, result);
    if (constants.empty()) return false;
    std::vector<Channel> next;
    for (const auto [scale, shift] : channels) {
      const double number = constants[next.size()];
      const double factor = op == kMultiply ? number : op == kDivide ? 1 / number : 1;
      const double addend = op == kAdd ? number : op == kSubtract ? -number : 0;
      const Channel& made = next.emplace_back(Channel{scale * factor, shift * factor + addend});
      if (!made.can_fold()) return false;
    }
    channels = std::move(next);
    return true;
  }

  ValueId scaled_weight(const Value& given, const std::vector<Channel>& channels) {
    const NewFloats weight = add_floats(graph_, host_, given.shape);
    copy_floats(given, weight.data);
    graph_.values[given.base].constant.reset();
    const std::int64_t count = *product(given.shape).constant() / std::ssize(channels);
    for (std::int64_t channel = 0; channel < std::ssize(channels); ++channel) {
      for (float& value : std::span(weight.data + channel * count, count)) {
        value = static_cast<float>(value * channels[channel].scale);
      }
    }
    return weight.id;
  }

  /// `factors` may be null.
  ValueId add_vector(const std::vector<Channel>& channels, double Channel::* field,
                     const Value* factors) {
    const NewFloats made = add_floats(graph_, host_, {std::ssize(channels)});
    std::fill_n(made.data, channels.size(), 1.0F);
    if (factors != nullptr) copy_floats(*factors, made.data);
    for (std::size_t at = 0; at < channels.size(); ++at)
      made.data[at] = static_cast<float>(made.data[at] * channels[at].*field);
    return made.id;
  }

  /// A narrow weight would be rounded a second time, so its layer gets the scales as a stage.
  void rewrite(Node& node, const Composite& layer, const std::vector<Channel>& channels) {
    const bool is_narrow = layer.precision != DType::kFloat32;
    const Value& given = *layer.find(Role::kWeight);
    const ValueId weight = is_narrow ? add_view(graph_, given) : scaled_weight(given, channels);
    const ValueId bias = add_vector(channels, &Channel::shift, nullptr);
    const ValueId data = add_view(graph_, *layer.find(Role::kData));
    if (layer.is<Dense>()) {
      node = make_dense(graph_, node.name, data, weight, bias, node.results[0]);
    } else {
      std::vector<std::pair<std::string, Attribute>> settings = std::get<Call>(node.work).arguments;
      std::erase_if(settings, [](const std::pair<std::string, Attribute>& setting) {
        return setting.first == "bias" || setting.first == kPrecisionArgument ||
               setting.second.as<Attribute::Tensor>() != nullptr;
      });
      node = make_call(graph_, node.name, "aten::convolution",
                       {{"input", data}, {"weight", weight}, {"bias", bias}}, std::move(settings),
                       node.results[0]);
    }
    if (!is_narrow) return;
    const ValueId scales = add_vector(channels, &Channel::scale, layer.find(Role::kScale));
    make_narrow(graph_, node, layer.precision, scales);
  }

  Graph& graph_;
  const Host& host_;
  Uses uses_;
  std::vector<bool> folded_;
  std::vector<Rebase> rebased_;
};

}  // namespace

Graph fold_scales(Graph graph, const Host& host) {
  ScaleFolder(graph, host).run();
  return graph;
}

}  // namespace opbridge
