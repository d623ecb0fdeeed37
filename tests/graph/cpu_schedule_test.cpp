#include "graph/codegen/cpu/cpu_schedule.h"

#include <gtest/gtest.h>

namespace opbridge {
namespace {

/// The sums of a contiguous matrix along the axes that are `reduced`.
CpuSchedule schedule_sums(const std::vector<bool>& reduced, DType dtype = DType::kFloat32) {
  using enum Fused::Term::Kind;
  Fused sums{{300, 500}, reduced};
  const Fused::Access element{0, Index::along(0) * 500 + Index::along(1)};
  const TermId load = sums.add({.kind = kLoad, .dtype = dtype, .accesses = {element}});
  const TermId sum = sums.add({.kind = kReduce, .dtype = dtype, .inputs = {load}});
  Index place;
  place.strides = {reduced[0] ? 0 : 1, reduced[1] ? 0 : 1};
  sums.stores.push_back({sum, {1, place}});
  return {sums, 32};
}

TEST(CpuSchedule, ThreadsShareRowsTilesOrFixedShares) {
  const CpuSchedule rows = schedule_sums({false, true});
  EXPECT_FALSE(rows.is_tiled);
  EXPECT_EQ(rows.counters.at(0).extent, 300);

  const CpuSchedule columns = schedule_sums({true, false});
  EXPECT_TRUE(columns.is_tiled);
  EXPECT_EQ(columns.counters.at(0).extent, pieces_of(500, columns.tile));

  const CpuSchedule all = schedule_sums({true, true});
  EXPECT_EQ(all.fused.domain, Sizes{150'000});
  EXPECT_EQ(all.counters.at(0).extent, CpuSchedule::kShares);
}

TEST(CpuSchedule, TheWidestTypeSetsTheLanes) {
  EXPECT_EQ(schedule_sums({false, true}).lanes, 8);
  EXPECT_EQ(schedule_sums({false, true}, DType::kFloat64).lanes, 4);
}

}  // namespace
}  // namespace opbridge
