#include "graph/backends/relay_ops.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>

#include "graph/ir/edit.h"
#include "kernels/base/error.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

using Integers = std::vector<std::int64_t>;
using NamedValues = std::vector<std::pair<std::string, ValueId>>;
using Settings = std::vector<std::pair<std::string, Attribute>>;

Attribute list_of(const Integers& integers) {
  Attribute::List items;
  for (const std::int64_t integer : integers) items.push_back({Size(integer)});
  return {std::move(items)};
}

/// How a window slides over the two last axes of an NCHW image.
struct RelayWindow {
  Integers kernel, strides, dilation;
  /// Top, left, bottom, right.
  Integers padding;
  bool rounds_up = false;

  /// The result's, for an image of `shape`.
  [[nodiscard]] Integers shape_for(Integers shape) const {
    for (std::size_t axis = 0; axis < 2; ++axis) {
      const std::int64_t room = padded(shape, axis) - reach(axis, 1);
      shape[2 + axis] =
          room < 0 ? 0 : (room + (rounds_up ? strides[axis] - 1 : 0)) / strides[axis] + 1;
    }
    return shape;
  }

  /// What rounding up adds to the padding.
  [[nodiscard]] Integers overhang(const Integers& shape) const {
    const auto along = [&](std::size_t axis) {
      return std::max<std::int64_t>(0,
                                    reach(axis, shape_for(shape)[2 + axis]) - padded(shape, axis));
    };
    return {0, 0, along(0), along(1)};
  }

  [[nodiscard]] bool is_symmetric() const {
    return padding[0] == padding[2] && padding[1] == padding[3];
  }

  [[nodiscard]] std::int64_t padded(const Integers& shape, std::size_t axis) const {
    return shape[2 + axis] + padding[axis] + padding[2 + axis];
  }

  [[nodiscard]] std::int64_t reach(std::size_t axis, std::int64_t outputs) const {
    return (outputs - 1) * strides[axis] + (kernel[axis] - 1) * dilation[axis] + 1;
  }
};

class KernelTranslator {
 public:
  KernelTranslator(Graph& graph, const Region::Node& kernel, std::vector<ValueId> inputs)
      : graph_(graph), kernel_(kernel), inputs_(std::move(inputs)) {}

  ValueId run() {
    const std::string_view name = kernel_.name;
    const std::size_t dot = name.find('.') + 1;
    const std::string_view space = name.substr(0, dot);
    const bool is_composite = space == "bnns." || space == "dnnl.";
    if (!is_composite && !space.empty() && space != "nn.") unknown();
    std::string_view rest = name.substr(dot);
    const auto next_word = [&] {
      const std::string_view word = rest.substr(0, is_composite ? rest.find('_') : rest.size());
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      return word;
    };
    const std::string_view root = next_word();
    if (is_composite && root != "conv2d" && root != "dense") unknown();
    ValueId x = apply(root, take());
    while (!rest.empty()) x = stage(next_word(), x);
    if (!image_layout_.empty()) x = permuted(x, "NCHW", image_layout_);
    if (taken_ != inputs_.size() || kernel_.shapes[0] != shape(x)) misfit();
    return x;
  }

 private:
  [[noreturn]] void unknown() const {
    refuse("opbridge does not know the composite or operator ", in_quotes(kernel_.name), ".");
  }

  [[noreturn]] void misfit() const {
    refuse("the inputs, attributes and shape of ", in_quotes(kernel_.name),
           " do not fit each other.");
  }

  [[noreturn]] void unsupported(std::string_view attribute) const {
    const auto found = kernel_.attributes.find(attribute);
    refuse("opbridge cannot run ", in_quotes(kernel_.name), " with ", attribute, " ",
           found == kernel_.attributes.end() ? "unset" : in_quotes(join(found->second)), ".");
  }

  ValueId take() {
    if (taken_ == inputs_.size()) misfit();
    return inputs_[taken_++];
  }

  [[nodiscard]] Integers shape(ValueId id) const { return evaluate(graph_.values[id].shape, {}); }

  [[nodiscard]] std::string text(std::string_view attribute, const std::string& unset) const {
    const auto found = kernel_.attributes.find(attribute);
    return found == kernel_.attributes.end() ? unset : found->second[0];
  }

