#include "graph/tvm/relay/ops.h"

#include <algorithm>
#include <array>

#include "graph/tvm/relay/composite.h"
#include "graph/tvm/relay/convolution.h"
#include "graph/tvm/relay/matmul.h"
#include "graph/tvm/relay/norms.h"
#include "graph/tvm/relay/pooling.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace relay {
namespace {

ValueId pointwise(Builder& builder, const std::string& op) {
  return builder.unary(op, builder.take());
}

ValueId arithmetic(Builder& builder, const std::string& op) {
  const ValueId first = builder.take();
  return builder.binary(op, first, builder.take());
}

ValueId leaky_relu(Builder& builder) {
  return builder.unary("leaky_relu", builder.take(),
                       {{"negative_slope", {builder.attributes.number("alpha")}}});
}

ValueId convolution(Builder& builder, std::size_t axes, bool transposed) {
  const Image image = convolve(builder, axes, transposed);
  return image.layout.to_stored(image.plain);
}

struct Operator {
  std::string_view name;
  ValueId (*build)(Builder&);
};

/// All that TVM 0.19 offloads to either library, except `nn.batch_norm`, which has three results.
constexpr auto kOperators = std::to_array<Operator>({
    {"abs", [](Builder& b) { return pointwise(b, "abs"); }},
    {"add", [](Builder& b) { return arithmetic(b, "add"); }},
    {"clip", [](Builder& b) { return clip(b, b.take()); }},
    {"exp", [](Builder& b) { return pointwise(b, "exp"); }},
    {"log", [](Builder& b) { return pointwise(b, "log"); }},
    {"multiply", [](Builder& b) { return arithmetic(b, "mul"); }},
    // Halves go to the even neighbour, as they do when oneDNN runs the region.
    {"round", [](Builder& b) { return pointwise(b, "round"); }},
    {"sigmoid", [](Builder& b) { return pointwise(b, "sigmoid"); }},
    {"sqrt", [](Builder& b) { return pointwise(b, "sqrt"); }},
    {"tanh", [](Builder& b) { return pointwise(b, "tanh"); }},
    {"nn.avg_pool2d", [](Builder& b) { return average_pool(b, 2); }},
    {"nn.avg_pool3d", [](Builder& b) { return average_pool(b, 3); }},
    {"nn.batch_matmul", batch_matmul},
    {"nn.conv1d", [](Builder& b) { return convolution(b, 1, false); }},
    {"nn.conv2d", [](Builder& b) { return convolution(b, 2, false); }},
    {"nn.conv2d_transpose", [](Builder& b) { return convolution(b, 2, true); }},
    {"nn.conv3d", [](Builder& b) { return convolution(b, 3, false); }},
    {"nn.conv3d_transpose", [](Builder& b) { return convolution(b, 3, true); }},
    {"nn.dense", dense},
    {"nn.global_avg_pool2d", [](Builder& b) { return global_pool(b, "mean.dim"); }},
    {"nn.global_max_pool2d", [](Builder& b) { return global_pool(b, "amax"); }},
    {"nn.instance_norm", instance_norm},
    {"nn.layer_norm", layer_norm},
    {"nn.leaky_relu", leaky_relu},
    {"nn.max_pool2d", [](Builder& b) { return max_pool(b, 2); }},
    {"nn.max_pool3d", [](Builder& b) { return max_pool(b, 3); }},
    {"nn.relu", [](Builder& b) { return pointwise(b, "relu"); }},
    {"nn.softmax", softmax},
});

std::vector<ValueId> results_of(Builder& builder) {
  const std::string& name = builder.kernel().name;
  if (name == "nn.batch_norm") return batch_norm(builder);
  const auto* known = std::ranges::find(kOperators, name, &Operator::name);
  if (known != kOperators.end()) return {known->build(builder)};
  if (const std::optional<ValueId> result = composite(builder)) return {*result};
  refuse("opbridge does not know the composite or operator ", in_quotes(name), ".");
}

}  // namespace
}  // namespace relay

std::vector<ValueId> add_relay_kernel(Graph& graph, const Region::Node& kernel,
                                      std::vector<ValueId> inputs) {
  relay::Builder builder(graph, kernel, std::move(inputs));
  std::vector<ValueId> results = relay::results_of(builder);
  if (builder.attributes.text("out_dtype", "float32") != "float32")
    builder.attributes.unsupported("out_dtype");
  builder.attributes.check_all_read();
  const auto shape = [&](ValueId id) { return builder.shape(id); };
  if (builder.has_inputs_left() || !std::ranges::equal(results, kernel.shapes, {}, shape))
    builder.misfit();
  return results;
}

}  // namespace opbridge
