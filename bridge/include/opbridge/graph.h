// Graphs for C++ programs: link opbridge::graphs. No Python is needed.
//
//     const auto factory = opbridge::GraphFactory::load("model.so");
//     opbridge::GraphExecutor executor = factory.create_executor();
//     executor.set_input("data", x);
//     executor.run();
//     at::Tensor y = executor.get_output(0);
//
// Errors are exceptions derived from std::exception.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace opbridge {

class GraphHandle;

/// One set of inputs, weights and outputs, for one thread at a time. Copies run independently:
/// they share the weights that the graph only reads, and copy those that it writes.
class __attribute__((visibility("default"))) GraphExecutor {
 public:
  GraphExecutor(const GraphExecutor& other);
  GraphExecutor(GraphExecutor&&) = default;
  GraphExecutor& operator=(const GraphExecutor& other) { return *this = GraphExecutor(other); }
  GraphExecutor& operator=(GraphExecutor&&) = default;
  ~GraphExecutor() = default;

  /// In the order of their positions. Weights are not listed.
  [[nodiscard]] std::vector<std::string> input_names() const;

  /// Checks the tensor and keeps it, without a copy. A name may also be a weight's.
  void set_input(std::size_t position, const at::Tensor& value);
  void set_input(const std::string& name, const at::Tensor& value);
  [[nodiscard]] at::Tensor get_input(std::size_t position) const;
  [[nodiscard]] at::Tensor get_input(const std::string& name) const;

  /// Sets, for this executor alone, every input and weight that the params file names. If one does
  /// not fit, or a tensor seems misnamed, it throws and sets none.
  void load_params(const std::filesystem::path& path);

  /// Uses the very tensors that `other`, an executor of the same graph, has as its weights.
  void share_params(const GraphExecutor& other);

  /// Changes the inputs and weights that the model writes, in place.
  void run();

  /// The model's results, and then a new value for each tensor that it writes.
  [[nodiscard]] std::size_t output_count() const;
  /// From the latest run. Later runs never change the tensor. A weight's new value is copied when
  /// it is first asked for, and that throws if an op has changed the weight since the run.
  [[nodiscard]] at::Tensor get_output(std::size_t position) const;

 private:
  friend class GraphFactory;
  GraphExecutor() = default;

  /// A tensor that the latest run wrote, its version after that, and its copy once there is one.
  struct Written {
    at::Tensor tensor;
    std::int64_t version = 0;
    at::Tensor copy;
  };

  void copy_written_weights();

  std::shared_ptr<GraphHandle> graph_;
  at::Device device_ = at::kCPU;
  std::vector<at::Tensor> arguments_;
  std::vector<at::Tensor> outputs_;
  mutable std::vector<Written> written_;
};

/// A graph, its kernels and its weights. Safe to use from any thread.
class __attribute__((visibility("default"))) GraphFactory {
 public:
  /// As Python's `opbridge.load_graph`.
  static GraphFactory load(const std::filesystem::path& path,
                           const std::optional<std::filesystem::path>& module = {},
                           const std::optional<std::filesystem::path>& params = {});

  /// A TVM system library that is linked into the program, with opbridge::tvm_system_library.
  static GraphFactory system_library(const std::string& prefix = "");

  /// Both throw unless TVM built the graph.
  [[nodiscard]] std::string module_name() const;
  [[nodiscard]] std::string graph_json() const;

  /// The tensors that this factory's executors share, or start from if the graph writes them.
  [[nodiscard]] std::map<std::string, at::Tensor> params() const;

  /// Its executors get their weights from `load_params`, `share_params` or `set_input`.
  [[nodiscard]] GraphFactory without_params() const;

  /// Its executors capture the graph's launches once, and replay them. Throws unless it is for
  /// CUDA.
  [[nodiscard]] GraphFactory with_cuda_graphs() const;

  /// Throws unless the graph was built for that kind of device. On another GPU than the weights',
  /// the executor has a copy of them.
  [[nodiscard]] GraphExecutor create_executor(std::optional<at::Device> device = {}) const;

  /// A bundle, and a params file. A failure leaves the old file whole.
  void save(const std::filesystem::path& path) const;
  void save_params(const std::filesystem::path& path) const;

 private:
  GraphFactory(std::shared_ptr<GraphHandle> graph, std::vector<at::Tensor> weights);

  std::shared_ptr<GraphHandle> graph_;
  std::vector<at::Tensor> weights_;
};

}  // namespace opbridge
