#include "graph/offload/native/native_backend.h"

#include <algorithm>
#include <array>

#include "graph/ir/edit.h"
#include "graph/offload/native/attention_steps.h"
#include "graph/offload/native/convolution.h"
#include "graph/offload/native/epilogue_source.h"
#include "graph/offload/native/matmul.h"
#include "graph/offload/native/separable.h"

namespace opbridge {
namespace {

using Tensors = std::span<const DLTensor* const>;

std::int64_t extent(const Value& value, std::size_t axis) { return *value.shape[axis].constant(); }

/// The constant [output channel][input channel][taps...] as [taps...][input channel][output
/// channel].
std::vector<float> taps_first(Value weight) {
  for (Sizes* sizes : {&weight.shape, &weight.strides}) {
    std::swap((*sizes)[0], (*sizes)[1]);
    std::rotate(sizes->begin(), sizes->begin() + 2, sizes->end());
  }
  return floats_of(weight);
}

/// Each tap's input channels are padded to whole words.
cpu::PackedMatrix pack_taps(const cpu::Machine& machine, const Value& weight,
                            cpu::Precision precision) {
  std::vector<float> taps = taps_first(weight);
  const std::int64_t outputs = extent(weight, 0);
  const std::int64_t given = extent(weight, 1) * outputs;
  const std::int64_t padded = cpu::round_up(extent(weight, 1), per_word(precision)) * outputs;
  if (padded != given) {
    std::vector<float> spread(taps.size() / given * padded);
    for (std::int64_t tap = 0; tap * given < std::ssize(taps); ++tap)
      std::copy_n(&taps[tap * given], given, &spread[tap * padded]);
    taps = std::move(spread);
  }
  return {machine, {taps.data(), outputs}, std::ssize(taps) / outputs, outputs, precision};
}

/// The part of a convolution or a pooling that is known before a run.
class Sliding {
 public:
  template <class Root>
  Sliding(const Composite& composite, const Root& root, const std::vector<std::int64_t>& kernel)
      : epilogue_(composite) {
    for (std::size_t axis = 0; axis < kernel.size(); ++axis) {
      cpu::Slide& slide = axis + 1 == kernel.size() ? windows_.across : windows_.down;
      slide = {.kernel = kernel[axis],
               .stride = root.strides[axis],
               .dilation = root.dilation[axis],
               .padding = root.padding[axis]};
    }
  }

  [[nodiscard]] cpu::Windows operator()(Tensors operands, const DLTensor* output,
                                        std::vector<float>& spare) const {
    const DLTensor* input = operands[0];
    cpu::Windows windows{
        input->shape[0],  windows_.down,    windows_.across,   input->shape[1],
        output->shape[1], values_in(input), values_in(output), epilogue_(operands, spare)};
    for (int axis = 2; axis < input->ndim; ++axis) {
      cpu::Slide& slide = axis + 1 == input->ndim ? windows.across : windows.down;
      slide.input = input->shape[axis];
      slide.output = output->shape[axis];
    }
    return windows;
  }

  [[nodiscard]] bool is_pointwise() const {
    return std::ranges::all_of(std::array{windows_.down, windows_.across}, [](const cpu::Slide& s) {
      return s.kernel == 1 && s.stride == 1 && s.padding == 0;
    });
  }

  [[nodiscard]] const EpilogueSource& epilogue() const { return epilogue_; }

 private:
  cpu::Windows windows_;
  EpilogueSource epilogue_;
};

class ConvolutionStep : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    const Value& weight = *composite.find(Role::kWeight);
    if (!can_run_natively(composite) || !weight.constant || weight.shape.size() > 4) return false;
    const std::int64_t groups = composite.as<Convolution>().groups;
    return groups == 1 ||
           (composite.is_cpu_float32() && extent(weight, 0) == groups && extent(weight, 1) == 1);
  }

