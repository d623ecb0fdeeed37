// The statements that compute a CPU kernel's terms. The loops round them are cpu_kernel's.
//
// Term 5 is `t5` as a vector, `r5` as a value of its row, and `s5` as a vector of one lane.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "graph/codegen/cpu/cpu_schedule.h"
#include "graph/codegen/text.h"

namespace opbridge {

class CpuTerms {
 public:
  /// Keeps all three references.
  CpuTerms(const CpuSchedule& schedule, SizeNames& sizes, Code& code)
      : schedule_(schedule), fused_(schedule.fused), sizes_(sizes), code_(code) {}

  /// Starts the code for one vector. `sweep` is -1 outside the sweeps. In a tail, only `count`
  /// lanes exist.
  void begin_vector(int sweep, bool is_tail);

  /// Each gives an expression, after writing what that needs.
  [[nodiscard]] std::string vector(TermId term);
  /// The same, but it is computed here even if it is a value of the row.
  [[nodiscard]] std::string compute(TermId term);

  /// Loads come before stores, since a result may overwrite an operand.
  void store(const std::vector<const Fused::Store*>& stores);

  /// The scalars that all lanes share go into a head, which runs once before a stretch of vectors.
  /// The first puts in the tests that set `stop`, where the stretch ends.
  void add_cuts_to_head();
  [[nodiscard]] std::string take_head();

  /// Of a reducer or a row's value, which is an array in a tile.
  [[nodiscard]] std::string row_name(char letter, TermId term) const;
  [[nodiscard]] std::string vector_type(DType dtype) const;
  /// An expression for a new reducer.
  [[nodiscard]] std::string reducer(TermId id) const;

 private:
  [[nodiscard]] std::string scalar(TermId term);
  /// For a term whose code is the same for any number of lanes. `input` gives its inputs.
  [[nodiscard]] std::string arithmetic(TermId term, std::int64_t lanes, const std::string& name,
                                       const std::function<std::string(TermId)>& input, Code& code);
  [[nodiscard]] std::string scalar_value(TermId term, Code& code);
  [[nodiscard]] std::string by_lanes(TermId term);
  [[nodiscard]] std::string guarded(const Fused::Term& load, const std::string& value);
  [[nodiscard]] std::string load(const std::string& from, const Size& stride);
  [[nodiscard]] std::string dot(const Fused::Term& term);
  [[nodiscard]] std::string address(const Fused::Access& access);
  [[nodiscard]] std::string index(const Index& index);
  [[nodiscard]] std::string count() const;
  void store(const Fused::Store& store, std::string value);
  /// A block in which the position along the last axis is that of lane `lane`.
  void in_lane(const std::string& opening, const std::function<void()>& write);

  const CpuSchedule& schedule_;
  const Fused& fused_;
  SizeNames& sizes_;
  Code& code_;
  Code head_;
  int sweep_ = -1;
  bool is_tail_ = false;
  /// The terms that have names in the head, in the code for this vector, and in that for this lane.
  std::set<TermId> in_head_;
  std::set<TermId> in_vector_;
  std::set<TermId> in_lane_;
};

}  // namespace opbridge
