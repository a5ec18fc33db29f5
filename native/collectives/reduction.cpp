#include "collectives/reduction.hpp"

#include "job/process.hpp"

namespace rankmesh {
namespace {

// Slicing saves each rank reading the array (ranks - 2) times, and costs a step worth this much.
// On two ranks it only saves arithmetic, which pays from several steps up to the cache's size.
constexpr i64 kBytesWorthAStep = 24 * kKiB;
constexpr i64 kMostSharedResultBytes = 16 * kKiB;
constexpr i64 kMostPairwiseDirectBytes = 24 * kKiB;  // Within the first-level cache.

bool is_folded_once(Team& team, Kind kind, i64 bytes) {
  return kind == Kind::all_reduce && team.collectives().staging.shares_results() &&
         bytes <= std::min(kMostSharedResultBytes, team.context().chunk_bytes / 8);
}

}  // namespace

bool Reduction::prefers_two_shot(Team& team, Kind kind, i64 bytes) {
  return (team.size() - 2) * bytes > kBytesWorthAStep && !is_folded_once(team, kind, bytes);
}

Reduction::Slice Reduction::slice(int owner) const {
  const Array& x = call.x;
  if (!two_shot_) return {View(x), 0, count_};
  if (collects_) {
    const i64 first = std::min(owner * longest_, count_);
    return {View(x), first, std::min(longest_, count_ - first)};
  }
  const i64 start = call.bound(owner, size_), length = call.bound(owner + 1, size_) - start;
  return {View(x, call.axis, start, length), 0,
          count_ == 0 ? 0 : count_ / x.shape[call.axis] * length};
}

int Reduction::folded_ranks() const {
  if (call.kind == Kind::scan) return rank_ + 1;
  if (call.kind == Kind::exclusive_scan) return rank_;
  return call.kind == Kind::reduce && !two_shot_ && rank_ != call.root ? 0 : size_;
}

bool Reduction::safe_in_place() const {
  return in_size_ == out_size_ && slice(rank_).view == View(out);
}

// Returns how many windows a step publishes.
int Reduction::cut() {
  two_shot_ = collects_ || call.kind == Kind::reduce_scatter;
  if (collects_) {
    longest_ = round_up(divide_up(count_, size_), kLine / in_size_);
  } else if (two_shot_) {
    longest_ = 0;
    for (int owner = 0; owner < size_; ++owner) longest_ = std::max(longest_, slice(owner).count);
  }
  const i64 chunk = team().context().chunk_bytes;
  const int windows = two_shot_ ? std::max(size_ - 1, 1) : 1;
  window_ = longest_;
  if (window_ * windows * out_size_ > chunk) window_ = chunk / kLine / windows * kLine / out_size_;
  return windows;
}

i64 Reduction::prepare() {
  const Array& x = call.x;
  fold_ = kernels.find_fold(x.dtype, call.op);
  in_size_ = x.itemsize;
  out_size_ = kItemsize[int(folded_dtype(x.dtype, call.op))];
  longest_ = count_ = x.count();
  const i64 chunk = team().context().chunk_bytes, bytes = count_ * in_size_;
  pairwise_ = size_ == 2 && call.kind == Kind::all_reduce && in_size_ == out_size_ &&
              bytes > chunk && choose_store(bytes) == Store::cached;
  collects_ = pairwise_ || ((call.kind == Kind::all_reduce || call.kind == Kind::reduce) &&
                            prefers_two_shot(team(), call.kind, bytes));
  const int windows = cut();

  const bool overlapping = may_overlap(x, out);
  if (overlapping && !safe_in_place() && !detach_input()) throw std::bad_alloc();
  if (out && !overlapping) store_ = choose_store(out.bytes());

  const bool is_scan = call.kind == Kind::scan || call.kind == Kind::exclusive_scan;
  const bool read_by_others =
      is_scan ? rank_ < size_ - 1 : size_ > 1 && (two_shot_ || !out || call.kind != Kind::reduce);
  // In place, a slice is overwritten only after its owner has folded it; a whole window at once.
  if (read_by_others && x.is_outermost(call.axis) && (two_shot_ || !overlapping)) {
    pool_offset_ = team().process().pool().offer(View(x), count_ * in_size_);
  }
  publishes_ = read_by_others && pool_offset_ == Pool::kOutside;
  return publishes_ ? windows * window_ * in_size_ : 0;
}

void Reduction::pack(i64 round, const Slice& part, char* to) const {
  if (const i64 count = in_window(round, part.count); count > 0) {
    part.view.read((part.first + round * window_) * in_size_, count * in_size_, to);
  }
}

void Reduction::publish(i64 step, char* to) {
  const i64 round = pairwise_ ? step / 2 : step;
  if (round == published_round_) return;
  published_round_ = round;
  const Slice own = slice(rank_);
  if (!own.view.contiguous()) pack(round, own, staging_.scratch());
  if (!publishes_) return;
  if (two_shot_) {
    for (int owner = 0; owner < size_; ++owner) {
      if (owner != rank_) pack(round, slice(owner), to + place(rank_, owner));
    }
  } else if (own.view.contiguous()) {
    pack(round, own, to);
  } else {
    copy_bytes(to, staging_.scratch(), in_window(round, count_) * in_size_);
  }
}

i64 Reduction::count_steps() {
  bool any_direct = false;
  for (int rank = 0; rank < size_; ++rank) {
    queue_.shares[rank].direct = direct_source(rank);
    any_direct |= queue_.shares[rank].direct != nullptr;
  }
  // Neither has published anything, so the two can still choose another method.
  pairwise_direct_ = size_ == 2 && call.kind == Kind::all_reduce && in_size_ == out_size_ &&
                     !team().context().oversubscribed && queue_.shares[0].direct &&
                     queue_.shares[1].direct && count_ * in_size_ > team().context().chunk_bytes;
  if (pairwise_direct_) {
    pairwise_ = false;
    collects_ = true;
    cut();
    window_ = std::min(window_, kMostPairwiseDirectBytes / out_size_);
  }
  const i64 rounds = longest_ > window_ ? divide_up(longest_, window_) : 1;
  // The last step collects, or tells those whose arrays were read directly that all are done.
  return pairwise_ ? 2 * rounds : rounds + (collects_ || any_direct);
}

void Reduction::consume(i64 step) {
  if (pairwise_direct_) return exchange_folded(step);
  if (pairwise_ && step % 2 == 1) return finish_pairwise(step / 2);
  if (is_folded_once(team(), call.kind, count_ * in_size_)) return fold_and_share();
  const i64 round = pairwise_ ? step / 2 : step;
  if (collects_ && !pairwise_ && out && round > 0) collect(round - 1);
  const Slice own = slice(rank_);
  const i64 count = folded_ranks() > 0 ? in_window(round, own.count) : 0;
  if (count == 0) return;
  const i64 position = own.first + round * window_;
  find_sources(own, position);
  const View to(out);
  char* const folded = pairwise_ ? staging_.next_input() : staging_.next_result();
  if ((collects_ && !pairwise_) || !to.contiguous()) {
    fold_(folded, queue_.sources.data(), folded_ranks(), 0, count);
    if (out) to.write(position * out_size_, count * out_size_, folded, store_);
  } else if (!pairwise_ && store_ == Store::cached && window_ == longest_) {
    fold_(to.data(), queue_.sources.data(), folded_ranks(), 0, count);
  } else {
    fold_in_blocks(round, to.data() + position * out_size_, count);
  }
}

void Reduction::fold_and_share() {
  int folder = staging_.result_sharer();
  if (folder < 0) {
    find_sources(slice(rank_), 0);
    fold_(staging_.result(folder = rank_), queue_.sources.data(), size_, 0, count_);
    staging_.share_result();
  }
  if (count_ > 0) View(out).write(0, count_ * out_size_, staging_.result(folder));
}

void Reduction::find_sources(const Slice& own, i64 position) {
  i64 in_array = position;
  if (two_shot_ && !collects_)
    in_array += call.bound(rank_, size_) * (count_ / call.x.shape[call.axis]);
  for (int rank = 0; rank < folded_ranks(); ++rank) {
    const char* direct = queue_.shares[rank].direct;
    queue_.sources[rank] =
        direct ? direct + in_array * in_size_ : published_by(rank) + place(rank, rank_);
  }
  queue_.sources[rank_] =
      own.view.contiguous() ? own.view.data() + position * in_size_ : staging_.scratch();
}

void Reduction::collect(i64 round) {
  const View to(out);
  for (int distance = 1; distance < size_; ++distance) {
    const int owner = (rank_ + distance) % size_;
    const Slice part = slice(owner);
    if (const i64 count = in_window(round, part.count); count > 0) {
      to.write((part.first + round * window_) * out_size_, count * out_size_,
               staging_.result(owner), store_);
    }
  }
}

}  // namespace rankmesh
