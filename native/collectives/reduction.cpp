#include "collectives/reduction.hpp"

#include "job/process.hpp"

namespace rankmesh {
namespace {

// Slicing saves each rank reading the array (ranks - 2) times, and costs a step worth this much.
constexpr i64 kBytesWorthAStep = 24 * kKiB;

}  // namespace

Reduction::Slice Reduction::slice(int owner) const {
  const Array& x = call.x;
  if (!sliced_) return {View(x), 0, count_};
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
  return call.kind == Kind::reduce && !sliced_ && rank_ != call.root ? 0 : size_;
}

bool Reduction::safe_in_place() const {
  return in_size_ == out_size_ && slice(rank_).view == View(out);
}

i64 Reduction::prepare() {
  const Array& x = call.x;
  fold_ = kernels.find_fold(x.dtype, call.op);
  in_size_ = x.itemsize;
  out_size_ = kItemsize[int(folded_dtype(x.dtype, call.op))];
  longest_ = count_ = x.count();
  collects_ = (call.kind == Kind::all_reduce || call.kind == Kind::reduce) &&
              (size_ - 2) * count_ * in_size_ > kBytesWorthAStep;
  sliced_ = collects_ || call.kind == Kind::reduce_scatter;
  if (collects_) {
    longest_ = round_up(divide_up(count_, size_), kLine / in_size_);
  } else if (sliced_) {
    longest_ = 0;
    for (int owner = 0; owner < size_; ++owner) longest_ = std::max(longest_, slice(owner).count);
  }
  const int windows = sliced_ ? size_ : 1;
  const i64 chunk = team().entry().chunk_bytes;
  window_ = longest_;
  if (window_ * windows * out_size_ > chunk) window_ = chunk / kLine / windows * kLine / out_size_;

  const bool overlapping = may_overlap(x, out);
  if (overlapping && !safe_in_place() && !detach_input()) throw std::bad_alloc();
  if (out && !overlapping) store_ = choose_store(out.bytes());

  const bool is_scan = call.kind == Kind::scan || call.kind == Kind::exclusive_scan;
  const bool read_by_others =
      is_scan ? rank_ < size_ - 1 : size_ > 1 && (sliced_ || !out || call.kind != Kind::reduce);
  // In place, a slice is overwritten only after its owner has folded it; a whole window at once.
  if (read_by_others && x.is_outermost(call.axis) && (sliced_ || !overlapping)) {
    pool_offset_ = team().process().pool().offer(View(x), count_ * in_size_);
  }
  publishes_ = read_by_others && pool_offset_ == Pool::kOutside;
  return publishes_ ? windows * window_ * in_size_ : 0;
}

void Reduction::pack(i64 step, const Slice& part, char* to) const {
  if (const i64 count = in_window(step, part.count); count > 0) {
    part.view.read((part.first + step * window_) * in_size_, count * in_size_, to);
  }
}

void Reduction::publish(i64 step, char* to) {
  if (step == published_step_) return;
  const Slice own = slice(rank_);
  if (!own.view.contiguous()) pack(step, own, stage_.scratch());
  if (!publishes_) return;
  if (sliced_) {
    for (int owner = 0; owner < size_; ++owner) {
      if (owner != rank_) pack(step, slice(owner), to + owner * window_ * in_size_);
    }
  } else if (own.view.contiguous()) {
    pack(step, own, to);
  } else {
    copy_bytes(to, stage_.scratch(), in_window(step, count_) * in_size_);
  }
}

i64 Reduction::plan() {
  bool any_direct = false;
  for (int rank = 0; rank < size_; ++rank) {
    queue_.shares[rank].direct = direct_source(rank);
    any_direct |= queue_.shares[rank].direct != nullptr;
  }
  // The last step collects, or tells those whose arrays were read directly that all are done.
  return (longest_ > window_ ? divide_up(longest_, window_) : 1) + (collects_ || any_direct);
}

void Reduction::consume(i64 step) {
  if (collects_ && out && step > 0) collect(step - 1);
  if (folded_ranks() > 0) fold_window(step);
}

void Reduction::fold_window(i64 step) {
  const Slice own = slice(rank_);
  const i64 count = in_window(step, own.count);
  if (count == 0) return;
  const i64 position = own.first + step * window_;
  const i64 in_array = sliced_ && !collects_ ? position + call.bound(rank_, size_) *
                                                              (count_ / call.x.shape[call.axis])
                                             : position;
  for (int rank = 0; rank < folded_ranks(); ++rank) {
    const char* direct = queue_.shares[rank].direct;
    queue_.sources[rank] = direct ? direct + in_array * in_size_
                                  : published_by(rank) + sliced_ * rank_ * window_ * in_size_;
  }
  queue_.sources[rank_] =
      own.view.contiguous() ? own.view.data() + position * in_size_ : stage_.scratch();
  const View to(out);
  if (collects_ || !to.contiguous()) {
    fold_(stage_.next_result(), queue_.sources.data(), folded_ranks(), 0, count);
    if (out) to.write(position * out_size_, count * out_size_, stage_.next_result(), store_);
    return;
  }
  char* const result = to.data() + position * out_size_;
  const i64 ahead =
      publishes_ && !sliced_ && own.view.contiguous() ? in_window(step + 1, count_) : 0;
  if (ahead == 0 && store_ == Store::cached) {
    return fold_(result, queue_.sources.data(), folded_ranks(), 0, count);
  }
  fold_in_blocks(result, count, queue_.sources[rank_] + window_ * in_size_, ahead);
  if (ahead > 0) published_step_ = step + 1;
}

// Publishes the next window block by block as it goes, so that reading memory overlaps with writing
// it. A streamed result passes through the first-level cache, to get its bits from the same kernel.
void Reduction::fold_in_blocks(char* to, i64 count, const char* next, i64 next_count) const {
  alignas(kLine) char block[kKiB];
  const bool streamed = store_ == Store::streamed;
  const i64 per_block = sizeof block / out_size_;
  const int ranks = folded_ranks();
  char* const zone = stage_.next_input();
  for (i64 first = 0; first < count; first += per_block) {
    const i64 part = std::min(per_block, count - first);
    fold_(streamed ? block : to + first * out_size_, queue_.sources.data(), ranks, first, part);
    if (streamed) kernels.stream(to + first * out_size_, block, part * out_size_);
    if (const i64 ahead = std::min(part, next_count - first); ahead > 0) {
      kernels.copy(zone + first * in_size_, next + first * in_size_, ahead * in_size_);
    }
  }
  if (streamed) kernels.finish_stream();
}

void Reduction::collect(i64 step) {
  const View to(out);
  for (int turn = 1; turn < size_; ++turn) {
    const int owner = (rank_ + turn) % size_;
    const Slice part = slice(owner);
    if (const i64 count = in_window(step, part.count); count > 0) {
      to.write((part.first + step * window_) * out_size_, count * out_size_, stage_.result(owner),
               store_);
    }
  }
}

}  // namespace rankmesh
