#include "collectives/algorithms/slice_fold.hpp"

namespace rankmesh {

SliceFold::Slice PairwiseReduction::slice(int owner) const {
  const i64 first = std::min(owner * half_, count_);
  return {View(call.x), first, std::min(half_, count_ - first)};
}

i64 PairwiseReduction::prepare() {
  set_up(View(call.x));
  offer_input(true, true);
  half_ = round_up(divide_up(count_, 2), kLine / in_size_);
  return cut(true, half_, staging_.chunk());
}

i64 PairwiseReduction::count_steps() {
  locate_sources(2);
  // Only folded windows then change hands, and they may as well stay in the first-level cache.
  if (queue_.shares[0].direct && queue_.shares[1].direct) {
    window_ = std::min(window_, 24 * kKiB / out_size_);
  }
  return 2 * rounds();
}

void PairwiseReduction::fold_own(i64 round) {
  const Slice own = slice(rank_);
  const i64 position = own.first + round * window_, count = in_window(round, own.count);
  if (count == 0) return;
  find_sources(own, position);
  const char* const* const sources = first_step_.sources.data();
  char* const buffer = staging_.next_input();
  const View to(out);
  if (!to.contiguous()) {
    fold_(buffer, sources, 2, 0, count);
    return to.write(position * out_size_, count * out_size_, buffer);
  }
  const i64 per_block = kBlockBytes / out_size_;
  for (i64 first = 0; first < count; first += per_block) {
    const i64 part = std::min(per_block, count - first), at = first * out_size_;
    char* const place = to.data() + position * out_size_ + at;
    if (streams_slowly) {
      sys::fetch_ahead(sources[rank_] + at + kBytesAhead, part * in_size_);
      claim_ahead(place, part * out_size_);
    }
    fold_(buffer + at, sources, 2, first, part);
    kernels.copy(place, buffer + at, part * out_size_);
  }
}

void PairwiseReduction::take_other(i64 round) {
  const Slice other = slice(1 - rank_);
  const i64 offset = (other.first + round * window_) * out_size_;
  const i64 bytes = in_window(round, other.count) * out_size_;
  if (bytes == 0) return;
  char* const buffer = staging_.input(1 - rank_);  // It is this rank's next.
  const View to(out);
  if (!to.contiguous()) return to.write(offset, bytes, buffer);
  const Window next = publish_early(round + 1);
  for (i64 at = 0; at < bytes; at += kBlockBytes) {
    kernels.copy(to.data() + offset + at, buffer + at, std::min(kBlockBytes, bytes - at));
    next.copy(buffer, at, kBlockBytes);
  }
}

}  // namespace rankmesh
