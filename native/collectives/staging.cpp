#include "collectives/staging.hpp"

#include <bit>

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

i64 Staging::choose_chunk(int size, i64 requested, bool oversubscribed) {
  // With a core each, a chunk should stay in the core's own cache, and yet leave each rank a long
  // run to fold. Without, each step costs a context switch and fewer are better. But a rank maps
  // a part of every other's, which must stay small beside its arrays.
  const i64 most = size <= 16 ? kMiB : 512 * kKiB;
  const i64 tuned = oversubscribed ? most : std::clamp(size * 16 * kKiB, 128 * kKiB, most);
  // Under `ulimit -v`, the buffers of many communicators must fit beside the program's arrays.
  constexpr int kTeamsInAddressSpace = 512, kBuffersPerRank = kOwnBuffers + 2;
  const i64 affordable = sys::address_space_limit() / kTeamsInAddressSpace / kBuffersPerRank / size;
  const i64 least = size * kLine;  // A reduction cuts a chunk into a part for each rank.
  return round_up(std::max(requested > 0 ? requested : std::min(tuned, affordable), least), kLine);
}

Staging::Layout::Layout(int size, i64 chunk)
    : nodes(round_up(sizeof(Control), sizeof(ArrivalTree::Node))),
      notes(nodes + size * sizeof(ArrivalTree::Node)),
      release(round_up(notes + 2 * size * sizeof(RowNotes), 2 * kLine)),
      headers(release + 2 * kLine + (size > 2 ? chunk : 0)),
      buffers(round_up(headers + 2 * size * kHeaderBytes, 4 * kKiB)),
      results(buffers + kOwnBuffers * size * chunk),
      end(results + 2 * results_bytes(size, chunk)) {}

Staging::Staging(Team& team)
    : team_(team),
      rank_(team.rank()),
      size_(team.size()),
      chunk_(team.tuning().chunk_bytes),
      common_chunk_(std::min(chunk_, std::max(4 * kMiB / size_ / kLine * kLine, 32 * kKiB))),
      uses_tree_(!team.span() && uses_tree(size_, team.tuning().oversubscribed)),
      swaps_(!team.span() && size_ == 2),
      is_relay_(team.span() && team.span()->relay() == rank_) {}

void Staging::open() {
  std::lock_guard lock(opening_);
  if (buffers_) return;
  Context& context = team_.context();
  context.region_used = true;
  const Layout layout(size_, chunk_);
  mapping_ = team_.process().segment().map(
      context.region, layout.end,
      "a communicator's collectives; free other communicators, or lower the setting chunk_bytes");
  char* const start = mapping_.data();
  if (uses_tree_) {
    tree_.open(reinterpret_cast<ArrivalTree::Node*>(start + layout.nodes),
               ArrivalTree::find_path(team_.places(), rank_));
  }
  control_ = reinterpret_cast<Control*>(start);
  release_ = reinterpret_cast<std::atomic<u64>*>(start + layout.release);
  notes_ = reinterpret_cast<RowNotes*>(start + layout.notes);
  headers_ = start + layout.headers;
  buffers_ = start + layout.buffers;
  results_ = start + layout.results;
  if (const int node = team_.slot(rank_).place.node) {
    sys::prefer_node(headers_ + 2 * rank_ * kHeaderBytes, 2 * kHeaderBytes, node - 1);
    sys::prefer_node(buffer(rank_, 0), kOwnBuffers * chunk_, node - 1);
  }
}

Staging::Row Staging::row(int rank, u64 step) const {
  const i64 index = 2 * rank + (step & 1);
  char* const start = headers_ + index * kHeaderBytes;
  return {*reinterpret_cast<std::atomic<u64>*>(start), start + 8, buffer(rank, ~step & 1),
          notes_[index]};
}

// Inlined, it would bring the whole mailbox into the short path.
[[gnu::noinline]] bool Staging::relay_until_all_arrive(int spins) {
  for (; !await_flags(0); --spins) {
    if (spins <= 0) return false;
    team_.process().poll_link();
  }
  return true;
}

void Staging::wake_all() {
  sys::full_fence();
  for (int index = 0; index * 64 < size_; ++index) {
    std::atomic<u64>& word = team_.context().sleepers.word(index);
    if (word.load(std::memory_order_relaxed) == 0) continue;
    for (u64 ranks = word.exchange(0); ranks != 0; ranks &= ranks - 1) {
      const int rank = index * 64 + std::countr_zero(ranks);
      // The context's last user may have had other ranks.
      if (rank < size_ && !team_.is_remote(rank)) team_.slot(rank).wake();
    }
  }
}

}  // namespace rankmesh
