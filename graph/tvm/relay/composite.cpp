#include "graph/tvm/relay/composite.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "graph/tvm/relay/convolution.h"
#include "graph/tvm/relay/matmul.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge::relay {
namespace {

struct Layer {
  std::string_view name;
  /// 0 for a dense layer.
  std::size_t axes;
  bool transposed = false;
};

constexpr auto kLayers = std::to_array<Layer>({
    {"bnns.conv2d", 2},
    {"bnns.dense", 0},
    {"dnnl.conv1d", 1},
    {"dnnl.conv2d", 2},
    {"dnnl.conv3d", 3},
    {"dnnl.deconv2d", 2, true},
    {"dnnl.deconv3d", 3, true},
    {"dnnl.dense", 0},
});

/// A convolution's stages work on its plain form, where the backends can fuse them.
class CompositeBuilder {
 public:
  explicit CompositeBuilder(Builder& builder)
      : builder_(builder), rest_(builder.kernel().name), is_bnns_(rest_.starts_with("bnns.")) {}

  std::optional<ValueId> run() {
    const auto* layer =
        std::ranges::find_if(kLayers, [&](const Layer& known) { return consume(known.name); });
    if (layer == kLayers.end()) return std::nullopt;
    const bool has_bias = consume("_bias");
    const bool has_sum = consume("_sum");
    const Stage activation = find_activation();
    if (activation == nullptr) return std::nullopt;

    x_ = apply(*layer);
    if (has_bias) x_ = builder_.binary("add", x_, bias());
    if (has_sum) x_ = builder_.binary("add", x_, residual());
    x_ = activation(*this);
    return layout_ ? layout_->to_stored(x_) : x_;
  }

 private:
  using Stage = ValueId (*)(CompositeBuilder&);

  bool consume(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  /// Null if the rest of the name is no activation.
  [[nodiscard]] Stage find_activation() const {
    using Self = CompositeBuilder;
    if (rest_.empty()) return [](Self& self) { return self.x_; };
    if (rest_ == "_relu") return [](Self& self) { return self.unary("relu"); };
    if (rest_ == "_sigmoid") return [](Self& self) { return self.unary("sigmoid"); };
    if (rest_ == "_tanh") return [](Self& self) { return self.unary("tanh"); };
    if (rest_ == "_swish") return [](Self& self) { return self.unary("silu"); };
    if (rest_ == "_clip") return [](Self& self) { return clip(self.builder_, self.x_); };
    if (rest_ == "_gelu") return [](Self& self) { return self.gelu(); };
    if (rest_ == "_mish" && !is_bnns_) return [](Self& self) { return self.mish(); };
    return nullptr;
  }

  ValueId apply(const Layer& layer) {
    if (layer.axes == 0) return dense(builder_);
    const Image image = convolve(builder_, layer.axes, layer.transposed);
    layout_.emplace(image.layout);
    return image.plain;
  }

  ValueId unary(const std::string& op) { return builder_.unary(op, x_); }

  /// Relay broadcasts an operand against the stored form.
  ValueId as_operand(ValueId given) {
    return layout_ ? layout_->to_plain_operand(given, builder_.shape(x_)) : given;
  }

  ValueId operand() { return as_operand(builder_.take()); }

  /// A convolution's bias comes from `add`, which broadcasts, or from `nn.bias_add`, which puts a
  /// vector along the channels. A vector is the latter's in BNNS's patterns and the former's in
  /// oneDNN's, unless `add` could not have taken it.
  ValueId bias() {
    const ValueId given = builder_.take();
    const Integers extents = builder_.shape(given);
    if (!layout_ || extents.size() != 1) return as_operand(given);
    const std::int64_t last = builder_.kernel().shapes[0].back();
    if (!is_bnns_ && (extents[0] == 1 || extents[0] == last)) return as_operand(given);
    Integers along_channels(builder_.shape(x_).size() - 1, 1);
    along_channels[0] = builder_.shape(x_)[1];
    return builder_.reshaped(given, along_channels);
  }

  /// TVM lists a tensor once, however often the composite uses it. The residual of a convolution
  /// has the result's shape, which tells that a missing one is the data. A dense layer's need not.
  ValueId residual() {
    if (builder_.has_inputs_left()) return operand();
    const ValueId data = builder_.first_input();
    if (layout_ && builder_.shape(data) == builder_.kernel().shapes[0]) return as_operand(data);
    refuse(in_quotes(builder_.kernel().name),
           " uses one of its inputs twice, and TVM did not record which.");
  }

  /// BNNS's is the tanh form. oneDNN's takes the constants of x * (erf(x / a) + b) * c as inputs.
  ValueId gelu() {
    if (is_bnns_) return builder_.unary("gelu", x_, {{"approximate", {std::string("tanh")}}});
    const ValueId erf = builder_.unary("erf", builder_.binary("div", x_, operand()));
    const ValueId product = builder_.binary("mul", x_, builder_.binary("add", erf, operand()));
    return builder_.binary("mul", product, operand());
  }

  /// It takes the constant of x * tanh(log(exp(x) + a)) as an input.
  ValueId mish() {
    const ValueId power = unary("exp");
    const ValueId softplus = builder_.unary("log", builder_.binary("add", power, operand()));
    return builder_.binary("mul", x_, builder_.unary("tanh", softplus));
  }

  Builder& builder_;
  /// The part of the name that is still to be read.
  std::string_view rest_;
  bool is_bnns_;
  /// That of the result, if the layer is a convolution.
  std::optional<Layout> layout_;
  ValueId x_ = 0;
};

/// ATen refuses a finite bound that float32 cannot hold.
double clip_bound(Builder& builder, std::string_view name) {
  const double bound = builder.attributes.number(name);
  constexpr double kLargest = std::numeric_limits<float>::max();
  return std::isinf(bound) ? bound : std::clamp(bound, -kLargest, kLargest);
}

}  // namespace

std::optional<ValueId> composite(Builder& builder) { return CompositeBuilder(builder).run(); }

ValueId clip(Builder& builder, ValueId x) {
  const double low = clip_bound(builder, "a_min");
  // Where the bounds cross, Relay gives the lower and ATen the upper.
  const double high = std::max(low, clip_bound(builder, "a_max"));
  return builder.unary("clamp", x, {{"min", {low}}, {"max", {high}}});
}

}  // namespace opbridge::relay
