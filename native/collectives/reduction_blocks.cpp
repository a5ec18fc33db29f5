// The steps of a large reduction that go block by block, so that each line is handled while it is
// in the first-level cache, and reading memory overlaps with writing it.
#include "collectives/reduction.hpp"
#include "job/process.hpp"

namespace rankmesh {
namespace {

constexpr i64 kBlockBytes = kKiB;
constexpr i64 kBytesAhead = 2 * kKiB;

}  // namespace

void Reduction::fold_in_blocks(i64 round, char* to, i64 count) {
  alignas(kLine) char block[kBlockBytes];
  const bool streamed = store_ == Store::streamed;
  const auto deliver = streamed ? kernels.stream : kernels.copy;
  const int ranks = folded_ranks();
  const bool from_memory = team().process().segment().outgrows_cache(out.bytes() * size_);
  const i64 per_block = kBlockBytes / out_size_;
  const Window next = pairwise_ ? Window{} : publish_early(round + 1);
  char* const buffer = staging_.next_input();
  for (i64 first = 0; first < count; first += per_block) {
    const i64 part = std::min(per_block, count - first), at = first * out_size_;
    const i64 ahead = first * in_size_ + kBytesAhead;
    for (int rank = 0; from_memory && rank < ranks; ++rank) {
      if (queue_.shares[rank].direct || (two_shot_ && rank == rank_)) {
        sys::fetch_ahead(queue_.sources[rank] + ahead, part * in_size_);
      }
    }
    if (streams_slowly) claim_ahead(to + at, part * out_size_);
    if (from_memory && next.data) sys::fetch_ahead(next.data + ahead, part * in_size_);
    // A streamed result is folded into the block first, to get its bits from the same kernel.
    char* const folded = pairwise_ ? buffer + at : streamed ? block : to + at;
    fold_(folded, queue_.sources.data(), ranks, first, part);
    next.copy(buffer, first * in_size_, part * in_size_);
    if (pairwise_ || streamed) deliver(to + at, folded, part * out_size_);
  }
  next.copy(buffer, count * in_size_, next.bytes);
  if (streamed) kernels.finish_stream();
}

void Reduction::exchange_folded(i64 round) {
  const Slice own = slice(rank_), other = slice(1 - rank_);
  const i64 position = own.first + round * window_;
  const i64 own_at = position * out_size_, own_bytes = in_window(round, own.count) * out_size_;
  const i64 other_at = (other.first + (round - 1) * window_) * out_size_;
  const i64 other_bytes = round > 0 ? in_window(round - 1, other.count) * out_size_ : 0;
  find_sources(own, position);
  const char* const* const sources = queue_.sources.data();
  char* const buffer = staging_.next_input();
  const View to(out);
  if (!to.contiguous()) {
    to.write(other_at, other_bytes, buffer, store_);
    fold_(buffer, sources, 2, 0, own_bytes / out_size_);
    return to.write(own_at, own_bytes, buffer, store_);
  }
  const bool streamed = store_ == Store::streamed;
  const auto deliver = streamed ? kernels.stream : kernels.copy;
  for (i64 at = 0; at < std::max(own_bytes, other_bytes); at += kBlockBytes) {
    if (at < other_bytes) {
      deliver(to.data() + other_at + at, buffer + at, std::min(kBlockBytes, other_bytes - at));
    }
    if (at >= own_bytes) continue;
    const i64 bytes = std::min(kBlockBytes, own_bytes - at);
    for (int rank = 0; streamed && rank < 2; ++rank)
      sys::fetch_ahead(sources[rank] + at + kBytesAhead, bytes);
    fold_(buffer + at, sources, 2, at / out_size_, bytes / out_size_);
    deliver(to.data() + own_at + at, buffer + at, bytes);
  }
  if (streamed) kernels.finish_stream();
}

void Reduction::finish_pairwise(i64 round) {
  const Slice other = slice(1 - rank_);
  const i64 offset = (other.first + round * window_) * out_size_;
  const i64 bytes = in_window(round, other.count) * out_size_;
  char* const buffer = staging_.input(1 - rank_);  // It is this rank's next.
  const View to(out);
  if (!to.contiguous()) return to.write(offset, bytes, buffer, store_);
  const Window next = publish_early(round + 1);
  for (i64 at = 0; at < bytes; at += kBlockBytes) {
    kernels.copy(to.data() + offset + at, buffer + at, std::min(kBlockBytes, bytes - at));
    next.copy(buffer, at, kBlockBytes);
  }
}

// The round's window, for the caller to publish, if there is just one and it needs no packing.
Reduction::Window Reduction::publish_early(i64 round) {
  if (!publishes_ || (two_shot_ && size_ != 2) || !slice(rank_).view.contiguous()) return {};
  const Slice other = slice(two_shot_ ? 1 - rank_ : rank_);
  if (!other.view.contiguous()) return {};
  published_round_ = round;
  return {other.view.data() + (other.first + round * window_) * in_size_,
          in_window(round, other.count) * in_size_};
}

}  // namespace rankmesh
