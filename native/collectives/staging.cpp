#include "collectives/staging.hpp"

#include <bit>

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

i64 Staging::choose_chunk(int size, i64 requested, bool oversubscribed) {
  // With a core each, a chunk should stay in the core's own cache. Without, each step costs a
  // context switch and fewer are better. Either way a rank reads two chunks of every peer, and
  // that must stay small beside its arrays.
  // Under `ulimit -v`, the staging buffers of many communicators must fit beside those arrays.
  const i64 affordable = sys::address_space_limit() / kTeamsInAddressSpace / (kBuffers * size);
  const i64 tuned = std::min({oversubscribed ? kMiB : 128 * kKiB, 8 * kMiB / size, affordable});
  const i64 least = size * kLine;  // A reduction cuts a chunk into a part for each rank.
  return round_up(std::max(requested > 0 ? requested : tuned, least), kLine);
}

Staging::Staging(Team& team)
    : team_(team), shares_results_(team.context().oversubscribed && team.size() > 2) {}

void Staging::open() {
  if (buffers_) return;
  Context& context = team_.context();
  rank_ = team_.rank();
  size_ = team_.size();
  chunk_ = context.chunk_bytes;
  context.region_used = true;
  mapping_ = team_.process().segment().map(
      context.region, region_bytes(size_, chunk_),
      "a communicator's collectives; free other communicators, or lower the setting chunk_bytes");
  buffers_ = mapping_.data() + headers_bytes(size_);
}

void Staging::wake_sleepers() {
  sys::full_fence();
  for (int index = 0; index * 64 < size_; ++index) {
    std::atomic<u64>& word = team_.context().sleepers.word(index);
    if (word.load(std::memory_order_relaxed) == 0) continue;
    for (u64 ranks = word.exchange(0); ranks != 0; ranks &= ranks - 1) {
      const int rank = index * 64 + std::countr_zero(ranks);
      if (rank < size_) team_.slot(rank).wake();  // The context's last user may have been larger.
    }
  }
}

}  // namespace rankmesh
