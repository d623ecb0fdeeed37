#include "bridge/graphs/handle.h"

#include <c10/core/InferenceMode.h>

#include <map>
#include <utility>

#include "bridge/graphs/run.h"
#include "bridge/host/convert.h"
#include "bridge/host/torch_cuda.h"
#include "bridge/host/torch_host.h"
#include "bridge/steps/torch_framework.h"
#include "graph/compiler/compiled_program.h"
#include "graph/runtime/describe.h"
#include "graph/tvm/tvm_program.h"
#include "kernels/base/brief_lock.h"
#include "kernels/base/digest.h"
#include "kernels/base/text.h"

namespace opbridge {
namespace {

/// One row for each kind of graph.
const ProgramReaders& readers() {
  static const ProgramReaders table{
      {std::string(TvmProgram::kKind), TvmProgram::read},
      {std::string(CompiledProgram::kKind),
       [](const Bundle& bundle, const Framework& framework) -> std::shared_ptr<const Program> {
         return std::make_shared<const CompiledProgram>(bundle, framework);
       }},
  };
  return table;
}

struct Table {
  std::multimap<std::string, std::weak_ptr<GraphHandle>> loaded;
  std::map<std::string, std::shared_ptr<GraphHandle>> pinned;
};

Table& table() {
  static auto* const instance = new Table;  // Never destroyed: handles may outlive main.
  return *instance;
}

LoadedGraph with_weights(const Factory& factory, std::string digest = {}) {
  const Program::Interface& interface = factory.program->interface();
  if (factory.weights.size() != interface.weights().size()) {
    refuse(interface.name, ": it was saved without its weights. Pass them as 'params'.");
  }
  if (interface.device.device_type == kDLCUDA && !start_cuda()) {
    refuse(interface.name, ": it was built for CUDA, but PyTorch sees no GPU.");
  }
  const c10::InferenceMode ordinary_tensors(false);  // A later call may write them.
  LoadedGraph graph{GraphHandle::create(factory.program, std::move(digest)), {}};
  for (std::size_t at = 0; at < factory.weights.size(); ++at) {
    graph.weights.push_back(read_weight(factory.weights[at], interface.weights()[at])
                                .to(to_torch(interface.device_of(interface.weights()[at]))));
  }
  return graph;
}

BundleWriter whole_bundle_of(const Program& program) {
  BundleWriter bundle = bundle_of(program);
  program.write_spare_code(bundle);
  return bundle;
}

/// The writer borrows from the result.
std::vector<at::Tensor> add_weights(const Program& program, at::TensorList weights,
                                    BinaryWriter& writer) {
  const Program::Interface& interface = program.interface();
  std::vector<at::Tensor> compact;
  std::vector<const void*> data;
  for (std::size_t at = 0; at < interface.weights().size(); ++at) {
    const at::Tensor weight =
        weights.at(at).defined() ? weights[at].resolve_conj().resolve_neg() : weights[at];
    check_argument(interface, interface.input_count + at, weight);
    data.push_back(compact.emplace_back(weight.cpu().contiguous()).const_data_ptr());
  }
  write_weights(program, data, writer);
  return compact;
}

}  // namespace

GraphHandle::GraphHandle(std::shared_ptr<const Program> program, std::string digest)
    : program_(std::move(program)), digest_(std::move(digest)) {}

GraphHandle::~GraphHandle() {
  const auto lock = lock_briefly(&table());
  auto [at, end] = table().loaded.equal_range(digest_);
  while (at != end) at = at->second.expired() ? table().loaded.erase(at) : std::next(at);
}

std::shared_ptr<GraphHandle> GraphHandle::create(std::shared_ptr<const Program> program,
                                                 std::string digest) {
  if (digest.empty()) digest = digest_of(bundle_of(*program).header());
  // The same bytes on another GPU are another program.
  if (const int gpu = program->interface().device.device_id; gpu > 0) digest += concat("@", gpu);
  return publish(
      std::shared_ptr<GraphHandle>(new GraphHandle(std::move(program), std::move(digest))));
}

std::shared_ptr<GraphHandle> GraphHandle::with_cuda_graphs() const {
  const Program::Interface& interface = program_->interface();
  if (interface.device.device_type != kDLCUDA) {
    refuse(interface.name,
           ": it runs on the CPU, so it cannot be a CUDA graph. Leave out cuda_graph.");
  }
  std::shared_ptr<GraphHandle> handle(
      new GraphHandle(program_, uses_cuda_graphs() ? digest_ : digest_ + "+cuda_graph"));
  handle->cuda_graphs_ =
      std::make_unique<CudaGraphs>(torch_host(), torch_capture_pools(), interface.input_count);
  return publish(std::move(handle));
}

std::shared_ptr<GraphHandle> GraphHandle::publish(std::shared_ptr<GraphHandle> handle) {
  const auto lock = lock_briefly(&table());
  table().loaded.emplace(handle->digest_, handle);
  return handle;
}

std::shared_ptr<GraphHandle> GraphHandle::find(const std::string& digest) {
  const auto lock = lock_briefly(&table());
  for (auto [at, end] = table().loaded.equal_range(digest); at != end; ++at) {
    if (std::shared_ptr<GraphHandle> handle = at->second.lock()) return handle;
  }
  refuse("opbridge::run_graph: the graph ", in_quotes(digest),
         " is not loaded in this process. An exported program names its graph but does not hold "
         "it: call load_graph on the graph's file first, and keep the result.");
}

void GraphHandle::pin(const std::string& digest) {
  const std::shared_ptr<GraphHandle> handle = find(digest);
  const auto lock = lock_briefly(&table());
  table().pinned.try_emplace(digest, handle);
}

std::string GraphHandle::to_bytes() const { return whole_bundle_of(*program_).bytes(); }

std::shared_ptr<GraphHandle> GraphHandle::from_bytes(std::string_view bytes,
                                                     const std::string& name) {
  return create(open_bundle(Source(bytes, name), readers(), torch_framework()).program);
}

void GraphHandle::save(const std::filesystem::path& path, at::TensorList weights) const {
  BundleWriter bundle = whole_bundle_of(*program_);
  const std::vector<at::Tensor> borrowed =
      add_weights(*program_, weights, bundle.section(kWeightsSection));
  bundle.save(path);
}

void GraphHandle::save_params(const std::filesystem::path& path, at::TensorList weights) const {
  BinaryWriter writer;
  const std::vector<at::Tensor> borrowed = add_weights(*program_, weights, writer);
  replace_file(path, writer.pieces());
}

LoadedGraph load_graph(const GraphFiles& files) {
  return with_weights(open_graph(files, readers(), torch_framework()));
}

LoadedGraph load_system_graph(const std::string& prefix) {
  return with_weights(open_system_graph(prefix, torch_framework()), "system library " + prefix);
}

at::Tensor read_weight(const StoredTensor& stored, const Program::Argument& argument) {
  check_stored(stored, argument);
  return adopt(read_stored(stored, torch_host()), {argument.dtype, argument.shape}, kCpu);
}

void replace_file_with(const std::string& path, std::string_view content) {
  replace_file(path, {&content, 1});
}

std::string describe_graph_file(const std::string& path, bool list_nodes) {
  return describe_file(path, list_nodes);
}

}  // namespace opbridge
