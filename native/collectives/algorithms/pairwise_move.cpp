#include "collectives/algorithms/move.hpp"
#include "job/process.hpp"

namespace rankmesh {

i64 PairwiseMove::longest_staged() const {
  if (call.kind != Kind::all_to_all) return summary_.longest_staged;
  i64 longest = 0;
  for (const Record& record : first_step_.records()) {
    if (record.source()) continue;
    const i64 row_bytes = record.array.bytes(record.head.axis);
    const i64 piece = std::max(record.piece_length(0), record.piece_length(1)) * row_bytes;
    longest = std::max(longest, interleaves(record.array.bytes()) ? piece : record.array.bytes());
  }
  return longest;
}

i64 PairwiseMove::count_steps() {
  const i64 steps = Move::count_steps();
  const bool is_exchange = call.kind == Kind::all_gather || call.kind == Kind::all_to_all;
  fuses_ = is_exchange && receives_ && steps > 1 && !summary_.any_direct && can_fuse();
  shares_copy_ = !is_exchange && summary_.any_remote && !team().tuning().oversubscribed;
  copy_id_ = staging_.step();
  return steps + shares_copy_;  // In the first, the receiver says where its array is.
}

void PairwiseMove::consume(i64 step) {
  if (shares_copy_) return shared_step(step);
  if (!fuses_ || !fused_step(step)) Move::consume(step);
}

bool PairwiseMove::can_fuse() const {
  for (int rank = 0; rank < size_; ++rank) {
    const Share& share = queue_.shares[rank];
    const bool is_long = first_step_.records()[rank].array.bytes() > share.chunk;
    if (!is_long || !piece_for(rank).contiguous() || !destination(share).contiguous()) return false;
  }
  return true;
}

// False if the peer has no window in this step.
bool PairwiseMove::fused_step(i64 step) {
  const int peer = 1 - rank_;
  const Share &theirs = queue_.shares[peer], &own = queue_.shares[rank_];
  const i64 chunk = own.chunk, at = step * chunk;
  const auto in_window = [&](i64 bytes) { return std::clamp<i64>(bytes - at, 0, chunk); };
  const i64 outgoing = is_cut(call.kind) ? stream_bytes_ - own.bytes : stream_bytes_;
  if (theirs.bytes <= at) return false;
  CopyRun runs[3];
  int count = 0;
  runs[count++] = {destination(theirs).data() + at, published_by(peer), in_window(theirs.bytes),
                   store_};
  const View kept = destination(own), source = piece_for(rank_);
  if (own.bytes > at && kept.data() != source.data()) {
    runs[count++] = {kept.data() + at, source.data() + at, in_window(own.bytes), store_};
  }
  if (outgoing > at + chunk) {
    runs[count++] = {staging_.next_input(), piece_for(peer).data() + at + chunk,
                     in_window(outgoing - chunk), Store::cached};
    published_step_ = step + 1;
  }
  kernels.fused_copy(runs, count);
  return true;
}

// In each step, the receiver takes enough that it would finish alone.
void PairwiseMove::shared_step(i64 step) {
  SharedCopy& copy = staging_.shared_copy();
  const int from = sender(), peer = 1 - rank_;
  const Share& share = queue_.shares[from];
  if (step == 0) {
    const bool is_taker = rank_ != from && receives_ && share.bytes > 0;
    has_opened_copy_ = is_taker && destination(share).contiguous() &&
                       copy.open(copy_id_, destination(share).data(), share.bytes);
    return;
  }
  if (step > data_steps_) return;
  if (receives_ && (rank_ == from || call.kind == Kind::gather)) take(rank_, step - 1);
  if (rank_ == from) {
    const char* const data = piece_for(peer).data();
    for (i64 left = divide_up(stream_bytes_, data_steps_); left > 0;) {
      const i64 written =
          copy.write_back(copy_id_, data, team().process().peer_memory(), team().slot_index(peer));
      if (written < 0) start_again_staged();
      left = written > 0 ? left - written : 0;
    }
  } else if (has_opened_copy_) {
    char* const data = destination(share).data();
    for (i64 left = share.chunk; left > 0;) {
      const auto [offset, bytes] = copy.claim_front();
      left = bytes > 0 && read_peer(from, share.address + offset, data + offset, bytes)
                 ? left - bytes
                 : 0;
    }
  } else if (receives_) {
    take(from, step - 1);
  }
}

void PairwiseMove::release_arrays() {
  if (std::exchange(has_opened_copy_, false)) staging_.shared_copy().close();
}

}  // namespace rankmesh
