// The classes of <opbridge/graph.h>, and the two functions behind opbridge::tvm_system_library.
#include <c10/core/InferenceMode.h>
#include <opbridge/graph.h>

#include <algorithm>
#include <utility>

#include "bridge/graphs/graph_op.h"
#include "bridge/graphs/handle.h"
#include "bridge/graphs/run.h"
#include "bridge/host/convert.h"
#include "graph/runtime/given_params.h"
#include "graph/tvm/tvm_program.h"
#include "kernels/base/text.h"
#include "kernels/foreign/tvm/tvm_abi.h"
#include "kernels/foreign/tvm/tvm_system.h"

namespace opbridge {
namespace {

namespace fs = std::filesystem;

const Program::Interface& interface_of(const std::shared_ptr<GraphHandle>& graph) {
  return graph->program().interface();
}

std::size_t position_of(const Program::Interface& interface, const std::string& name) {
  const auto found = std::ranges::find(interface.arguments, name, &Program::Argument::name);
  if (found != interface.arguments.end())
    return static_cast<std::size_t>(found - interface.arguments.begin());
  std::vector<std::string> names;
  for (const Program::Argument& input : interface.inputs()) names.push_back(in_quotes(input.name));
  refuse(interface.name, ": it has no input or weight ", in_quotes(name),
         ". Its inputs are: ", join(names), ".");
}

std::size_t checked_input(const Program::Interface& interface, std::size_t position) {
  if (position < interface.input_count) return position;
  refuse(interface.name, ": it has ", interface.input_count, " inputs, so none at position ",
         position, ".");
}

const TvmProgram::Text& tvm_text(const Program& program) {
  if (const auto* tvm = dynamic_cast<const TvmProgram*>(&program)) return tvm->text();
  refuse(program.interface().name,
         ": TVM did not build it, so it has no graph JSON or module name.");
}

/// A tensor from inference mode has none.
std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

GraphExecutor::GraphExecutor(const GraphExecutor& other)
    : graph_(other.graph_),
      device_(other.device_),
      arguments_(other.arguments_),
      outputs_(other.outputs_),
      written_(other.written_) {
  copy_written_weights();
}

void GraphExecutor::copy_written_weights() {
  const c10::InferenceMode ordinary_tensors(false);
  const Program::Interface& interface = interface_of(graph_);
  for (std::size_t number = 0; number < interface.writes.size(); ++number) {
    at::Tensor& weight = arguments_[interface.writes[number]];
    if (interface.writes[number] < interface.input_count || !weight.defined()) continue;
    const bool is_latest = number < written_.size() && written_[number].tensor.is_same(weight) &&
                           written_[number].version == version_of(weight);
    weight = weight.detach().clone();
    if (is_latest) written_[number] = {weight, version_of(weight), written_[number].copy};
  }
}

std::vector<std::string> GraphExecutor::input_names() const {
  std::vector<std::string> names;
  for (const Program::Argument& input : interface_of(graph_).inputs()) names.push_back(input.name);
  return names;
}

void GraphExecutor::set_input(std::size_t position, const at::Tensor& value) {
  check_argument(interface_of(graph_), checked_input(interface_of(graph_), position), value);
  arguments_[position] = value;
}

void GraphExecutor::set_input(const std::string& name, const at::Tensor& value) {
  const std::size_t position = position_of(interface_of(graph_), name);
  check_argument(interface_of(graph_), position, value);
  arguments_[position] = value;
}

at::Tensor GraphExecutor::get_input(std::size_t position) const {
  return get_input(
      interface_of(graph_).arguments[checked_input(interface_of(graph_), position)].name);
}

at::Tensor GraphExecutor::get_input(const std::string& name) const {
  const std::size_t position = position_of(interface_of(graph_), name);
  check_argument(interface_of(graph_), position, arguments_[position]);
  return arguments_[position];
}

void GraphExecutor::load_params(const fs::path& path) {
  const Program::Interface& interface = interface_of(graph_);
  const std::vector<StoredTensor> stored = read_params(Source::open(path));
  check_given_params(stored, graph_->program(), interface.arguments);
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : stored) by_name[tensor.name] = &tensor;
  std::vector<at::Tensor> arguments = arguments_;
  for (std::size_t at = 0; at < arguments.size(); ++at) {
    const auto found = by_name.find(interface.arguments[at].name);
    if (found == by_name.end()) continue;
    arguments[at] = read_weight(*found->second, interface.arguments[at])
                        .to(interface.arguments[at].on_cpu ? at::kCPU : device_);
  }
  arguments_ = std::move(arguments);
}

void GraphExecutor::share_params(const GraphExecutor& other) {
  const Program::Interface& interface = interface_of(graph_);
  if (other.graph_->digest() != graph_->digest()) {
    refuse(interface.name, ": it cannot share the weights of another graph, ",
           interface_of(other.graph_).name, ".");
  }
  for (std::size_t at = interface.input_count; at < arguments_.size(); ++at)
    arguments_[at] = other.arguments_[at];
}

void GraphExecutor::run() {
  const Program::Interface& interface = interface_of(graph_);
  outputs_.clear();
  written_.clear();
  const bool all_set =
      std::ranges::all_of(arguments_, [](const at::Tensor& tensor) { return tensor.defined(); });
  if (const auto arguments = borrow(arguments_); !all_set || can_skip_dispatcher(arguments)) {
    const GraphOutputs outputs = graph_->run(arguments);
    outputs_.assign(outputs.begin(), outputs.end());
  } else {
    std::vector<at::Tensor> outputs = call_graph_op(graph_->digest(), arguments_);
    auto value = outputs.begin() + std::ssize(interface.outputs);
    for (const std::size_t at : interface.writes) arguments_[at].copy_(*value++);
    outputs_.assign(outputs.begin(), outputs.begin() + std::ssize(interface.outputs));
  }
  for (const std::size_t at : interface.writes) {
    const at::Tensor& tensor = arguments_[at];
    // Callers refill inputs through plain pointers, and an inference tensor has no version.
    const bool may_change_unseen = at < interface.input_count || tensor.is_inference();
    written_.push_back(
        {tensor, version_of(tensor), may_change_unseen ? tensor.clone() : at::Tensor()});
  }
}

std::size_t GraphExecutor::output_count() const {
  return interface_of(graph_).outputs.size() + interface_of(graph_).writes.size();
}

at::Tensor GraphExecutor::get_output(std::size_t position) const {
  if (position < outputs_.size()) return outputs_[position];
  if (position - outputs_.size() < written_.size()) {
    Written& written = written_[position - outputs_.size()];
    if (written.copy.defined()) return written.copy;
    if (version_of(written.tensor) == written.version) return written.copy = written.tensor.clone();
    refuse(interface_of(graph_).name, ": output ", position,
           " is the new value of a tensor that has been ",
           "changed again since the run. Get the output first.");
  }
  if (position < output_count())
    refuse(interface_of(graph_).name, ": it has no outputs until a run succeeds.");
  refuse(interface_of(graph_).name, ": it has ", output_count(), " outputs, so none at position ",
         position, ".");
}

GraphFactory::GraphFactory(std::shared_ptr<GraphHandle> graph, std::vector<at::Tensor> weights)
    : graph_(std::move(graph)), weights_(std::move(weights)) {}

GraphFactory GraphFactory::load(const fs::path& path, const std::optional<fs::path>& module,
                                const std::optional<fs::path>& params) {
  auto [handle, weights] = load_graph({path, module, params});
  return {std::move(handle), std::move(weights)};
}

GraphFactory GraphFactory::system_library(const std::string& prefix) {
  auto [handle, weights] = load_system_graph(prefix);
  return {std::move(handle), std::move(weights)};
}

std::string GraphFactory::module_name() const { return tvm_text(graph_->program()).module_name; }

std::string GraphFactory::graph_json() const { return tvm_text(graph_->program()).graph_json; }

std::map<std::string, at::Tensor> GraphFactory::params() const {
  std::map<std::string, at::Tensor> params;
  for (std::size_t at = 0; at < weights_.size(); ++at) {
    if (weights_[at].defined()) params[interface_of(graph_).weights()[at].name] = weights_[at];
  }
  return params;
}

GraphFactory GraphFactory::without_params() const {
  return {graph_, std::vector<at::Tensor>(weights_.size())};
}

GraphFactory GraphFactory::with_cuda_graphs() const {
  return {graph_->with_cuda_graphs(), weights_};
}

GraphExecutor GraphFactory::create_executor(std::optional<at::Device> device) const {
  const Program::Interface& interface = interface_of(graph_);
  const at::Device own = to_torch(interface.device);
  if (device && device->type() != own.type()) {
    refuse(interface.name, ": it was built for ", own, ", so it cannot run on ", *device, ".");
  }
  GraphExecutor executor;
  executor.graph_ = graph_;
  executor.device_ = device.value_or(own);
  executor.arguments_.resize(interface.input_count);
  for (const at::Tensor& weight : weights_) {
    const bool moves = weight.defined() && weight.is_cuda();
    executor.arguments_.push_back(moves ? weight.to(executor.device_) : weight);
  }
  executor.copy_written_weights();
  return executor;
}

void GraphFactory::save(const fs::path& path) const { graph_->save(path, weights_); }

void GraphFactory::save_params(const fs::path& path) const { graph_->save_params(path, weights_); }

}  // namespace opbridge

extern "C" {

OPBRIDGE_CORE_API void* opbridge_tvm_service(const char* name) {
  return opbridge::tvm_service(name);
}

OPBRIDGE_CORE_API void opbridge_tvm_register(const char* name, void* address) {
  opbridge::register_system_symbol(name, address);
}
}