  ConvolutionStep(const Composite& composite, const Host& host, bool has_planes = false)
      : machine_(host),
        has_planes_(has_planes),
        sliding_(composite, composite.as<Convolution>(),
                 evaluate(std::span(composite.find(Role::kWeight)->shape).subspan(2), {})),
        channels_(extent(*composite.find(Role::kWeight), 0)) {
    const Value& weight = *composite.find(Role::kWeight);
    if (composite.as<Convolution>().groups == 1) {
      packed_ = pack_taps(machine_, weight, precision_of(composite.precision));
    } else {
      depthwise_ = taps_first(weight);
    }
  }

  void run(Tensors operands, Tensors results, std::span<Buffer> /*returned*/) const override {
    std::vector<float> spare;
    cpu::Windows windows = sliding_(operands, results[0], spare);
    windows.has_planes = has_planes_;
    if (packed_) {
      cpu::convolve(machine_, windows, *packed_);
    } else {
      cpu::convolve_depthwise(machine_, windows, depthwise_.data());
    }
  }

 private:
  friend class SeparableConvolutionStep;

  cpu::Machine machine_;
  bool has_planes_;
  Sliding sliding_;
  std::int64_t channels_;
  std::optional<cpu::PackedMatrix> packed_;
  std::vector<float> depthwise_;
};

/// A bfloat16 convolution of images as they come, with a plane for each colour.
class PlanarConvolutionStep final : public ConvolutionStep {
 public:
  static bool accepts(const Composite& composite) {
    const Value& data = *composite.find(Role::kData);
    return composite.precision == DType::kBFloat16 && (data.shape[1] == 3 || data.shape[1] == 4) &&
           has_strides(data, contiguous_strides(data.shape)) && ConvolutionStep::accepts(composite);
  }

  PlanarConvolutionStep(const Composite& composite, const Host& host)
      : ConvolutionStep(composite, host, /*has_planes=*/true) {}
};

/// A depthwise convolution, with a 1x1 convolution before it, after it, or both.
class SeparableConvolutionStep final : public BackendStep {
 public:
  static std::shared_ptr<const BackendStep> join(const std::shared_ptr<const BackendStep>& first,
                                                 const std::shared_ptr<const BackendStep>& second,
                                                 const Value& between) {
    const Layer earlier = std::dynamic_pointer_cast<const ConvolutionStep>(first);
    const Layer later = std::dynamic_pointer_cast<const ConvolutionStep>(second);
    const auto* pair = dynamic_cast<const SeparableConvolutionStep*>(first.get());
    const auto joined = std::make_shared<SeparableConvolutionStep>();
    if (pair != nullptr && !pair->after_ && is_pointwise(later)) {
      *joined = *pair;
      joined->after_ = later;
    } else if (is_pointwise(earlier) && is_depthwise(later) && is_large(between)) {
      joined->before_ = earlier;
      joined->depthwise_ = later;
    } else if (is_depthwise(earlier) && is_pointwise(later) && is_large(between)) {
      joined->depthwise_ = earlier;
      joined->after_ = later;
    }
    return joined->depthwise_ ? joined : nullptr;
  }

  void run(Tensors operands, Tensors results, std::span<Buffer> /*returned*/) const override {
    std::vector<float> unused;
    const auto pointwise = [&](const Layer& layer) -> std::optional<cpu::Separable::Pointwise> {
      if (!layer) return std::nullopt;
      return {{&*layer->packed_, layer->channels_, layer->sliding_.epilogue()(operands, unused)}};
    };
    cpu::Windows windows = depthwise_->sliding_(operands, results[0], unused);
    windows.input_channels = windows.output_channels = depthwise_->channels_;
    cpu::convolve_separable(
        depthwise_->machine_,
        {pointwise(before_), windows, depthwise_->depthwise_.data(), pointwise(after_)});
  }

 private:
  using Layer = std::shared_ptr<const ConvolutionStep>;

  static bool is_depthwise(const Layer& layer) { return layer && !layer->packed_; }

  static bool is_pointwise(const Layer& layer) {
    return layer && layer->packed_ && layer->packed_->precision() == cpu::Precision::kFloat32 &&
           layer->sliding_.is_pointwise();
  }

