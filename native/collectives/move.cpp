#include "collectives/move.hpp"

#include "job/process.hpp"

namespace rankmesh {
namespace {

// The part of a piece that lies within one step's window of the stream.
struct Overlap {
  Overlap(i64 step, i64 chunk, i64 offset, i64 piece_bytes) {
    const i64 window = step * chunk, begin = std::max(window, offset);
    in_window = begin - window;
    in_piece = begin - offset;
    bytes = std::min(window + chunk, offset + piece_bytes) - begin;
  }
  i64 in_window, in_piece, bytes;
};

}  // namespace

// Where a single rank sends, smaller chunks let the receivers start while it still copies.
i64 Move::chunk_for(i64 stream_bytes) const {
  const i64 chunk = team().context().chunk_bytes;
  if (!is_from_root(call.kind) || chunk > 128 * kKiB) return chunk;
  return std::min(chunk, std::max(16 * kKiB, round_up(stream_bytes / 8, kLine)));
}

View Move::piece_for(int receiver) const {
  if (!is_cut(call.kind)) return View(call.x);
  const i64 start = call.bound(receiver, size_);
  return View(call.x, call.axis, start, call.bound(receiver + 1, size_) - start);
}

View Move::destination(const Share& share) const {
  return View(out, is_joined(call.kind) ? call.join_axis : -1, share.start, share.length);
}

i64 Move::prepare() {
  publishes_ = call.x && size_ > 1 && !(call.kind == Kind::gather && rank_ == call.root);
  if (!publishes_) return 0;
  stream_bytes_ = call.x.bytes();
  if (call.x.is_outermost(call.axis)) {
    pool_offset_ = team().process().pool().offer(View(call.x), stream_bytes_);
  }
  if (pool_offset_ != Pool::kOutside && may_overlap(call.x, out) &&
      !(call.kind == Kind::broadcast && safe_in_place())) {
    pool_offset_ = Pool::kOutside;
  }
  publishes_ = pool_offset_ == Pool::kOutside && stream_bytes_ > 0;
  return publishes_ ? std::min(stream_bytes_, chunk_for(stream_bytes_)) : 0;
}

void Move::publish(i64 step, char* to) {
  if (!publishes_ || step == published_step_) return;
  const i64 chunk = chunk_for(stream_bytes_);
  if (uses_spare(step)) to = staging_.spare(step, chunk);
  if (!is_cut(call.kind)) {
    const Overlap part(step, chunk, 0, stream_bytes_);
    if (part.bytes <= 0) return;
    // A rank that also receives writes where it has just read, which is quickest as it is.
    if (call.kind == Kind::all_gather) return View(call.x).read(part.in_piece, part.bytes, to);
    const bool from_memory = choose_store(stream_bytes_ / 2) == Store::streamed;
    team().process().adaptive_copy().copy(View(call.x), part.in_piece, part.bytes, to, from_memory);
    return;
  }
  const i64 row_bytes = stream_bytes_ / call.x.shape[call.axis];
  i64 offset = 0;
  for (int index = 0, receiver = first_piece(rank_); index < size_ && offset < (step + 1) * chunk;
       ++index, receiver = receiver + 1 == size_ ? 0 : receiver + 1) {
    const i64 bytes = (call.bound(receiver + 1, size_) - call.bound(receiver, size_)) * row_bytes;
    const Overlap part(step, chunk, offset, bytes);
    if (receiver != rank_ && part.bytes > 0) {
      piece_for(receiver).read(part.in_piece, part.bytes, to + part.in_window);
    }
    if (!interleaves(stream_bytes_)) offset += bytes;
  }
}

void Move::stop_receiving() {
  forgo_result();
  receives_ = false;
  for (Share& share : queue_.shares) share.bytes = 0;
}

i64 Move::count_steps() {
  const Records records = queue_.records;
  const bool has_out = bool(out);
  receives_ = find_result_spec(records, rank_, out);
  if (receives_ && !has_out) {
    block = allocate_block(out.bytes());
    block ? out.lay_over(block.get()) : stop_receiving();
  }
  i64 steps = 1, start = 0;
  bool any_direct = false;
  for (int sender = 0; sender < size_; ++sender) {
    const Record& record = records[sender];
    Share& share = queue_.shares[sender] = {};
    if (is_from_root(call.kind) && sender != call.root) continue;
    const i64 stream_bytes = record.array.bytes();
    share.chunk = chunk_for(stream_bytes);
    const bool interleaved = interleaves(stream_bytes);
    const i64 span = interleaved ? record.array.bytes(record.head.axis) *
                                       std::max(record.piece_length(0), record.piece_length(1))
                                 : stream_bytes;
    if (span > share.chunk) steps = std::max(steps, divide_up(span, share.chunk));
    any_direct |= record.has(Record::kDirect);
    if (!receives_) continue;
    share.bytes = stream_bytes;
    share.direct = direct_source(sender);
    if (is_cut(call.kind)) {
      const i64 row_bytes = record.array.bytes(record.head.axis);
      const i64 position = record.bound(rank_) * row_bytes;
      share.bytes = record.piece_length(rank_) * row_bytes;
      share.offset = position - record.bound(first_piece(sender)) * row_bytes;
      if (rank_ < first_piece(sender)) share.offset += stream_bytes;
      if (interleaved) share.offset = 0;
      if (share.direct) share.direct += position;
    }
    if (is_joined(call.kind)) {
      share.start = start;
      start += share.length = joined_length(record, rank_);
      if (call.wants_counts) counts.push_back(share.length);
    }
  }
  // One-way traffic is quickest through lines that have had time to leave their reader's cache.
  if (is_from_root(call.kind) && size_ > 1) spare_until_ = steps - 1;
  if (!receives_) return steps + any_direct;
  const bool overlapping = has_out && may_overlap(call.x, out);
  if (overlapping && !safe_in_place() && !detach_input()) {
    stop_receiving();
    return steps + any_direct;
  }
  // From a root, a rank either reads an array or writes one.
  store_ = choose_store(out.bytes() / (is_from_root(call.kind) ? 2 : 1));
  fuses_ = size_ == 2 && steps > 1 && !any_direct && can_fuse();
  // An array that is read where it is must stay put until one more step says that all are done.
  return steps + any_direct;
}

// Whether every byte of `x` is published before `out` overwrites it.
bool Move::safe_in_place() const {
  if (call.kind != Kind::all_to_all) {
    return piece_for(rank_) == destination(is_joined(call.kind) ? queue_.shares[rank_] : Share{});
  }
  for (int sender = 0; sender < size_; ++sender) {
    const Share& share = queue_.shares[sender];
    const bool same_place = piece_for(sender) == destination(share);
    const i64 index = interleaves(stream_bytes_) ? 0 : (sender + rank_) % size_;
    if (!same_place || share.offset != index * share.bytes ||
        share.bytes * size_ != call.x.bytes()) {
      return false;
    }
  }
  return true;
}

bool Move::can_fuse() const {
  if (call.kind != Kind::all_gather && call.kind != Kind::all_to_all) return false;
  for (int rank = 0; rank < size_; ++rank) {
    const Share& share = queue_.shares[rank];
    const bool is_long = queue_.records[rank].array.bytes() > share.chunk;
    if (!is_long || !piece_for(rank).contiguous() || !destination(share).contiguous()) return false;
  }
  return true;
}

// A step between two ranks in one pass: the peer's window and this rank's own go to `out`, and the
// next window takes the place of the peer's. False if there is no such window.
bool Move::fused_step(i64 step) {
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

void Move::consume(i64 step) {
  if (fuses_ && fused_step(step)) return;
  // Starting with its own piece, each rank visits the others in a different order.
  for (int index = 0, sender = rank_; index < size_;
       ++index, sender = sender + 1 == size_ ? 0 : sender + 1) {
    const Share& share = queue_.shares[sender];
    const Overlap part(step, share.chunk, share.offset, share.bytes);
    if (part.bytes <= 0) continue;
    const View to = destination(share);
    if (sender == rank_) {
      to.write(part.in_piece, part.bytes, piece_for(rank_), store_);
    } else {
      const char* window =
          uses_spare(step) ? staging_.spare(step, share.chunk) : published_by(sender);
      const char* from = share.direct ? share.direct + part.in_piece : window + part.in_window;
      to.write(part.in_piece, part.bytes, from, store_);
    }
  }
}

}  // namespace rankmesh
