#include "graph/passes/pack_arena.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <utility>

namespace opbridge {
namespace {

/// Addresses from `first` up to `second`.
using Range = std::pair<std::size_t, std::size_t>;

/// Keeps `ranges` sorted, and joins those that touch. That is what keeps the lists short.
void insert(std::vector<Range>& ranges, Range added) {
  const auto first = std::ranges::lower_bound(ranges, added.first, {}, &Range::second);
  const auto last = std::ranges::upper_bound(ranges, added.second, {}, &Range::first);
  if (first < last) {
    added = {std::min(added.first, first->first), std::max(added.second, (last - 1)->second)};
  }
  ranges.insert(ranges.erase(first, last), added);
}

/// The addresses in use over any span of steps, as a segment tree.
class Occupancy {
 public:
  explicit Occupancy(std::size_t steps) : leaves_(std::bit_ceil(steps)), nodes_(2 * leaves_) {}

  /// Takes the lowest addresses that are free for the whole lifetime.
  std::size_t place(const Lifetime& buffer) {
    taken_.clear();
    visit(buffer, 1, 0, leaves_, [&](const Span& span, bool is_inside) {
      const std::vector<Range>& ranges = is_inside ? span.ever : span.always;
      taken_.insert(taken_.end(), ranges.begin(), ranges.end());
    });
    std::ranges::sort(taken_);
    std::size_t offset = 0;
    for (const Range& range : taken_) {
      if (range.first >= offset + buffer.bytes) break;
      offset = std::max(offset, range.second);
    }
    visit(buffer, 1, 0, leaves_, [&](Span& span, bool is_inside) {
      insert(span.ever, {offset, offset + buffer.bytes});
      if (is_inside) insert(span.always, {offset, offset + buffer.bytes});
    });
    return offset;
  }

 private:
  struct Span {
    std::vector<Range> always;
    /// Those of `always`, here and in the nodes below.
    std::vector<Range> ever;
  };

  template <class Visitor>
  void visit(const Lifetime& buffer, std::size_t node, std::size_t begin, std::size_t end,
             const Visitor& visitor) {
    if (buffer.last < begin || end <= buffer.first) return;
    const bool is_inside = buffer.first <= begin && end <= buffer.last + 1;
    visitor(nodes_[node], is_inside);
    if (is_inside) return;
    visit(buffer, 2 * node, begin, (begin + end) / 2, visitor);
    visit(buffer, 2 * node + 1, (begin + end) / 2, end, visitor);
  }

  std::size_t leaves_;
  std::vector<Span> nodes_;
  std::vector<Range> taken_;
};

Packing pack_in_order(std::span<const Lifetime> buffers, const std::vector<std::size_t>& order,
                      std::size_t steps) {
  Packing packing{std::vector<std::size_t>(buffers.size())};
  Occupancy occupancy(steps);
  for (const std::size_t at : order) {
    if (buffers[at].bytes == 0) continue;
    packing.offsets[at] = occupancy.place(buffers[at]);
    packing.bytes = std::max(packing.bytes, packing.offsets[at] + buffers[at].bytes);
  }
  return packing;
}

std::size_t peak_of(std::span<const Lifetime> buffers, std::size_t steps) {
  std::vector<std::size_t> live(steps + 1);
  for (const Lifetime& buffer : buffers) {
    live[buffer.first] += buffer.bytes;
    live[buffer.last + 1] -= buffer.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return std::ranges::max(live);
}

}  // namespace

Packing pack_arena(std::span<const Lifetime> buffers) {
  // Few buffers are quick to pack, and one badly placed among them wastes more.
  const int most_attempts = buffers.size() < 500 ? 32 : 4;
  std::size_t steps = 1;
  for (const Lifetime& buffer : buffers) steps = std::max(steps, buffer.last + 1);
  const std::size_t peak = peak_of(buffers, steps);
  const std::size_t good_enough = peak + peak / 20;

  // The largest first is nearly always good. If not, those that stuck out go earlier the next time.
  std::vector<double> urgency;
  for (const Lifetime& buffer : buffers) urgency.push_back(static_cast<double>(buffer.bytes));
  std::vector<std::size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  Packing best{.bytes = SIZE_MAX};
  for (int attempt = 0; attempt < most_attempts && best.bytes > good_enough; ++attempt) {
    std::ranges::stable_sort(order, std::greater<>(), [&](std::size_t at) { return urgency[at]; });
    Packing packing = pack_in_order(buffers, order, steps);
    for (const std::size_t at : order) {
      if (packing.offsets[at] + buffers[at].bytes > good_enough) urgency[at] *= 1.7;
    }
    if (packing.bytes < best.bytes) best = std::move(packing);
  }
  best.peak_bytes = peak;
  return best;
}

}  // namespace opbridge
