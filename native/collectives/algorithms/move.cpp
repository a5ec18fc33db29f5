#include "collectives/algorithms/move.hpp"

#include "job/process.hpp"

namespace rankmesh {
namespace {

// Of what a rank copies in a single copy. Between steps there is room for signals and timeouts.
constexpr i64 kDirectBytesPerStep = 8 * kMiB;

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
  if (!is_from_root(call.kind)) return staging_.common_chunk();
  if (team().tuning().oversubscribed || team().span()) return staging_.chunk();
  return std::min(staging_.chunk(), std::max(16 * kKiB, round_up(stream_bytes / 8, kLine)));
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
  published_step_ = -1;
  publishes_ = call.x && size_ > 1 && !(call.kind == Kind::gather && rank_ == call.root);
  if (!publishes_) return 0;
  stream_bytes_ = call.x.bytes();
  const View x(call.x);
  if (stream_bytes_ > 0 && !team().span() && x.contiguous() && call.x.is_outermost(call.axis) &&
      (!may_overlap(call.x, out) || (call.kind == Kind::broadcast && safe_in_place()))) {
    source_ = team().process().pool().offer(x, stream_bytes_);
    if (!source_ && may_offer_address()) source_ = Source::at_address(x.data());
  }
  publishes_ = !source_ && stream_bytes_ > 0;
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
    if (call.kind == Kind::all_gather || team().span())
      return View(call.x).read(part.in_piece, part.bytes, to);
    const bool from_memory = choose_store(stream_bytes_ / 2) == Store::streamed;
    team().process().adaptive_copy().copy(View(call.x), part.in_piece, part.bytes, to, from_memory);
    return;
  }
  const i64 row_bytes = stream_bytes_ / call.x.shape[call.axis];
  const bool is_interleaved = interleaves(stream_bytes_);
  i64 offset = 0;
  for (int index = 0, receiver = first_piece(rank_, size_);
       index < size_ && offset < (step + 1) * chunk;
       ++index, receiver = receiver + 1 == size_ ? 0 : receiver + 1) {
    const i64 bytes = (call.bound(receiver + 1, size_) - call.bound(receiver, size_)) * row_bytes;
    const Overlap part(step, chunk, offset, bytes);
    if (receiver != rank_ && part.bytes > 0) {
      piece_for(receiver).read(part.in_piece, part.bytes, to + part.in_window);
    }
    if (!is_interleaved) offset += bytes;
  }
}

void Move::find_share(int sender, const Record& record) {
  Share& share = queue_.shares[sender] = {};
  const i64 stream_bytes = share.bytes = record.array.bytes();
  i64 position = 0;
  if (is_cut(call.kind)) {
    const i64 row_bytes = record.array.bytes(record.head.axis), first = first_piece(sender, size_);
    position = record.bound(rank_) * row_bytes;
    share.bytes = record.piece_length(rank_) * row_bytes;
    share.offset = position - record.bound(first) * row_bytes + (rank_ < first) * stream_bytes;
  }
  share.chunk = chunk_for(stream_bytes);
  const Source source = record.source();
  if (source || (sender == rank_ && !publishes_)) {
    share.offset = 0;
    share.chunk = round_up(divide_up(share.bytes, data_steps_), kLine);
  } else if (interleaves(stream_bytes)) {
    share.offset = 0;
  }
  if (source.is_remote()) {
    share.address = source.position() + position;
  } else if (source) {
    share.direct = locate_in_pool(sender) + position;
  }
}

i64 Move::count_steps() {
  const i64 staged = longest_staged();
  const bool reads_all = call.kind == Kind::all_gather || call.kind == Kind::gather;
  const i64 direct = summary_.longest_direct * (reads_all && summary_.any_direct ? size_ : 1);
  data_steps_ = 1;
  if (staged > chunk_for(staged)) data_steps_ = divide_up(staged, chunk_for(staged));
  if (direct > kDirectBytesPerStep) {
    data_steps_ = std::max(data_steps_, divide_up(direct, kDirectBytesPerStep));
  }
  // An array that is read where it is must stay put until one more step says that all are done.
  const i64 steps = data_steps_ + summary_.any_direct;
  // One-way traffic is quickest through lines that have had time to leave their reader's cache.
  spare_until_ = is_from_root(call.kind) && size_ > 1 ? steps - 1 : 0;

  const Records records = first_step_.load_senders(call);
  const bool has_out = bool(out);
  receives_ = find_result_spec(records, rank_, out) && (has_out || allocate_out());
  if (!receives_) return steps;
  first_sender_ = is_from_root(call.kind) ? call.root : 0;
  senders_ = is_from_root(call.kind) ? 1 : size_;
  for (i64 sender = first_sender_, start = 0; sender < first_sender_ + senders_; ++sender) {
    find_share(sender, records[sender]);
    if (!is_joined(call.kind)) continue;
    Share& share = queue_.shares[sender];
    share.start = start;
    start += share.length = joined_length(records[sender], rank_);
    if (call.wants_counts) counts.push_back(share.length);
  }
  if (has_out && may_overlap(call.x, out) && !safe_in_place() && !detach_input()) {
    forgo_result();
    receives_ = false;
  }
  // From a root, a rank either reads an array or writes one.
  store_ = choose_store(out.bytes() / (is_from_root(call.kind) ? 2 : 1));
  return steps;
}

// Whether every byte of `x` is published before `out` overwrites it, and need not be sent again.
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
  return !summary_.any_direct;
}

void Move::read_remote(int sender, const View& to, i64 offset, i64 bytes) {
  const i64 address = queue_.shares[sender].address;
  if (to.contiguous()) return void(read_peer(sender, address + offset, to.data() + offset, bytes));
  for (const i64 end = offset + bytes; offset < end; offset += staging_.common_chunk()) {
    const i64 part = std::min(staging_.common_chunk(), end - offset);
    if (!read_peer(sender, address + offset, staging_.scratch(), part)) return;
    to.write(offset, part, staging_.scratch(), store_);
  }
}

void Move::take(int sender, i64 step) {
  const Share& share = queue_.shares[sender];
  const Overlap part(step, share.chunk, share.offset, share.bytes);
  if (part.bytes <= 0) return;
  const View to = destination(share);
  if (sender == rank_) return to.write(part.in_piece, part.bytes, piece_for(rank_), store_);
  if (share.address) return read_remote(sender, to, part.in_piece, part.bytes);
  const char* const from = share.direct       ? share.direct + part.in_piece
                           : uses_spare(step) ? staging_.spare(step, share.chunk) + part.in_window
                                              : published_by(sender) + part.in_window;
  to.write(part.in_piece, part.bytes, from, store_);
}

// Starting with its own piece, each rank visits the others in a different order.
void Move::consume(i64 step) {
  if (!receives_) return;
  if (senders_ == 1) return take(first_sender_, step);
  for (int sender = rank_; sender < size_; ++sender) take(sender, step);
  for (int sender = 0; sender < rank_; ++sender) take(sender, step);
}

}  // namespace rankmesh
