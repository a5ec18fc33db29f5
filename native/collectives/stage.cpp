#include "collectives/stage.hpp"

#include <bit>

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

i64 Stage::choose_chunk(int size, i64 requested, bool crowded) {
  // With a core each, a chunk should stay in the core's own cache. Without, each step costs a
  // context switch and fewer are better. Either way a rank reads two chunks of every peer, and
  // that must stay small beside its arrays.
  // Under `ulimit -v`, the zones of many communicators must fit beside those arrays.
  const i64 affordable = sys::address_space_limit() / kTeamsInAddressSpace / (kZones * size);
  const i64 tuned = std::min({crowded ? kMiB : 128 * kKiB, 8 * kMiB / size, affordable});
  const i64 least = size * kLine;  // A reduction cuts a chunk into a part for each rank.
  return round_up(std::max(requested > 0 ? requested : tuned, least), kLine);
}

Stage::Stage(Team& team) : team_(team), takes_vouchers_(team.entry().crowded && team.size() > 2) {}

void Stage::open() {
  if (zones_) return;
  Entry& entry = team_.entry();
  rank_ = team_.rank();
  size_ = team_.size();
  chunk_ = entry.chunk_bytes;
  entry.region_used = true;
  mapping_ = team_.process().segment().map(
      entry.region, region_bytes(size_, chunk_),
      "a communicator's collectives; free other communicators, or lower the setting chunk_bytes");
  zones_ = mapping_.data() + slots_bytes(size_);
}

void Stage::wake_sleepers() {
  sys::full_fence();
  for (int index = 0; index * 64 < size_; ++index) {
    std::atomic<u64>& word = team_.entry().sleepers.word(index);
    if (word.load(std::memory_order_relaxed) == 0) continue;
    for (u64 ranks = word.exchange(0); ranks != 0; ranks &= ranks - 1) {
      const int rank = index * 64 + std::countr_zero(ranks);
      if (rank < size_) team_.seat(rank).wake();  // The entry's last user may have been larger.
    }
  }
}

}  // namespace rankmesh