  /// Smaller images stay in the cache anyway, and would make too few bands.
  static bool is_large(const Value& images) {
    constexpr std::int64_t kFloats = 128 * 1024;
    return images.shape.size() == 4 &&
           product(std::span(images.shape).subspan(1)).constant() >= kFloats;
  }

  Layer before_;
  Layer depthwise_;
  Layer after_;
};

class MaxPoolStep final : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    return can_run_natively(composite) && composite.results.size() == 1;
  }

  MaxPoolStep(const Composite& composite, const Host& host)
      : machine_(host),
        sliding_(composite, composite.as<MaxPool>(), composite.as<MaxPool>().size) {}

  void run(Tensors operands, Tensors results, std::span<Buffer> /*returned*/) const override {
    std::vector<float> unused;
    cpu::max_pool(machine_, sliding_(operands, results[0], unused));
  }

 private:
  cpu::Machine machine_;
  Sliding sliding_;
};

/// A dense layer, or a batch of products.
class ProductStep final : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    return can_run_natively(composite) && has_contiguous_rows(&composite.results[0]) &&
           has_contiguous_rows(composite.find(Role::kResidual));
  }

  ProductStep(const Composite& composite, const Host& host)
      : machine_(host), precision_(precision_of(composite.precision)), epilogue_(composite) {
    const Value& weight = *composite.find(Role::kWeight);
    if (!weight.constant) return;
    const std::vector<std::int64_t> strides = evaluate(weight.strides, {});
    const cpu::Matrix matrix =
        right_operand({weight.constant->data, precision_of(weight.dtype)}, strides);
    if (strides.size() == 2) {
      packed_.emplace(machine_, matrix, extent(weight, 1), extent(weight, 0), precision_);
    } else {
      constant_ = matrix;
      owner_ = weight.constant->owner;
    }
  }

  void run(Tensors operands, Tensors results, std::span<Buffer> /*returned*/) const override {
    const DLTensor& a = *operands[0];
    const DLTensor& c = *results[0];
    const int row = a.ndim - 2;
    std::vector<float> spare;
    const cpu::Matmul problem{row == 0 ? 1 : c.shape[0],
                              c.shape[row],
                              c.shape[row + 1],
                              a.shape[row + 1],
                              {values_in(&a), a.strides[row], a.strides[row + 1], a.strides[0]},
                              values_in(&c),
                              c.strides[row],
                              c.strides[0],
                              epilogue_(operands, spare),
                              precision_};
    if (packed_) {
      cpu::matmul(machine_, problem, *packed_);
    } else if (constant_) {
      cpu::matmul(machine_, problem, *constant_);
    } else {
      const DLTensor& b = *operands[1];
      cpu::matmul(machine_, problem, right_operand(values_in(&b), {b.strides, b.strides + b.ndim}));
    }
  }

 private:
  /// A weight is the transpose of it.
  static cpu::Matrix right_operand(cpu::ConstPointer weight,
                                   std::span<const std::int64_t> strides) {
    return {weight, strides.back(), strides[strides.size() - 2], strides[0]};
  }

  cpu::Machine machine_;
  cpu::Precision precision_;
  EpilogueSource epilogue_;
  std::optional<cpu::PackedMatrix> packed_;
  std::optional<cpu::Matrix> constant_;
  std::shared_ptr<const void> owner_;
};

}  // namespace

Backend native_backend() {
  using enum Pattern::Layout;
  using enum Pattern::Epilogue;
  return {.name = "native",
          .priority = 20,
          .follows_dtypes = true,
          .patterns =
              {
                  pattern_of<Convolution, PlanarConvolutionStep>(kPlanesToChannelsLast, kAny),
                  pattern_of<Convolution, ConvolutionStep>(kChannelsLast, kAny),
                  pattern_of<MaxPool, MaxPoolStep>(kChannelsLast, kNone),
                  pattern_of<Dense, ProductStep>(kAsGiven, kAny),
                  pattern_of<BatchMatmul, ProductStep>(kAsGiven, kNone),
                  attention_pattern(),
                  attention_backward_pattern(),
              },
          .join = &SeparableConvolutionStep::join};
}

}  // namespace opbridge
