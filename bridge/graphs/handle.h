// A loaded graph, known to the whole process by the digest of its content. Traced and exported
// programs hold only that digest, which also keeps PyTorch's caches from serving another graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

#include "bridge/graphs/run.h"
#include "bridge/visibility.h"
#include "graph/runtime/factory.h"

namespace opbridge {

class OPBRIDGE_CORE_API GraphHandle {
 public:
  /// `find` gives the result for as long as something holds it. The digest is computed, unless the
  /// program cannot be written and the caller has another way to tell it from all others.
  static std::shared_ptr<GraphHandle> create(std::shared_ptr<const Program> program,
                                             std::string digest = {});

  /// Throws Error if no such graph is loaded.
  static std::shared_ptr<GraphHandle> find(const std::string& digest);

  /// Keeps the graph until the process ends, for holders of nothing but its digest.
  static void pin(const std::string& digest);

  GraphHandle(const GraphHandle&) = delete;
  GraphHandle& operator=(const GraphHandle&) = delete;
  ~GraphHandle();

  [[nodiscard]] const Program& program() const { return *program_; }
  [[nodiscard]] const std::string& digest() const { return digest_; }

  /// The same program, run by the CUDA-graph executor. Throws Error unless it is for a GPU.
  [[nodiscard]] std::shared_ptr<GraphHandle> with_cuda_graphs() const;
  [[nodiscard]] bool uses_cuda_graphs() const { return cuda_graphs_ != nullptr; }

  [[nodiscard]] GraphOutputs run(GraphArguments arguments) const {
    return run_program(*program_, arguments, cuda_graphs_.get());
  }

  /// A bundle without the weights' values, and the way back from one.
  [[nodiscard]] std::string to_bytes() const;
  static std::shared_ptr<GraphHandle> from_bytes(std::string_view bytes, const std::string& name);

  /// Both take one tensor for each of the program's weights, and replace the file atomically.
  void save(const std::filesystem::path& path, at::TensorList weights) const;
  void save_params(const std::filesystem::path& path, at::TensorList weights) const;

 private:
  GraphHandle(std::shared_ptr<const Program> program, std::string digest);
  static std::shared_ptr<GraphHandle> publish(std::shared_ptr<GraphHandle> handle);

  std::shared_ptr<const Program> program_;
  std::string digest_;
  std::unique_ptr<CudaGraphs> cuda_graphs_;
};

struct LoadedGraph {
  std::shared_ptr<GraphHandle> handle;
  /// One for each of the program's weights.
  std::vector<at::Tensor> weights;
};

[[nodiscard]] OPBRIDGE_CORE_API LoadedGraph load_graph(const GraphFiles& files);
[[nodiscard]] LoadedGraph load_system_graph(const std::string& prefix);

/// On the CPU. Throws Error unless `stored` has the type of `argument`.
[[nodiscard]] at::Tensor read_weight(const StoredTensor& stored, const Program::Argument& argument);

/// As replace_file.
OPBRIDGE_CORE_API void replace_file_with(const std::string& path, std::string_view content);

/// As describe_file.
[[nodiscard]] OPBRIDGE_CORE_API std::string describe_graph_file(const std::string& path,
                                                                bool list_nodes);

}  // namespace opbridge
