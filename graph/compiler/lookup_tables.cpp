#include "graph/compiler/lookup_tables.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "graph/bundle/bundle.h"
#include "graph/ir/edit.h"
#include "graph/ir/match.h"
#include "graph/ir/uses.h"
#include "graph/runtime/plan.h"
#include "kernels/base/brief_lock.h"
#include "kernels/base/digest.h"

namespace opbridge {
namespace {

constexpr std::size_t kLeastTableBytes = std::size_t{4} << 20;

/// Memory that is filled from a file a block at a time. The file is not simply mapped, since
/// whoever overwrote it would then change results, or crash the process.
class StoredTable {
 public:
  StoredTable(const Source& source, const Host& host)
      : source_(source.without_descriptor()),
        memory_(allocate_constant(host, source.size())),
        is_read_((source.size() + kBlock - 1) / kBlock) {
    madvise(memory_.get(), source.size(), MADV_NOHUGEPAGE);
    source.for_each_chunk([&](std::string_view chunk) {
      for (std::size_t at = 0; at < chunk.size(); at += kBlock)
        checksums_.push_back(xxh64(chunk.substr(at, kBlock)));
    });
  }

  [[nodiscard]] Constant constant() const { return {memory_.get(), memory_}; }

  void fetch(std::size_t offset, std::size_t bytes) {
    for (std::size_t block = offset / kBlock; block * kBlock < offset + bytes; ++block) {
      if (is_read_[block].load(std::memory_order_acquire)) continue;
      const std::size_t start = block * kBlock;
      const std::string content = read_again(
          {source_.slice(start, std::min(kBlock, source_.size() - start)), checksums_[block]});
      const auto lock = lock_briefly(this);
      if (is_read_[block]) continue;
      content.copy(static_cast<char*>(memory_.get()) + start, content.size());
      is_read_[block].store(true, std::memory_order_release);
    }
  }

 private:
  /// It divides the size of a Source's chunks.
  static constexpr std::size_t kBlock = std::size_t{8} << 10;

  Source source_;
  std::shared_ptr<void> memory_;
  std::vector<std::atomic<bool>> is_read_;
  std::vector<std::uint64_t> checksums_;
};

/// Copies indices, which the lookup then reads, and so must wait for. The lookup refuses any that
/// is out of range.
class FetchRows final : public BackendStep {
 public:
  FetchRows(std::shared_ptr<StoredTable> table, const Value& value)
      : table_(std::move(table)),
        rows_(*value.shape[0].constant()),
        row_bytes_(spanned_bytes(value, {}) / rows_) {}

  void run(std::span<const DLTensor* const> operands, std::span<const DLTensor* const> results,
           std::span<Buffer> /*returned*/) const override {
    if (operands[0]->dtype.bits == 64) {
      walk(*operands[0], 0, static_cast<const std::int64_t*>(operands[0]->data),
           static_cast<std::int64_t*>(results[0]->data));
    } else {
      walk(*operands[0], 0, static_cast<const std::int32_t*>(operands[0]->data),
           static_cast<std::int32_t*>(results[0]->data));
    }
  }

 private:
  template <class Integer>
  Integer* walk(const DLTensor& indices, int axis, const Integer* from, Integer* to) const {
    if (axis == indices.ndim) {
      *to = *from;
      if (table_ && *to >= 0 && *to < rows_) table_->fetch(*to * row_bytes_, row_bytes_);
      return to + 1;
    }
    for (std::int64_t i = 0; i < indices.shape[axis]; ++i)
      to = walk(indices, axis + 1, from + i * indices.strides[axis], to);
    return to;
  }

  /// Null if the table is in memory.
  std::shared_ptr<StoredTable> table_;
  std::int64_t rows_;
  std::size_t row_bytes_;
};

class Fetcher {
 public:
  Fetcher(Graph& graph, const UnreadConstants& unread, const Host& host)
      : graph_(graph), unread_(unread), host_(host), varies_(graph.values.size()) {}

  void run() {
    for (const Graph::Argument& argument : graph_.arguments) varies_[argument.value] = true;
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const bool varies = std::ranges::any_of(
          node.operands, [&](ValueId id) { return varies_[graph_.values[id].base]; });
      for (const ValueId id : node.results) varies_[id] = varies;
      // Rows at fixed positions are folded into constants instead.
      if (varies && std::get<Call>(node.work).traits->looks_up_rows) defer(node);
      graph_.nodes.push_back(std::move(node));
    }
  }

 private:
  struct Table {
    ValueId value;
    std::shared_ptr<const BackendStep> step;
  };

  void defer(Node& node) {
    const Call& call = std::get<Call>(node.work);
    ValueId& table_id = node.operands[call.tensor("weight")->position];
    ValueId& indices_id = node.operands[call.tensor("indices")->position];
    const Value table = graph_.values[table_id];
    const Value indices = graph_.values[indices_id];
    if (!graph_.values[table.base].constant || !covers_base(graph_, table) ||
        !has_strides(table, contiguous_strides(table.shape)) ||
        spanned_bytes(table, {}) < kLeastTableBytes) {
      return;
    }
    const Table opened = open(table);
    const ValueId copy =
        graph_.add(indices.dtype, indices.shape, contiguous_strides(indices.shape));
    const Offloaded work{.name = "fetch_rows",
                         .step = opened.step,
                         .takes_channels_last = {false},
                         .rounds = {false}};
    graph_.nodes.push_back({work.name, {indices_id}, {copy}, work, node.modules});
    table_id = opened.value;
    indices_id = copy;
    match_call(graph_, node);
  }

  /// The lookups get a value of their own, since a layer may share the table, and pack it.
  Table open(const Value& table) {
    Constant constant = *graph_.values[table.base].constant;
    std::shared_ptr<StoredTable>& stored = stored_[constant.data];
    if (const auto source = unread_.find(constant.data); source != unread_.end()) {
      if (!stored) stored = std::make_shared<StoredTable>(source->second, host_);
      constant = stored->constant();
    }
    const ValueId own = graph_.add(table.dtype, table.shape, table.strides);
    graph_.values[own].constant = constant;
    return {own, std::make_shared<const FetchRows>(stored, table)};
  }

  Graph& graph_;
  const UnreadConstants& unread_;
  const Host& host_;
  /// By the imported values: whether one depends on an argument.
  std::vector<bool> varies_;
  std::map<const void*, std::shared_ptr<StoredTable>> stored_;
};

}  // namespace

Graph fetch_constants(Graph graph, const UnreadConstants& unread, const Host& host) {
  if (graph.device.device_type == kDLCPU) Fetcher(graph, unread, host).run();
  const Uses uses(graph);
  UnreadConstants left = unread;
  for (ValueId id = 0; id < graph.values.size(); ++id) {
    std::optional<Constant>& constant = graph.values[id].constant;
    if (constant && uses.count(id) == 0) constant.reset();
    if (const auto source = constant ? left.extract(constant->data) : UnreadConstants::node_type())
      source.mapped().read(0, const_cast<void*>(constant->data), source.mapped().size());
  }
  return graph;
}

}  // namespace opbridge
