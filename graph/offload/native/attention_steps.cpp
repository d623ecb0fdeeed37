#include "graph/offload/native/attention_steps.h"

#include <algorithm>
#include <cmath>

#include "graph/offload/native/attention_backward.h"
#include "graph/offload/native/epilogue_source.h"

namespace opbridge {
namespace {

using HeadTensors = std::span<const DLTensor* const>;

/// Broadcasts as a mask does.
template <class Start>
cpu::Heads<Start> heads_of(const DLTensor* tensor) {
  const auto stride = [&](int from_end) {
    const int axis = tensor->ndim - from_end;
    return axis < 0 || tensor->shape[axis] == 1 ? 0 : tensor->strides[axis];
  };
  return {values_in(tensor), stride(4), stride(3), stride(2)};
}

/// With a number for each row.
cpu::Heads<cpu::Pointer> column_of(const DLTensor* tensor) {
  return {values_in(tensor), tensor->strides[0], tensor->strides[1], tensor->strides[2]};
}

/// What both directions share: the query, key and value come first among the operands, and then any
/// mask.
class AttentionInputs {
 public:
  static bool can_read(const Composite& composite) {
    const Sizes& queries = composite.find(Role::kQuery)->shape;
    const Sizes& keys = composite.find(Role::kKey)->shape;
    const Value* mask = composite.find(Role::kMask);
    if (!can_run_natively(composite) || queries.size() != 4 ||
        keys != composite.find(Role::kValue)->shape || keys[0] != queries[0] ||
        (mask != nullptr && mask->shape.back() != keys[2])) {
      return false;
    }
    const bool heads_fit =
        keys[1] == queries[1] || (keys[1].constant() && queries[1].constant() &&
                                  *queries[1].constant() % *keys[1].constant() == 0);
    return heads_fit &&
           std::ranges::all_of(composite.operands, [](const Composite::Operand& operand) {
             return operand.role == Role::kLogSumExp ? operand.value.dtype == DType::kFloat32
                                                     : has_contiguous_rows(&operand.value);
           });
  }

  AttentionInputs(const Composite& composite, Attention settings)
      : settings_(settings),
        precision_(precision_of(composite.precision)),
        has_mask_(composite.find(Role::kMask) != nullptr) {}

  /// There must be at least one head.
  cpu::Attention operator()(HeadTensors operands) const {
    const std::int64_t* query = operands[0]->shape;
    const std::int64_t* key = operands[1]->shape;
    const auto scale = static_cast<float>(settings_.scale.value_or(1 / std::sqrt(query[3])));
    cpu::Attention problem{query[0], query[1], query[1] / key[1],  query[2], key[2],
                           query[3], scale,    settings_.is_causal};
    problem.query = heads_of<cpu::ConstPointer>(operands[0]);
    problem.key = heads_of<cpu::ConstPointer>(operands[1]);
    problem.value = heads_of<cpu::ConstPointer>(operands[2]);
    problem.precision = precision_;
    if (has_mask_) problem.mask = heads_of<cpu::ConstPointer>(operands[3]);
    return problem;
  }

 private:
  Attention settings_;
  cpu::Precision precision_;
  bool has_mask_;
};

class AttentionStep final : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    return AttentionInputs::can_read(composite) && has_contiguous_rows(&composite.results[0]) &&
           (composite.results.size() == 1 || composite.results[1].dtype == DType::kFloat32);
  }

  AttentionStep(const Composite& composite, const Host& host)
      : machine_(host), inputs_(composite, composite.as<Attention>()) {}

  void run(HeadTensors operands, HeadTensors results,
           std::span<Buffer> /*returned*/) const override {
    if (operands[1]->shape[1] == 0) return;
    cpu::Attention problem = inputs_(operands);
    problem.output = heads_of<cpu::Pointer>(results[0]);
    if (results.size() > 1) problem.log_sum_exp = column_of(results[1]);
    cpu::attend(machine_, problem);
  }

 private:
  cpu::Machine machine_;
  AttentionInputs inputs_;
};

class AttentionBackwardStep final : public BackendStep {
 public:
  static bool accepts(const Composite& composite) {
    const auto is_shaped_as = [](const Value& result, const Composite::Operand& input) {
      return has_contiguous_rows(&result) && result.shape == input.value.shape;
    };
    const Sizes& queries = composite.find(Role::kQuery)->shape;
    return AttentionInputs::can_read(composite) &&
           composite.find(Role::kOutput)->shape == queries &&
           composite.find(Role::kGradient)->shape == queries &&
           composite.find(Role::kLogSumExp)->shape == Sizes(queries.begin(), queries.end() - 1) &&
           std::ranges::equal(composite.results, std::span(composite.operands).first(3),
                              is_shaped_as);
  }

  AttentionBackwardStep(const Composite& composite, const Host& host)
      : machine_(host), inputs_(composite, composite.as<AttentionBackward>().forward) {}

  void run(HeadTensors operands, HeadTensors results,
           std::span<Buffer> /*returned*/) const override {
    if (operands[1]->shape[1] == 0) return;
    const HeadTensors saved = operands.last(3);
    cpu::AttentionGradients problem{inputs_(operands), heads_of<cpu::ConstPointer>(saved[2]),
                                    heads_of<cpu::Pointer>(results[0]),
                                    heads_of<cpu::Pointer>(results[1]),
                                    heads_of<cpu::Pointer>(results[2])};
    problem.forward.output = heads_of<cpu::Pointer>(saved[0]);
    problem.forward.log_sum_exp = column_of(saved[1]);
    cpu::attend_backward(machine_, problem);
  }

 private:
  cpu::Machine machine_;
  AttentionInputs inputs_;
};

}  // namespace

Pattern attention_pattern() {
  return pattern_of<Attention, AttentionStep>(Pattern::Layout::kAsGiven, Pattern::Epilogue::kNone);
}

Pattern attention_backward_pattern() {
  return pattern_of<AttentionBackward, AttentionBackwardStep>(Pattern::Layout::kAsGiven,
                                                              Pattern::Epilogue::kNone);
}

}  // namespace opbridge
