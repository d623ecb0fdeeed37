#include "bridge/graphs/graph_op.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/functorch/PlumbingHelper.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "bridge/graphs/handle.h"
#include "bridge/graphs/run.h"
#include "bridge/host/convert.h"
#include "bridge/ops/missing_gradient.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

using Tensors = std::vector<at::Tensor>;

/// The op changes nothing. It writes to copies, and returns those after the results.
Tensors run_real(const std::string& digest, at::TensorList arguments) {
  const std::shared_ptr<GraphHandle> handle = GraphHandle::find(digest);
  const Program::Interface& interface = handle->program().interface();
  check_argument_count(interface, arguments.size());
  auto given = borrow(arguments);
  Tensors written;
  written.reserve(interface.writes.size());
  for (const std::size_t at : interface.writes) check_argument(interface, at, arguments[at]);
  if (!interface.writes.empty()) check_writes(interface, given);
  for (const std::size_t at : interface.writes)
    given[at] = &written.emplace_back(arguments[at].clone());
  GraphOutputs outputs = handle->run(given);
  outputs.append(written.begin(), written.end());
  return {std::make_move_iterator(outputs.begin()), std::make_move_iterator(outputs.end())};
}

struct SymbolicArithmetic {
  at::TensorList inputs;

  [[nodiscard]] c10::SymInt extent(std::int64_t input, std::int64_t axis) const {
    return inputs.at(static_cast<std::size_t>(input)).sym_size(axis);
  }

  static c10::SymInt apply(Size::Op op, const c10::SymInt& left, const c10::SymInt& right) {
    using enum Size::Op;
    switch (op) {
      case kAdd:
        return left + right;
      case kSubtract:
        return left - right;
      case kMultiply:
        return left * right;
      case kMin:
        return left.min(right);
      case kMax:
        return left.max(right);
      case kScale:
        return scale(left, std::bit_cast<double>(right.expect_int()));
      default:
        return floor_divide(left, right);
    }
  }

  static c10::SymInt scale(const c10::SymInt& size, double factor) {
    const c10::SymFloat real = c10::SymFloat(size) * factor;
    if (real.is_symbolic()) return c10::SymInt(real.toSymNodeImpl()->floor());
    return static_cast<std::int64_t>(std::floor(real.expect_float()));
  }

  /// SymInt's division rounds down if it is symbolic, but towards zero if it is not.
  static c10::SymInt floor_divide(const c10::SymInt& left, const c10::SymInt& right) {
    const auto top = left.maybe_as_int();
    const auto bottom = right.maybe_as_int();
    if (!top || !bottom) return left / right;
    if (*bottom == 0) refuse("opbridge::run_graph: an output's size divides by an extent of 0.");
    return *top / *bottom - (*top % *bottom != 0 && (*top < 0) != (*bottom < 0) ? 1 : 0);
  }
};

at::Tensor fake_output(const Program::Output& output, at::TensorList inputs) {
  std::vector<c10::SymInt> shape;
  for (const Size& extent : output.shape) {
    shape.push_back(extent.fold<c10::SymInt>(SymbolicArithmetic{inputs}));
  }
  std::vector<c10::SymInt> strides(shape.size());
  c10::SymInt stride = 1;
  for (std::size_t at = shape.size(); at-- != 0;) {
    const std::size_t axis =
        output.axis_order.empty() ? at : static_cast<std::size_t>(output.axis_order[at]);
    strides[axis] = stride;
    stride *= shape[axis].max(1);
  }
  return at::detail::empty_strided_symint_meta(shape, strides, to_torch(output.dtype));
}

/// Tracers keep every length of 0 or 1 as a plain number.
const std::vector<Program::Output>& outputs_for(const Program::Interface& interface,
                                                at::TensorList arguments) {
  const auto takes = [](const Program::Argument& wanted, const at::Tensor& given) {
    return std::ranges::equal(
        wanted.shape, given.sym_sizes(), [](std::int64_t extent, const c10::SymInt& size) {
          const std::optional<std::int64_t> known = size.maybe_as_int();
          return extent == Program::kAnySize ? known.value_or(2) >= 2 : known == extent;
        });
  };
  for (const Program::Alternative& other : interface.alternatives) {
    if (std::ranges::equal(other.arguments, arguments, takes)) return other.outputs;
  }
  return interface.outputs;
}

/// A tracer takes the outputs to be on the arguments' device, and a meta kernel cannot correct it.
void check_devices_can_be_traced(const Program::Interface& interface) {
  if (interface.device.device_type == kDLCPU) return;
  const bool assumed = std::ranges::all_of(interface.arguments, &Program::Argument::on_cpu);
  if (std::ranges::count(interface.outputs, !assumed, &Program::Output::on_cpu) == 0) return;
  refuse(interface.name,
         ": its outputs are not on its inputs' device, so it cannot be traced. Call it outside "
         "the traced code, or under torch.compiler.disable.");
}

Tensors run_meta(const std::string& digest, at::TensorList arguments) {
  GraphHandle::pin(digest);  // What is being traced will outlive the module.
  const Program::Interface& interface = GraphHandle::find(digest)->program().interface();
  check_argument_count(interface, arguments.size());
  check_devices_can_be_traced(interface);
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    // A real tensor beside a meta one would otherwise give a result with no data, and no error.
    if (!arguments[at].key_set().has_backend(c10::BackendComponent::MetaBit) &&
        !arguments[at].key_set().has(c10::DispatchKey::Python)) {
      for (std::size_t real = 0; real < arguments.size(); ++real)
        check_argument(interface, real, arguments[real]);
    }
    check_traced_argument(interface, at, arguments[at]);
  }
  Tensors outputs;
  for (const Program::Output& output : outputs_for(interface, arguments))
    outputs.push_back(fake_output(output, arguments));
  for (const std::size_t at : interface.writes) outputs.push_back(at::empty_like(arguments[at]));
  return outputs;
}

