// Graph JSON: parsed, planned, and run with a kernel that touches every byte that it is given.
// The same text also goes to the readers of offloaded regions and of compiled graphs.
#include <cstring>

#include "graph/ir/read.h"
#include "graph/runtime/executor.h"
#include "graph/tvm/region.h"
#include "graph/tvm/tvm_plan.h"
#include "tests/fuzz/attempt.h"
#include "tests/support/fake_host.h"

namespace opbridge {
namespace {

constexpr std::uint64_t kLargestRun = 1 << 16;

int touch(OpbridgeValue* arguments, int* /*codes*/, int count, OpbridgeValue* /*result*/,
          int* /*result_code*/, void* /*context*/) {
  for (int at = 0; at < count; ++at) {
    const auto& tensor = *static_cast<const DLTensor*>(arguments[at].pointer);
    std::size_t bytes = (tensor.dtype.bits + 7U) / 8U;
    for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
    if (bytes != 0) std::memset(tensor.data, 1, bytes);
  }
  return 0;
}

/// Outside `attempt`: a graph that was planned must run.
void run(Plan plan) {
  std::uint64_t total = 0;
  for (const Plan::Storage& storage : plan.storages) total += storage.bytes;
  const testing::FakeHost host;
  const Executor executor(std::move(plan), host);
  if (total > kLargestRun || executor.plan().device.device_type != kDLCPU) return;
  std::vector<Buffer> buffers;
  std::vector<const void*> arguments;
  for (const Plan::ValueId id : executor.plan().arguments) {
    arguments.push_back(
        buffers.emplace_back(host.allocate(spanned_bytes(executor.plan()[id]), kCpu)).data);
  }
  std::vector<Buffer> outputs(executor.plan().outputs.size());
  executor.run(arguments, outputs);
}

void fuzz(std::string_view text) {
  testing::attempt([&] { return read_region(text); });
  const std::vector<std::size_t> bytes{12, 4096};
  testing::attempt([&] { return read_graph(text, std::vector<Constant>(2), bytes, "input"); });
  std::optional<Plan> plan;
  testing::attempt([&] {
    const TvmGraph graph = parse_tvm_graph(text, "input");
    TvmArguments arguments;
    for (const std::uint32_t entry : graph.arguments) {
      (graph.name_of(entry).starts_with('p') ? arguments.weights : arguments.inputs)
          .push_back(entry);
    }
    plan = plan_tvm_graph(graph, arguments,
                          {"kernels", [](const std::string&) { return Kernel{touch}; }}, "input");
  });
  if (plan) run(*std::move(plan));
}

}  // namespace
}  // namespace opbridge

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {  // NOLINT(*-naming)
  opbridge::fuzz({data, size});
  return 0;
}
