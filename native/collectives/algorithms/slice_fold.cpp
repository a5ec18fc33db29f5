#include "collectives/algorithms/slice_fold.hpp"

#include "job/process.hpp"

namespace rankmesh {

i64 SliceFold::cut(bool are_distinct, i64 longest, i64 chunk) {
  are_distinct_ = are_distinct;
  const int windows = are_distinct ? std::max(size_ - 1, 1) : 1;
  window_ = longest_ = longest;
  if (window_ * windows * out_size_ > chunk) window_ = chunk / kLine / windows * kLine / out_size_;
  return publishes_ ? windows * window_ * in_size_ : 0;
}

i64 SliceFold::count_steps() {
  locate_sources(folded_ranks_);
  // One more step tells those whose arrays were read in the pool that all are done.
  return rounds() + summary_.any_direct;
}

void SliceFold::pack(i64 round, const Slice& part, char* to) const {
  if (const i64 count = in_window(round, part.count); count > 0) {
    part.view.read((part.first + round * window_) * in_size_, count * in_size_, to);
  }
}

void SliceFold::publish(i64 round, char* to) {
  if (round == published_round_) return;
  published_round_ = round;
  const Slice own = slice(rank_);
  if (!own.view.contiguous()) pack(round, own, staging_.scratch());
  if (!publishes_) return;
  if (are_distinct_) {
    for (int owner = 0; owner < size_; ++owner) {
      if (owner == rank_) continue;
      pack(round, slice(owner), to + window_index(rank_, owner, size_) * window_ * in_size_);
    }
  } else if (own.view.contiguous()) {
    pack(round, own, to);
  } else {
    copy_bytes(to, staging_.scratch(), in_window(round, count_) * in_size_);
  }
}

void SliceFold::find_sources(const Slice& own, i64 position) {
  const i64 in_array = start_in_array() + position;
  for (int rank = 0; rank < folded_ranks_; ++rank) {
    const i64 index = are_distinct_ ? window_index(rank, rank_, size_) : 0;
    first_step_.sources[rank] = source_of(rank, in_array, index * window_ * in_size_);
  }
  first_step_.sources[rank_] =
      own.view.contiguous() ? own.view.data() + position * in_size_ : staging_.scratch();
}

void SliceFold::consume(i64 round) {
  const Slice own = slice(rank_);
  const i64 count = folded_ranks_ > 0 ? in_window(round, own.count) : 0;
  if (count == 0) return;
  const i64 position = own.first + round * window_;
  find_sources(own, position);
  const View to(out);
  if (!to.contiguous()) {
    char* const folded = staging_.next_results() + rank_ * staging_.chunk();
    fold_(folded, first_step_.sources.data(), folded_ranks_, 0, count);
    to.write(position * out_size_, count * out_size_, folded, store_);
  } else if (store_ == Store::cached && window_ == longest_) {
    fold_(to.data(), first_step_.sources.data(), folded_ranks_, 0, count);
  } else {
    fold_in_blocks(round, to.data() + position * out_size_, count);
  }
}

void SliceFold::fold_in_blocks(i64 round, char* to, i64 count) {
  alignas(kLine) char block[kBlockBytes];
  const bool streamed = store_ == Store::streamed;
  const bool from_memory = team().process().segment().outgrows_cache(out.bytes() * size_);
  const i64 per_block = kBlockBytes / out_size_;
  const Window next = publish_early(round + 1);
  char* const buffer = staging_.next_input();
  const char* const* const sources = first_step_.sources.data();
  for (i64 first = 0; first < count; first += per_block) {
    const i64 part = std::min(per_block, count - first), at = first * out_size_;
    const i64 ahead = first * in_size_ + kBytesAhead;
    for (int rank = 0; from_memory && rank < folded_ranks_; ++rank) {
      if (queue_.shares[rank].direct || (are_distinct_ && rank == rank_)) {
        sys::fetch_ahead(sources[rank] + ahead, part * in_size_);
      }
    }
    if (streams_slowly) claim_ahead(to + at, part * out_size_);
    if (from_memory && next.data) sys::fetch_ahead(next.data + ahead, part * in_size_);
    // A streamed result is folded into the block first, to get its bits from the same kernel.
    fold_(streamed ? block : to + at, sources, folded_ranks_, first, part);
    next.copy(buffer, first * in_size_, part * in_size_);
    if (streamed) kernels.stream(to + at, block, part * out_size_);
  }
  next.copy(buffer, count * in_size_, next.bytes);
  if (streamed) kernels.finish_stream();
}

// The round's window, for the caller to publish, if there is just one and it needs no packing.
SliceFold::Window SliceFold::publish_early(i64 round) {
  if (!publishes_ || (are_distinct_ && size_ != 2) || !slice(rank_).view.contiguous()) return {};
  const Slice other = slice(are_distinct_ ? 1 - rank_ : rank_);
  if (!other.view.contiguous()) return {};
  published_round_ = round;
  return {other.view.data() + (other.first + round * window_) * in_size_,
          in_window(round, other.count) * in_size_};
}

i64 OneShot::prepare() {
  set_up(View(call.x));
  const bool is_root = call.kind == Kind::reduce && rank_ == call.root;
  if (is_scan(call.kind)) folded_ranks_ = rank_ + (call.kind == Kind::scan);
  if (call.kind == Kind::reduce && !is_root) folded_ranks_ = 0;
  // In place, a window is overwritten while the others may still be reading it.
  offer_input(is_scan(call.kind) ? rank_ < size_ - 1 : size_ > 1 && !is_root, !is_in_place_);
  return cut(false, count_, staging_.common_chunk());
}

SliceFold::Slice ReduceScatter::slice(int owner) const {
  const i64 start = call.bound(owner, size_), length = call.bound(owner + 1, size_) - start;
  return {View(call.x, call.axis, start, length), 0, row_ * length};
}

i64 ReduceScatter::prepare() {
  const i64 count = call.x.count();
  row_ = count == 0 ? 0 : count / call.x.shape[call.axis];
  set_up(slice(rank_).view);
  offer_input(size_ > 1, true);
  i64 longest = 0;
  for (int owner = 0; owner < size_; ++owner) {
    longest = std::max(longest, call.bound(owner + 1, size_) - call.bound(owner, size_));
  }
  return cut(true, longest * row_, staging_.chunk());
}

}  // namespace rankmesh
