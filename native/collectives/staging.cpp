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
      release(nodes + size * sizeof(ArrivalTree::Node)),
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
      uses_tree_(uses_tree(size_, team.tuning().oversubscribed)) {}

void Staging::open() {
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
  headers_ = start + layout.headers;
  buffers_ = start + layout.buffers;
  results_ = start + layout.results;
  if (const int node = team_.slot(rank_).place.node) {
    sys::prefer_node(headers_ + 2 * rank_ * kHeaderBytes, 2 * kHeaderBytes, node - 1);
    sys::prefer_node(buffer(rank_, 0), kOwnBuffers * chunk_, node - 1);
  }
}

void Staging::wake_all() {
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
