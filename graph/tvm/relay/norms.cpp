#include "graph/tvm/relay/norms.h"

namespace opbridge::relay {
namespace {

/// The first three inputs of each norm, and its attributes.
struct Norm {
  Norm(Builder& builder, std::int64_t usual_axis)
      : x(builder.take()),
        axis(builder.attributes.axis(builder.shape(x).size(), usual_axis)),
        epsilon(builder.attributes.number("epsilon", 1e-5)),
        gamma(take_vector(builder)),
        beta(take_vector(builder)) {
    if (!builder.attributes.flag("scale", true)) gamma.reset();
    if (!builder.attributes.flag("center", true)) beta.reset();
  }

  ValueId take_vector(Builder& builder) const {
    const ValueId vector = builder.take();
    if (builder.shape(vector) != Integers{builder.shape(x)[axis]}) builder.misfit();
    return vector;
  }

  /// Calls one of ATen's norms, which all name these arguments alike.
  ValueId call(Builder& builder, const std::string& op, ValueId input, Settings settings) const {
    NamedValues tensors{{"input", input}};
    for (const auto& [argument, vector] : {std::pair("weight", gamma), {"bias", beta}}) {
      if (vector) {
        tensors.emplace_back(argument, *vector);
      } else {
        settings.emplace_back(argument, Attribute{});
      }
    }
    settings.emplace_back("eps", Attribute{epsilon});
    return builder.call(op, tensors, std::move(settings), builder.shape(input));
  }

  ValueId x;
  std::size_t axis;
  double epsilon;
  /// Relay passes both, even where its attributes leave them out.
  std::optional<ValueId> gamma, beta;
};

}  // namespace

/// A scale and a shift, as TVM computes it. Constant ones fold into the layer before.
std::vector<ValueId> batch_norm(Builder& builder) {
  const Norm norm(builder, 1);
  const ValueId mean = norm.take_vector(builder);
  const ValueId variance = norm.take_vector(builder);
  const ValueId widened =
      builder.unary("add.Scalar", variance, {{"other", {norm.epsilon}}, {"alpha", {Size(1)}}});
  ValueId scale = builder.unary("rsqrt", widened);
  if (norm.gamma) scale = builder.binary("mul", scale, *norm.gamma);
  ValueId shift = builder.unary("neg", builder.binary("mul", mean, scale));
  if (norm.beta) shift = builder.binary("add", shift, *norm.beta);

  Integers along_axis(builder.shape(norm.x).size() - norm.axis, 1);
  along_axis[0] = builder.shape(mean)[0];
  const ValueId scaled = builder.binary("mul", norm.x, builder.reshaped(scale, along_axis));
  return {builder.binary("add", scaled, builder.reshaped(shift, along_axis)), mean, variance};
}

/// Relay reduces every axis but the first and `axis`, which may be the first too.
ValueId instance_norm(Builder& builder) {
  const Norm norm(builder, 1);
  const Settings settings{{"running_mean", {}},
                          {"running_var", {}},
                          {"momentum", {0.0}},
                          {"use_input_stats", {true}},
                          {"cudnn_enabled", {false}}};
  const Integers extents = builder.shape(norm.x);
  if (extents.size() < 3) builder.misfit();
  if (norm.axis == 0) {
    Integers batched = extents;
    batched.insert(batched.begin(), 1);
    const ValueId input = builder.reshaped(norm.x, batched);
    return builder.reshaped(norm.call(builder, "instance_norm", input, settings), extents);
  }
  const ValueId input = builder.with_axis_moved(norm.x, norm.axis, 1);
  return builder.with_axis_moved(norm.call(builder, "instance_norm", input, settings), 1,
                                 norm.axis);
}

ValueId layer_norm(Builder& builder) {
  const Norm norm(builder, -1);
  const Integers extents = builder.shape(norm.x);
  const std::size_t last = extents.size() - 1;
  const ValueId result =
      norm.call(builder, "layer_norm", builder.with_axis_moved(norm.x, norm.axis, last),
                {{"normalized_shape", list_of({extents[norm.axis]})}});
  return builder.with_axis_moved(result, last, norm.axis);
}

ValueId softmax(Builder& builder) {
  const ValueId x = builder.take();
  const auto axis = static_cast<std::int64_t>(builder.attributes.axis(builder.shape(x).size(), -1));
  return builder.call("_softmax", {{"self", x}},
                      {{"dim", {Size(axis)}}, {"half_to_float", {false}}}, builder.shape(x));
}

}  // namespace opbridge::relay
