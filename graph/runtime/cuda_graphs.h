// The CUDA-graph executor: it captures a plan's launches once, and then replays them.
//
// A capture fixes every address. So weights are read where they are, and moving one makes another
// capture. An input is read in place for as long as it stays at one address, and through a copy
// once it has moved. Outputs are copied out to fresh memory.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "graph/runtime/capture_pool.h"
#include "graph/runtime/executor.h"
#include "kernels/loader/cuda_driver.h"

namespace opbridge {

/// The captures of one program. Any number of threads and streams may use it at once.
class CudaGraphs {
 public:
  /// One serves one plan, on one stream, with one set of weights. The least recently used goes.
  static constexpr std::size_t kMostCaptures = 16;

  /// The arguments after the first `input_count` are weights. `host` must outlive this.
  CudaGraphs(const Host& host, OpenCapturePool open_pool, std::size_t input_count)
      : host_(host), open_pool_(open_pool), input_count_(input_count) {}

  /// As Executor::run. The first two runs of a kind are plain, and the second is then captured.
  /// So are runs inside someone else's capture. Throws Error, naming the node, if capture fails.
  void run(const std::shared_ptr<const Executor>& executor, std::span<const void* const> arguments,
           std::span<Buffer> outputs);

 private:
  class Capture;

  std::shared_ptr<Capture> find(const std::shared_ptr<const Executor>& executor,
                                const CudaStream& stream, std::span<const void* const> arguments);

  const Host& host_;
  OpenCapturePool open_pool_;
  std::size_t input_count_;
  std::mutex mutex_;
  /// The most recently used comes first.
  std::list<std::shared_ptr<Capture>> captures_;
};

}  // namespace opbridge