  [[nodiscard]] double number(std::string_view attribute, const std::string& unset = "") const {
    const std::string given = text(attribute, unset);
    double number = 0;
    const auto [end, error] = std::from_chars(given.data(), given.data() + given.size(), number);
    if (error != std::errc() || end != given.data() + given.size()) unsupported(attribute);
    return number;
  }

  /// A shorter list repeats. Each is at least `least`, which is also what an unset one is.
  [[nodiscard]] Integers integers(std::string_view attribute, std::size_t count,
                                  std::int64_t least) const {
    Integers result(count, least);
    const auto found = kernel_.attributes.find(attribute);
    if (found == kernel_.attributes.end()) return result;
    for (std::size_t at = 0; at < count; ++at) {
      const std::string& given = found->second[at % found->second.size()];
      std::int32_t integer = -1;
      const char* end = std::from_chars(given.data(), given.data() + given.size(), integer).ptr;
      if (integer < least || end != given.data() + given.size() ||
          count % found->second.size() != 0) {
        unsupported(attribute);
      }
      result[at] = integer;
    }
    return result;
  }

  ValueId call(const std::string& op, const NamedValues& tensors, Settings settings,
               const Integers& extents) {
    if (std::ranges::count(extents, 0) != 0) misfit();
    const Sizes sizes(extents.begin(), extents.end());
    const ValueId result = graph_.add(DType::kFloat32, sizes, contiguous_strides(sizes));
    graph_.nodes.push_back(
        make_call(graph_, kernel_.name, "aten::" + op, tensors, std::move(settings), result));
    return result;
  }

  ValueId unary(const std::string& op, ValueId x, Settings settings = {}) {
    return call(op, {{"self", x}}, std::move(settings), shape(x));
  }

  ValueId binary(const std::string& op, ValueId a, ValueId b) {
    Integers longer = shape(a);
    Integers shorter = shape(b);
    if (longer.size() < shorter.size()) std::swap(longer, shorter);
    auto extent = longer.end() - std::ssize(shorter);
    for (const std::int64_t other : shorter) {
      if (*extent == 1) *extent = other;
      if (other != *extent++ && other != 1) misfit();
    }
    return call(op + ".Tensor", {{"self", a}, {"other", b}},
                op == "add" ? Settings{{"alpha", {Size(1)}}} : Settings{}, longer);
  }

  ValueId reshaped(ValueId id, const Integers& extents) {
    if (!has_strides(graph_.values[id], contiguous_strides(graph_.values[id].shape)))
      id = unary("clone", id);
    Value view = graph_.values[id];
    view.shape.assign(extents.begin(), extents.end());
    if (product(view.shape) != product(graph_.values[id].shape)) misfit();
    view.strides = contiguous_strides(view.shape);
    return add_view(graph_, std::move(view));
  }

  /// Each letter names an axis.
  ValueId permuted(ValueId id, std::string_view from, std::string_view to) {
    Value view = graph_.values[id];
    if (view.shape.size() != from.size()) misfit();
    for (std::size_t axis = 0; axis < to.size(); ++axis) {
      view.shape[axis] = graph_.values[id].shape[from.find(to[axis])];
      view.strides[axis] = graph_.values[id].strides[from.find(to[axis])];
    }
    return add_view(graph_, std::move(view));
  }

  [[nodiscard]] std::string layout(std::string_view attribute, const std::string& usual) const {
    std::string given = text(attribute, usual);
    if (!std::ranges::is_permutation(given, usual)) unsupported(attribute);
    return given;
  }

  /// The stages of a composite work in NCHW too, and only its result goes back.
  ValueId image(ValueId x, std::string_view attribute) {
    const std::string given = layout(attribute, "NCHW");
    image_layout_ = layout("out_layout", given);
    return permuted(x, given, "NCHW");
  }

  [[nodiscard]] RelayWindow window(Integers kernel) const {
    return {std::move(kernel), integers("strides", 2, 1), integers("dilation", 2, 1),
            integers("padding", 4, 0), number("ceil_mode", "0") != 0};
  }

