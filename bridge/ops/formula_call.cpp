#include "bridge/ops/formula_call.h"

#include "bridge/ops/registry.h"
#include "bridge/ops/slot.h"
#include "bridge/steps/tensors.h"

namespace opbridge {
namespace {

template <class Change>
Operands flatten(const Invocation& call, const Change& change) {
  Operands operands;
  for (std::size_t index = 0; index < call.inputs().size(); ++index) {
    const Parameter& parameter = call.signature().parameters[index];
    const c10::IValue& input = call.inputs()[index];
    if (parameter.list) operands.scalars.emplace_back(std::ssize(input.toListRef()));
    for (const c10::IValue& item : items_of(input)) {
      if (parameter.is_tensor()) {
        const at::Tensor* tensor = tensor_in(item);
        operands.tensors.push_back(tensor == nullptr ? at::Tensor() : change(parameter, *tensor));
      } else if (item.isString()) {
        const auto choice = std::ranges::find(parameter.choices, item.toStringRef());
        operands.scalars.emplace_back(choice - parameter.choices.begin());
      } else {
        operands.scalars.push_back(item);
      }
    }
  }
  return operands;
}

/// A tensor that is only read must not change while the call runs.
Operands operands_apart(const Invocation& call) {
  const std::vector<bool> overwritten = inspect_memory(call);
  const BelowAutograd below;
  std::size_t at = 0;
  return flatten(call, [&](const Parameter& /*parameter*/, const at::Tensor& tensor) {
    return overwritten[at++] ? tensor.clone() : tensor;
  });
}

/// The signature may have been reloaded since the formula was traced.
void check_result(const Invocation& call, const RealCall& bound, const Parameter& output,
                  const at::Tensor& result) {
  if (output.is_dynamic() || (result.scalar_type() == bound.dtype_of(output) &&
                              result.sizes() == c10::IntArrayRef(bound.shape_of(output))))
    return;
  refuse(call.definition.name, ": its formula gives '", output.name, "' as ", result.scalar_type(),
         result.sizes(), ", which no longer fits the signature. Define the formula again.");
}

at::Tensor placed(const Invocation& call, const Parameter& output, const at::Tensor& result,
                  const at::Tensor& given) {
  const BelowAutograd below;
  if (given.defined() && given.sizes() != result.sizes()) {
    refuse(call.definition.name, ": its output '", output.name, "' no longer has the shape ",
           given.sizes(), " that tracing gave. Compile the graph again.");
  }
  if (given.defined()) return given.copy_(result);
  const RealCall::Shape strides = RealCall::strides_like(call.inputs()[*output.like].toTensor());
  return result.strides() == c10::IntArrayRef(strides) ? result
                                                       : copy_with_strides(result, strides);
}

template <class Body>
auto invoke(const std::string& op, torch::jit::Stack& inputs, const Body& body) {
  const Definition* definition = find_definition(op);
  if (definition == nullptr) refuse(op, ": its module was reloaded, and no longer has this op.");
  TORCH_CHECK(inputs.size() == definition->signature.input_count);
  const Invocation call{*definition, *definition->op->handle, c10::DispatchKeySet::FULL, inputs,
                        false};
  autocast_inputs(call);
  return body(call);
}

}  // namespace

Operands operands_of(const Invocation& call) {
  return flatten(call, [](const Parameter& /*parameter*/, const at::Tensor& x) { return x; });
}

Operands operands_to_keep(const Invocation& call) {
  return flatten(call, [&](const Parameter& parameter, const at::Tensor& tensor) {
    const at::Tensor kept = parameter.nograd ? tensor.detach() : tensor;
    return call.signature().has_mut ? kept.clone() : kept;
  });
}

void run_formula(const Invocation& call, const RealCall& bound,
                 std::span<const at::Tensor> outputs) {
  const Definition& definition = call.definition;
  const FormulaPointer formula = definition.op->formula();
  if (!formula || call.returns_saved)
    TORCH_CHECK_NOT_IMPLEMENTED(false, definition.name, ": ",
                                definition.variants.explain_miss(bound.variant_key()));
  Results computed =
      formula->run(call.signature().has_mut ? operands_apart(call) : operands_of(call));
  Results results(call.outputs().size());
  for (std::size_t index = 0, next = 0; index < results.size(); ++index) {
    const Parameter& output = call.outputs()[index];
    if (!output.saved) results[index] = std::move(computed[next++]);
    if (!results[index].defined()) continue;
    check_result(call, bound, output, results[index]);
    const at::Tensor given = index < outputs.size() ? outputs[index] : at::Tensor();
    if (given.defined() || output.like)
      results[index] = placed(call, output, results[index], given);
  }
  call.finish(results);
}

PreparedCall prepare_call(const std::string& op, torch::jit::Stack inputs) {
  return invoke(op, inputs, [](const Invocation& call) {
    if (call.signature().has_random) draw_random_inputs(call);
    const BoundCall<SymbolicSizes> bound(call);
    PreparedCall prepared{call.stack, {}};
    for_each_tensor(call.inputs(), [&](std::size_t index, const at::Tensor& tensor) {
      const Parameter& input = call.signature().parameters[index];
      if (call.signature().broadcast && input.leading && !input.mut)
        prepared.inputs[index] = broadcast_to(bound->leading(), input, tensor);
    });
    for (const Parameter& output : call.outputs()) {
      if (output.saved) continue;
      auto& described = prepared.outputs.emplace_back();
      if (!bound->exists(output)) continue;
      const auto shape = bound.shape_of(output);
      described = {{shape.begin(), shape.end()}, {}, bound.dtype_of(output)};
      if (!output.like) continue;
      const auto strides = bound.strides_like(call.inputs()[*output.like].toTensor());
      described->strides.assign(strides.begin(), strides.end());
    }
    return prepared;
  });
}

Server server_of(const std::string& op, torch::jit::Stack inputs) {
  return invoke(op, inputs, [](const Invocation& call) { return server_of(call); });
}

torch::jit::Stack call_as_declared(const std::string& op, torch::jit::Stack inputs) {
  invoke(op, inputs, [](const Invocation& call) {
    c10::DispatchKeySet keys;
    for_each_tensor(call.inputs(),
                    [&](std::size_t, const at::Tensor& x) { keys = keys | x.key_set(); });
    const c10::DispatchKeySet in_place(
        c10::DispatchKey::ADInplaceOrView);  // It has no such kernel.
    record_declared({call.definition, call.handle, keys - in_place, call.stack, false}, nullptr);
  });
  return inputs;
}

}  // namespace opbridge
