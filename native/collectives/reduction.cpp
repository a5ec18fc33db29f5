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

  const View whole(x);
  const bool read_by_others = sliced_                         ? size_ > 1
                              : call.kind == Kind::reduce     ? rank_ != call.root
                              : call.kind == Kind::all_reduce ? size_ > 1
                                                              : rank_ < size_ - 1;
  if (read_by_others) pool_offset_ = team().process().pool().offer(whole, count_ * in_size_);
  if (pool_offset_ != Pool::kOutside) {
    // In place, a slice is overwritten only after its owner has folded it; a whole window at once.
    if (!x.is_outermost(call.axis) || (overlapping && !sliced_)) pool_offset_ = Pool::kOutside;
  }
  // A strided window is packed even if only this rank reads it.
  const bool packs_own = sliced_ ? !slice(rank_).view.contiguous() : !whole.contiguous();
  publishes_ = pool_offset_ == Pool::kOutside && (read_by_others || packs_own);
  return publishes_ ? windows * window_ * in_size_ : 0;
}

void Reduction::publish(i64 step, char* to) {
  for (int owner = 0; publishes_ && owner < (sliced_ ? size_ : 1); ++owner) {
    const Slice part = slice(owner);
    if (sliced_ && owner == rank_ && part.view.contiguous()) continue;
    if (const i64 count = in_window(step, part.count); count > 0) {
      part.view.read((part.first + step * window_) * in_size_, count * in_size_,
                     to + owner * window_ * in_size_);
    }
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
    queue_.sources[rank] = rank == rank_ && own.view.contiguous()
                               ? own.view.data() + position * in_size_
                           : direct ? direct + in_array * in_size_
                                    : published_by(rank) + sliced_ * rank_ * window_ * in_size_;
  }
  const View to(out);
  if (collects_ || !to.contiguous()) {
    fold_(stage_.next_result(), queue_.sources.data(), folded_ranks(), 0, count);
    if (out) to.write(position * out_size_, count * out_size_, stage_.next_result(), store_);
  } else if (store_ == Store::streamed) {
    fold_past_cache(to.data() + position * out_size_, count);
  } else {
    fold_(to.data() + position * out_size_, queue_.sources.data(), folded_ranks(), 0, count);
  }
}

// Goes through a block in the first-level cache, so that the same kernel gives the same bits.
void Reduction::fold_past_cache(char* to, i64 count) const {
  alignas(kLine) char block[kKiB];
  const i64 per_block = sizeof block / out_size_;
  for (i64 first = 0; first < count; first += per_block) {
    const i64 part = std::min(per_block, count - first);
    fold_(block, queue_.sources.data(), folded_ranks(), first, part);
    kernels.stream(to + first * out_size_, block, part * out_size_);
  }
  kernels.finish_stream();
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