  ValueId padded(ValueId x, const Integers& padding, double fill) {
    Integers extents = shape(x);
    for (std::size_t side = 0; side < 4; ++side) extents[2 + side % 2] += padding[side];
    if (extents == shape(x)) return x;
    return call(
        "constant_pad_nd", {{"self", x}},
        {{"pad", list_of({padding[1], padding[3], padding[0], padding[2]})}, {"value", {fill}}},
        extents);
  }

  ValueId apply(std::string_view op, ValueId x) {
    if (op == "conv2d") return convolution(image(x, "data_layout"));
    if (op == "dense") return dense(x);
    if (op == "batch_matmul") return batch_matmul(x);
    if (op == "instance_norm") return instance_norm(x);
    if (op == "max_pool2d" || op == "avg_pool2d")
      return pool(image(x, "layout"), op == "max_pool2d");
    if (op == "global_max_pool2d" || op == "global_avg_pool2d") {
      x = image(x, "layout");
      return call(op == "global_max_pool2d" ? "amax" : "mean.dim", {{"self", x}},
                  {{"dim", list_of({2, 3})}, {"keepdim", {true}}},
                  {shape(x)[0], shape(x)[1], 1, 1});
    }
    if (op == "add" || op == "multiply") return binary(std::string(op.substr(0, 3)), x, take());
    return activation(op, x);
  }

  ValueId stage(std::string_view name, ValueId x) {
    const bool is_image = !image_layout_.empty();
    if (name == "bias")
      return binary("add", x, is_image ? reshaped(take(), {shape(x)[1], 1, 1}) : take());
    if (name == "sum")
      return binary("add", x, is_image ? permuted(take(), image_layout_, "NCHW") : take());
    if (name == "swish") return unary("silu", x);
    if (name != "gelu") return activation(name, x);
    if (kernel_.name.starts_with("bnns."))
      return unary("gelu", x, {{"approximate", {std::string("tanh")}}});
    // oneDNN's pattern takes the three constants of the formula as inputs.
    const ValueId erf = unary("erf", binary("div", x, take()));
    const ValueId product = binary("mul", x, binary("add", erf, take()));
    return binary("mul", product, take());
  }

  ValueId activation(std::string_view name, ValueId x) {
    if (name == "clip")
      return unary("clamp", x, {{"min", {number("a_min")}}, {"max", {number("a_max")}}});
    if (name != "relu" && name != "sigmoid" && name != "tanh") unknown();
    return unary(std::string(name), x);
  }

  ValueId convolution(ValueId x) {
    const ValueId weight = permuted(take(), layout("kernel_layout", "OIHW"), "OIHW");
    const Integers taps = shape(weight);
    const std::int64_t groups = integers("groups", 1, 1)[0];
    if (taps[0] % groups != 0 || shape(x)[1] % groups != 0 || shape(x)[1] / groups != taps[1])
      misfit();
    RelayWindow slide = window({taps[2], taps[3]});
    if (slide.rounds_up) unsupported("ceil_mode");
    if (!slide.is_symmetric()) x = padded(x, std::exchange(slide.padding, Integers(4)), 0);
    Integers extents = slide.shape_for(shape(x));
    extents[1] = taps[0];
    return call("convolution", {{"input", x}, {"weight", weight}},
                {{"bias", {}},
                 {"stride", list_of(slide.strides)},
                 {"padding", list_of({slide.padding[0], slide.padding[1]})},
                 {"dilation", list_of(slide.dilation)},
                 {"transposed", {false}},
                 {"output_padding", list_of({0, 0})},
                 {"groups", {Size(groups)}}},
                extents);
  }

  ValueId dense(ValueId x) {
    const ValueId weight = permuted(take(), "NK", "KN");
    Integers extents = shape(x);
    if (extents.empty() || extents.back() != shape(weight)[0]) misfit();
    const std::int64_t rows = *product(graph_.values[x].shape).constant() / extents.back();
    x = reshaped(x, {rows, extents.back()});
    extents.back() = shape(weight)[1];
    return reshaped(call("mm", {{"self", x}, {"mat2", weight}}, {}, {rows, extents.back()}),
                    extents);
  }