/// What asking for a gradient would raise, or nothing if none can be asked for.
std::string missing_derivative(const Program::Interface& interface, at::TensorList arguments) {
  check_argument_count(interface, arguments.size());
  const auto no_derivative = [&](std::size_t at) {
    return concat(interface.name, ": a derivative is needed for ",
                  in_quotes(interface.arguments[at].name),
                  ", but the graph has only a forward pass. Detach that tensor, or run the graph "
                  "under torch.no_grad().");
  };
  std::string message;
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    if (!arguments[at].defined()) check_argument(interface, at, arguments[at]);
    if (arguments[at]._fw_grad(/*level=*/0).defined()) refuse(no_derivative(at));
    if (message.empty() && arguments[at].requires_grad() && c10::GradMode::is_enabled())
      message = no_derivative(at);
  }
  return message;
}

void attach_missing_gradients(at::TensorList results, at::TensorList arguments,
                              const std::string& message) {
  for (const at::Tensor& result : results) {
    if (message.empty() || !(result.is_floating_point() || result.is_complex())) continue;
    attach_missing_gradient(result, arguments, message);
  }
}

Tensors run_with_autograd(const std::string& digest, at::TensorList arguments) {
  const std::string message =
      missing_derivative(GraphHandle::find(digest)->program().interface(), arguments);
  const Tensors outputs = [&] {
    const at::AutoDispatchBelowADInplaceOrView below;
    return call_graph_op(digest, arguments);
  }();
  attach_missing_gradients(outputs, arguments, message);
  return outputs;
}

/// A graph makes no promise about its rows, so it runs once for each item.
Tensors run_batched(const std::string& digest, at::TensorList arguments) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::FuncTorchBatched);
  const auto layer = at::functorch::maybeCurrentDynamicLayer();
  if (!layer) refuse("opbridge::run_graph: an input has escaped from the vmap that batched it.");
  std::vector<std::pair<std::size_t, Tensors>> batched;
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    const auto [value, axis] = at::functorch::unwrapTensorAtLevel(arguments[at], layer->layerId());
    if (axis) batched.emplace_back(at, value.unbind(*axis));
  }
  if (batched.empty()) return call_graph_op(digest, arguments);
  if (batched[0].second.empty()) refuse("opbridge::run_graph: vmap needs at least one item.");
  Tensors item = arguments.vec();
  std::vector<Tensors> pieces;
  for (std::size_t number = 0; number < batched[0].second.size(); ++number) {
    for (const auto& [at, slices] : batched) item[at] = slices[number];
    const Tensors results = call_graph_op(digest, item);
    pieces.resize(results.size());
    for (std::size_t at = 0; at < results.size(); ++at) pieces[at].push_back(results[at]);
  }
  Tensors outputs;
  for (const Tensors& list : pieces)
    outputs.push_back(at::functorch::makeBatched(at::stack(list), 0, layer->layerId()));
  return outputs;
}

std::tuple<std::string, c10::Dict<std::string, at::Tensor>> load(
    const std::string& path, const std::optional<std::string>& module,
    const std::optional<std::string>& params) {
  const LoadedGraph graph = load_graph({path, module, params});
  GraphHandle::pin(graph.handle->digest());
  c10::Dict<std::string, at::Tensor> weights;
  for (const Program::Argument& weight : graph.handle->program().interface().weights()) {
    weights.insert(weight.name, graph.weights[weights.size()]);
  }
  return {graph.handle->digest(), weights};
}

TORCH_LIBRARY_FRAGMENT(opbridge, library) {
  library.def(
      "load_graph(str path, str? module=None, str? params=None) -> (str, Dict(str, Tensor))", load);
  library.def("run_graph(str graph, Tensor[] arguments) -> Tensor[]", {at::Tag::pt2_compliant_tag});
  library.impl("run_graph", c10::DispatchKey::CompositeExplicitAutograd, run_real);
  library.impl("run_graph", c10::kMeta, run_meta);
  library.impl("run_graph", c10::DispatchKey::Autograd, run_with_autograd);
  library.impl("run_graph", c10::DispatchKey::FuncTorchBatched, run_batched);
}

}  // namespace

std::optional<Tensors> run_in_place_with_history(const GraphHandle& graph, const Tensors& arguments,
                                                 const std::vector<std::size_t>& tracked) {
  const std::string message = missing_derivative(graph.program().interface(), arguments);
  Tensors changed;
  for (const std::size_t at : tracked) {
    // Whether these may be written is PyTorch's to say.
    const at::Tensor& tensor = changed.emplace_back(arguments.at(at));
    if (tensor.is_view() || (tensor.is_leaf() && tensor.requires_grad())) return std::nullopt;
  }
  GraphOutputs outputs;
  {
    const c10::AutoGradMode no_grad(false);
    if (!can_skip_dispatcher(borrow(arguments))) return std::nullopt;
    outputs = graph.run(borrow(arguments));
  }
  attach_missing_gradients(outputs, arguments, message);
  attach_missing_gradients(changed, arguments, message);
  return Tensors(outputs.begin(), outputs.end());
}

std::vector<at::Tensor> call_graph_op(const std::string& digest, at::TensorList arguments) {
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("opbridge::run_graph", "");
  torch::jit::Stack stack{digest, arguments};
  op.callBoxed(stack);
  return stack.back().toTensorVector();
}

}  // namespace opbridge
