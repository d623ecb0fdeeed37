// How a fused node's work is shared among a CPU's threads and lanes. Vectors run along the last
// axis.
//
// Threads share a list of items: the points of the kept axes, and pieces of a long axis.
//
// - If the last axis is reduced, an item is a row, whose results stay in registers. With partial
//   sums, a thread takes whole blocks of rows.
// - If it is kept, an item is a tile of it, with an array of results. A kernel that reduces nothing
//   is the simplest case of that.
// - If every axis is reduced, an item is a fixed share of the outermost, and the shares' results
//   are merged in order. So no result depends on the number of threads.
//
// Tests such as those of `cat` cut the last axis into stretches, within which their answers do not
// change. So a guarded load is still a vector load.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "graph/codegen/loops.h"

namespace opbridge {

struct CpuSchedule {
  /// How a term's vector is made.
  enum class Form : std::uint8_t {
    kUnused,    ///< None is needed. An index may still be made of it.
    kVector,    ///< By vector instructions.
    kScalar,    ///< From one number, so that int64 on the way to it costs the kernel no lanes.
    kEachLane,  ///< One lane at a time.
  };

  struct Counter {
    std::string name;
    Size extent;
  };

  static constexpr std::int64_t kShares = 64;
  /// A larger tensor is unlikely to be in the cache.
  static constexpr double kCachedElements = 1 << 16;

  CpuSchedule(const Fused& work, int vector_bytes);

  [[nodiscard]] bool is_uniform(TermId term) const {
    return (sweeps.axes[term] & sweeps.last_axis) == 0;
  }
  /// Whether a test has one answer for all the lanes of a vector.
  [[nodiscard]] bool is_steady(TermId test) const;
  /// Whether no lane's address can be more than one past the last one's. If the two ends of a
  /// vector are then as far apart as they can be, it is contiguous.
  [[nodiscard]] bool never_leaps(const Index& address) const;
  /// The inputs that a term takes as vectors.
  [[nodiscard]] std::vector<TermId> vector_inputs(TermId term) const;

  /// After arrange_loops.
  Fused fused;
  Sweeps sweeps;
  std::size_t inner;
  std::int64_t lanes = 1;

  bool is_tiled;
  bool is_shared = false;
  /// Two points might store to one place, and the later must win.
  bool is_serial = false;
  std::int64_t tile = 0;
  Size row_size = 1;
  /// Together they number the items. The last runs fastest.
  std::vector<Counter> counters;

  /// The tests that cut the last axis, and how many more vectors the cuts may make of a stretch.
  std::vector<TermId> cutting_tests;
  std::int64_t extra_vectors = 0;
  /// By term.
  std::vector<Form> forms;
  /// For each term that is held in an array for later sweeps, the sweep that computes it.
  std::map<TermId, int> held;
  /// The second sweep finds its row in the cache, and meanwhile asks memory for these of the next.
  /// A tile asks for its pieces of later rows, which lie too far apart for the processor to guess.
  std::vector<Fused::Access> read_ahead;
  /// In vector instructions, for each vector of the domain.
  std::int64_t cost = 0;

 private:
  void find_cutting_tests();
  void choose_forms();
  void choose_lanes(int vector_bytes);
  void choose_items();
  void choose_held_values();
  void choose_read_ahead();
  [[nodiscard]] std::int64_t cost_of(TermId term) const;
};

}  // namespace opbridge