  ValueId batch_matmul(ValueId x) {
    const std::array operands{
        permuted(x, number("transpose_a", "0") != 0 ? "BKM" : "BMK", "BMK"),
        permuted(take(), number("transpose_b", "1") != 0 ? "BNK" : "BKN", "BKN")};
    const Integers left = shape(operands[0]);
    const Integers right = shape(operands[1]);
    const std::int64_t batch = std::max(left[0], right[0]);
    if (left[2] != right[1] || (left[0] != right[0] && std::min(left[0], right[0]) != 1)) misfit();
    for (const ValueId id : operands) {
      Value& view = graph_.values[id];
      if (std::exchange(view.shape[0], batch) != batch) view.strides[0] = 0;
    }
    return call("bmm", {{"self", operands[0]}, {"mat2", operands[1]}}, {},
                {batch, left[1], right[2]});
  }

  ValueId instance_norm(ValueId x) {
    if (number("axis", "1") != 1) unsupported("axis");
    if (shape(x).size() < 3) misfit();
    NamedValues tensors{{"input", x}};
    Settings settings{{"running_mean", {}},        {"running_var", {}},
                      {"momentum", {0.0}},         {"eps", {number("epsilon")}},
                      {"use_input_stats", {true}}, {"cudnn_enabled", {false}}};
    for (const auto& [argument, flag] : {std::pair("weight", "scale"), {"bias", "center"}}) {
      const ValueId given = reshaped(take(), {shape(x)[1]});
      if (number(flag, "1") != 0) {
        tensors.emplace_back(argument, given);
      } else {
        settings.emplace_back(argument, Attribute{});
      }
    }
    return call("instance_norm", tensors, std::move(settings), shape(x));
  }

  /// ATen pads evenly, by at most half a window, and rounds up by another rule. The padding of any
  /// other pooling is written out.
  ValueId pool(ValueId x, bool takes_maxima) {
    RelayWindow slide = window(integers("pool_size", 2, 1));
    if (!takes_maxima && slide.dilation != Integers{1, 1}) unsupported("dilation");
    const bool counts_padding = number("count_include_pad", "0") != 0;
    const Integers overhang = slide.overhang(shape(x));
    const auto pooled = [&](ValueId given) {
      Settings settings{{"kernel_size", list_of(slide.kernel)},
                        {"stride", list_of(slide.strides)},
                        {"padding", list_of({slide.padding[0], slide.padding[1]})}};
      settings.push_back(takes_maxima
                             ? Settings::value_type("dilation", list_of(slide.dilation))
                             : Settings::value_type("count_include_pad", {counts_padding}));
      return call(takes_maxima ? "max_pool2d" : "avg_pool2d", {{"self", given}},
                  std::move(settings), slide.shape_for(shape(given)));
    };
    if (slide.is_symmetric() && overhang == Integers(4) &&
        2 * slide.padding[0] <= slide.kernel[0] && 2 * slide.padding[1] <= slide.kernel[1]) {
      return pooled(x);
    }
    const Integers padding = std::exchange(slide.padding, Integers(4));
    const auto extended = [&](ValueId given, double within, double beyond) {
      return padded(padded(given, padding, within), overhang, beyond);
    };
    constexpr double kLowest = std::numeric_limits<float>::lowest();
    if (takes_maxima) return pooled(extended(x, kLowest, kLowest));
    const Integers plane{1, 1, shape(x)[2], shape(x)[3]};
    const ValueId ones =
        call("ones", {},
             {{"size", list_of(plane)}, {"dtype", {Attribute::Named{"dtype", "float32"}}}}, plane);
    // As in TVM, a window that holds nothing counts as holding one zero.
    const double least = 1 / static_cast<double>(slide.kernel[0] * slide.kernel[1]);
    const ValueId shares =
        unary("clamp_min", pooled(extended(ones, counts_padding ? 1 : 0, 0)), {{"min", {least}}});
    return binary("div", pooled(extended(x, 0, 0)), shares);
  }

  Graph& graph_;
  const Region::Node& kernel_;
  std::vector<ValueId> inputs_;
  std::size_t taken_ = 0;
  /// That of the result, if it is an image.
  std::string image_layout_;
};

}  // namespace

ValueId add_relay_kernel(Graph& graph, const Region::Node& kernel, std::vector<ValueId> inputs) {
  return KernelTranslator(graph, kernel, std::move(inputs)).run();
}

}  // namespace opbridge
