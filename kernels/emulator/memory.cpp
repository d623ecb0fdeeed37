#include "kernels/emulator/memory.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "kernels/emulator/fault.h"

namespace opbridge::emulator {
namespace {

/// What cudaMalloc promises. As many bytes after each allocation belong to no region.
constexpr std::size_t kSpacing = 256;
/// A stray access within this distance of a region is taken to be meant for it.
constexpr std::size_t kNear = std::size_t{1} << 16;

Region poisoned(Region::Kind kind, std::string name, std::size_t bytes, std::size_t alignment) {
  void* data = nullptr;
  if (bytes > SIZE_MAX / 2 ||
      posix_memalign(&data, std::max(alignment, kSpacing), bytes + kSpacing) != 0) {
    stop("cannot allocate ", bytes, " bytes");
  }
  Region region(kind, std::move(name), std::memset(data, poison_for(0), bytes), bytes);
  region.owner = {data, std::free};
  return region;
}

void fill_with(const Region& region, int byte) {
  std::memset(region.owner.get(), byte, region.bytes);
}

std::size_t distance(const Region& region, const void* address) {
  const std::size_t offset = region.offset_of(address);
  return offset < region.bytes ? 0 : std::min(offset - region.bytes, 0 - offset);
}

}  // namespace

const char* verb_of(Access access) {
  return access == Access::kRead ? "reads" : access == Access::kWrite ? "writes" : "updates";
}

Region::Region(Kind kind, std::string name, const void* data, std::size_t bytes)
    : kind(kind),
      name(std::move(name)),
      begin(data),
      bytes(bytes),
      history(bytes, kind == Kind::kShared) {}

Memory::Memory()
    : dynamic_(poisoned(Region::Kind::kShared, "dynamic shared memory", kMostSharedBytes, 1024)) {}

void Memory::lend(Region::Kind kind, std::string name, const void* data, std::size_t bytes) {
  lent_.emplace_back(kind, std::move(name), data, bytes);
}

void Memory::end_call() {
  lent_.clear();
  recent_ = {};
}

void* Memory::allocate(Region::Kind kind, std::string name, std::size_t bytes,
                       std::size_t alignment) {
  Region region = poisoned(kind, std::move(name), bytes, alignment);
  const void* key = region.begin;
  return allocated_.try_emplace(key, std::move(region)).first->second.owner.get();
}

bool Memory::release(void* data) {
  recent_ = {};
  return allocated_.erase(data) != 0;
}

void Memory::start_launch(std::size_t dynamic_bytes, std::size_t most_shared_bytes, int poison) {
  shared_bytes_ = dynamic_.bytes = dynamic_bytes;
  most_shared_bytes_ = most_shared_bytes;
  has_fence_ = has_signal_ = false;
  poison_ = poison;
  fill_with(dynamic_, poison);
}

void Memory::end_block() {
  for (const Region* region : used_in_block_) fill_with(*region, poison_);
  used_in_block_.clear();
  suspect_.reset();
}

void Memory::end_launch(int next_poison) {
  end_block();
  for (const Region* region : used_in_launch_) fill_with(*region, next_poison);
  used_in_launch_.clear();
}

Region* Memory::search(const void* address, std::size_t bytes, bool is_written) {
  // An input may overlap a tensor that is written, and then the history that counts is the
  // latter's.
  for (const bool wants_writable : {true, is_written}) {
    for (Region& region : lent_) {
      if (region.allows(address, bytes, wants_writable)) return &region;
    }
  }
  if (dynamic_.holds(address, bytes)) return &dynamic_;
  auto found = allocated_.upper_bound(address);
  if (found == allocated_.begin()) return nullptr;
  Region& before = (--found)->second;
  return before.holds(address, bytes) ? &before : nullptr;
}

Region* Memory::find(const void* address, std::size_t bytes, bool is_written) {
  for (Region* region : recent_) {
    if (region != nullptr && region->allows(address, bytes, is_written)) return region;
  }
  Region* found = search(address, bytes, is_written);
  if (found != nullptr) recent_[replaced_++ % recent_.size()] = found;
  return found;
}

Region* Memory::find_global(const void* address, std::size_t bytes, bool is_written) {
  Region* found = find(address, bytes, is_written);
  return found != nullptr && found->kind != Region::Kind::kShared ? found : nullptr;
}

std::string Memory::explain_stray(const void* address, std::size_t bytes) {
  if (const Region* input = find(address, bytes, false)) {
    return concat(input->name, ", which is an input. Mark it mut in the signature");
  }
  const Region* nearest = &dynamic_;
  const auto consider = [&](const Region& region) {
    if (distance(region, address) < distance(*nearest, address)) nearest = &region;
  };
  std::ranges::for_each(lent_, consider);
  for (const auto& [begin, region] : allocated_) consider(region);
  if (distance(*nearest, address) > kNear) {
    return concat(bytes, " bytes at the address ", address, ", which is in no tensor or ",
                  "workspace of this call. Check the index, and that the memory is not the host's");
  }
  return concat(bytes, " bytes at byte ", static_cast<std::ptrdiff_t>(nearest->offset_of(address)),
                " of ", nearest->name, ", which has ", nearest->bytes, ". Check the index, and ",
                "that the memory is not the host's");
}

void Memory::use_shared(const Clock& clock, Region& region) {
  region.block = clock.block();
  used_in_block_.push_back(&region);
  if (&region == &dynamic_ || std::exchange(region.launch, clock.launch()) == clock.launch())
    return;
  used_in_launch_.push_back(&region);
  shared_bytes_ += region.bytes;
  if (shared_bytes_ - dynamic_.bytes > kDefaultSharedBytes) {
    stop("uses ", region.name, ", which takes static shared memory past its limit of ",
         kDefaultSharedBytes, " bytes. Only dynamic shared memory can be larger");
  }
  if (shared_bytes_ > most_shared_bytes_) {
    stop("uses ", region.name, ", which takes static and dynamic shared memory together past ",
         "their limit of ", most_shared_bytes_, " bytes");
  }
}

void Memory::check(const Clock& clock, Access access, const void* address, std::size_t bytes) {
  if (access != Access::kRead) settle(clock);
  Region* region = find(address, bytes, access != Access::kRead);
  if (region == nullptr) stop(verb_of(access), " ", explain_stray(address, bytes));
  if (region->kind == Region::Kind::kConstant && access != Access::kRead) {
    stop(verb_of(access), " ", region->name, ", which only the host can change");
  }
  if (region->kind == Region::Kind::kInput || region->kind == Region::Kind::kConstant) return;
  if (region->kind == Region::Kind::kShared && region->block != clock.block()) {
    use_shared(clock, *region);
  }
  if (has_fence_ && has_signal_) return;
  const auto rival = region->history.add(clock, access, region->offset_of(address), bytes);
  if (!rival) return;
  const Race race{region, address, *rival};
  if (access != Access::kWrite || rival->stamp.is_atomic) refuse_race(clock, access, race);
  suspect_ = race;
  overwritten_.assign(static_cast<const char*>(address), bytes);
}

void Memory::settle(const Clock& clock) {
  if (!suspect_) return;
  const Race race = *std::exchange(suspect_, std::nullopt);
  if (std::memcmp(race.address, overwritten_.data(), overwritten_.size()) != 0) {
    refuse_race(clock, Access::kWrite, race);
  }
}

void Memory::refuse_race(const Clock& clock, Access access, const Race& race) {
  stop("is in a race: it ", verb_of(access), " byte ", race.region->offset_of(race.address), " of ",
       race.region->name, ", which ", clock.explain(race.rival.stamp, race.rival.deed));
}

}  // namespace opbridge::emulator
