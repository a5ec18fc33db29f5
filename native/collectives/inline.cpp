#include "collectives/inline.hpp"

#include "collectives/algorithms/move.hpp"
#include "collectives/algorithms/slice_fold.hpp"
#include "job/process.hpp"

namespace rankmesh {
namespace {

// Up to here, no array is cut into chunks or read from the pool.
constexpr i64 kMostInlineBytes = 16 * kKiB;
constexpr int kInlineSpins = 128;
constexpr int kAsyncSpins = 24;  // About what it costs to make an operation instead.
constexpr int kInlineYields = 8;

struct Flat {
  explicit Flat(const Array& array) : data(array.data), bytes(array ? array.itemsize : 0) {
    for (int axis = array.ndim - 1; axis >= 0; --axis) {
      contiguous &= array.strides[axis] == bytes || array.shape[axis] == 1;
      bytes *= array.shape[axis];
    }
  }

  char* data;
  i64 bytes;
  bool contiguous = true;
};

// One rank's part in the step.
class Step {
 public:
  Step(Team& team, const Call& call, InlineResult& result, bool is_async)
      : team_(team), call_(call), result_(result), is_async_(is_async) {}

  InlineOutcome run();

 private:
  bool suits() const;
  bool open(i64 published_bytes, auto publish);
  InlineOutcome finish();
  InlineOutcome take_shared_result();
  InlineOutcome reduce();
  InlineOutcome move();
  InlineOutcome only_agree();
  bool find_same_records();
  i64 even_piece() const;
  InlineOutcome join_evenly(i64 piece);
  // The rest is for the kinds that cut `x`.
  i64 bound(int index) const {
    return call_.bounds.empty() ? index * even_length_ + std::min<i64>(index, longer_pieces_)
                                : call_.bounds[index];
  }
  i64 piece_bytes(int rank) const { return (bound(rank + 1) - bound(rank)) * row_bytes_; }
  View piece_of_x(int rank) const {
    return View(call_.x, call_.axis, bound(rank), bound(rank + 1) - bound(rank));
  }
  const char* flat_piece(int rank) const {  // Null unless the pieces lie one after another.
    return x_.contiguous && call_.axis == 0 ? x_.data + bound(rank) * row_bytes_ : nullptr;
  }
  void read_piece(int rank, char* to) const {
    const char* const flat = flat_piece(rank);
    flat ? copy_bytes(to, flat, piece_bytes(rank))
         : piece_of_x(rank).read(0, piece_bytes(rank), to);
  }
  // Of a peer that has this rank's record.
  const char* published_by(int peer) const {
    const i64* const theirs = staging_.header(peer);
    return Record::has_payload(theirs) ? reinterpret_cast<const char*>(theirs + record_words_)
                                       : staging_.input(peer);
  }

  Team& team_;
  const Call& call_;
  InlineResult& result_;
  const bool is_async_;
  CollectiveQueue& queue_ = team_.collectives();
  Staging& staging_ = queue_.staging;
  FirstStep& first_step_ = queue_.first_step;
  const Kind kind_ = call_.kind;
  const int rank_ = team_.rank(), size_ = team_.size();
  const i64 most_bytes_ = std::min(
      kMostInlineBytes, team_.span() ? team_.span()->most_bytes(call_) : staging_.chunk() / 2);
  const i64 most_words_ = Record::most_words(call_, result_.out);
  const Flat x_{call_.x}, out_{result_.out};
  Algorithm algorithm_ = Algorithm::automatic;
  bool uses_buffers_ = false;
  i64 record_words_ = 0, even_length_ = 0, longer_pieces_ = 0, row_bytes_ = 0;
  i64 words_[Collective::kShortRecordWords];
};

bool Step::suits() const {
  if (!queue_.is_idle() || team_.broken() || most_words_ > Collective::kShortRecordWords ||
      std::max(x_.bytes, out_.bytes) > most_bytes_) {
    return false;
  }
  if (x_.bytes == 0 || out_.bytes == 0) return true;
  if (!x_.contiguous || !out_.contiguous) return !may_overlap(call_.x, result_.out);
  const bool is_apart = x_.data >= out_.data + out_.bytes || out_.data >= x_.data + x_.bytes;
  const bool is_in_place = x_.data == out_.data && x_.bytes == out_.bytes;
  return is_apart || (is_in_place && !is_cut(kind_) && !is_joined(kind_));
}

// Whether all ranks have arrived soon.
bool Step::open(i64 published_bytes, auto publish) {
  record_words_ = Record::write(words_, call_, result_.out, Source()) - words_;
  const bool rides = Collective::rides_with_record(published_bytes, most_words_);
  if (rides) Record::announce_payload(words_);
  uses_buffers_ = !rides && (call_.x || result_.out);
  staging_.begin_step();
  if (published_bytes > 0) {
    publish(rides ? reinterpret_cast<char*>(words_ + record_words_) : staging_.input(rank_));
  }
  std::memcpy(staging_.header(rank_), words_, 8 * record_words_ + (rides ? published_bytes : 0));
  const i32 riding = rides ? i32(published_bytes) : 0;
  first_step_.arrive(words_, algorithm_,
                     {i32(8 * record_words_) + riding, i32(published_bytes) - riding});
  Process& process = team_.process();
  if (!process.oversubscribed() || team_.span()) {
    return staging_.all_arrived(team_.spins(is_async_ ? kAsyncSpins : kInlineSpins));
  }
  for (int yields = 0; !staging_.all_arrived(0); ++yields) {
    if (is_async_ || yields == kInlineYields || !process.wait_policy().yield(sys::now())) {
      return false;
    }
  }
  return true;
}

InlineOutcome Step::finish() {
  if (uses_buffers_) staging_.note_buffers_used();
  staging_.wake_sleepers();
  queue_.count_issued();
  return InlineOutcome::finished;
}

// Whether all ranks make the very same call.
bool Step::find_same_records() {
  if (staging_.uses_tree()) return first_step_.summary().is_uniform;
  i64 payload_flag = 0;
  Record::announce_payload(&payload_flag);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const i64* const theirs = staging_.header(peer);
    if ((theirs[0] | payload_flag) != (words_[0] | payload_flag)) return false;
    for (i64 word = 1; word < record_words_; ++word) {
      if (theirs[word] != words_[word]) return false;
    }
    uses_buffers_ |= !(theirs[0] & payload_flag) && kind_ != Kind::barrier;
  }
  return true;
}

// The layout is that of SharedResult.
InlineOutcome Step::take_shared_result() {
  const bool has_all = open(x_.bytes, [&](char* to) {
    x_.contiguous ? copy_bytes(to, x_.data, x_.bytes) : View(call_.x).read(0, x_.bytes, to);
  });
  if (!has_all || !first_step_.summary().has_result) return InlineOutcome::opened;
  if (out_.bytes > 0) {
    const i64 offset = SharedResult::offset_for(call_, rank_, size_);
    copy_bytes(out_.data, staging_.shared_result() + offset, out_.bytes);
  }
  return finish();
}

// The layout is that of OneShot or ReduceScatter.
InlineOutcome Step::reduce() {
  if (!out_.contiguous) return InlineOutcome::unsuited;
  if (algorithm_ == Algorithm::shared_result) return take_shared_result();
  const bool is_scattered = kind_ == Kind::reduce_scatter;
  if (!is_scattered && algorithm_ != Algorithm::one_shot) return InlineOutcome::unsuited;
  i64 window = x_.bytes;
  const auto place = [&](int sender, int owner) {
    return is_scattered ? SliceFold::window_index(sender, owner, size_) * window : 0;
  };
  if (is_scattered) {
    window = piece_bytes(0);  // An even cut has its longest pieces first.
    for (int owner = 1; !call_.bounds.empty() && owner < size_; ++owner) {
      window = std::max(window, piece_bytes(owner));
    }
  }
  // A mean of integers is wider than they are, and the ranks must all choose alike.
  const i64 widening = call_.op == Op::mean && call_.x.dtype <= Dtype::uint64 ? 8 : 1;
  const int windows = is_scattered ? std::max(size_ - 1, 1) : 1;
  if (window * windows * widening > staging_.common_chunk()) return InlineOutcome::unsuited;
  const bool is_read = is_scan(kind_)
                           ? rank_ < size_ - 1
                           : size_ > 1 && !(kind_ == Kind::reduce && rank_ == call_.root);

  char* const packed = staging_.scratch();  // Where a SliceFold that takes over expects it.
  const char* own = x_.data;
  if (is_scattered && !(own = flat_piece(rank_))) {
    const View view = piece_of_x(rank_);
    own = view.contiguous() ? view.data() : packed;
    if (!view.contiguous()) view.read(0, piece_bytes(rank_), packed);
  } else if (!is_scattered && !x_.contiguous) {
    View(call_.x).read(0, x_.bytes, packed);
    own = packed;
  }
  const bool has_all = open(is_read ? windows * window : 0, [&](char* to) {
    if (!is_scattered) return copy_bytes(to, own, x_.bytes);
    for (int owner = 0; owner < size_; ++owner) {
      if (owner != rank_) read_piece(owner, to + place(rank_, owner));
    }
  });
  if (!has_all || !find_same_records()) return InlineOutcome::opened;
  if (out_.bytes > 0) {
    const char** const sources = first_step_.sources.data();
    const int folded = !is_scan(kind_) ? size_ : rank_ + (kind_ == Kind::scan);
    for (int peer = 0; peer < folded; ++peer) {
      sources[peer] = peer == rank_ ? own : published_by(peer) + place(peer, rank_);
    }
    kernels.find_fold(call_.x.dtype, call_.op)(out_.data, sources, folded, 0, result_.out.count());
  }
  return finish();
}

// What each rank sends this one if all make this very call, and that then fills a flat `out`.
// Otherwise 0, and the records must be read.
i64 Step::even_piece() const {
  if (!x_.contiguous || !out_.contiguous || call_.axis != 0 || call_.join_axis != 0 ||
      call_.wants_counts || !call_.bounds.empty()) {
    return 0;
  }
  if (kind_ == Kind::broadcast) return out_.bytes;
  const auto expects = [&](i64 length) {
    return std::ranges::all_of(call_.expected, [&](i64 n) { return n == length; });
  };
  if (kind_ == Kind::all_gather) {
    return out_.bytes == size_ * x_.bytes && expects(call_.x.shape[0]) ? x_.bytes : 0;
  }
  const bool is_even = kind_ == Kind::all_to_all && longer_pieces_ == 0 && out_.bytes == x_.bytes &&
                       expects(even_length_);
  return is_even ? piece_bytes(0) : 0;
}

InlineOutcome Step::join_evenly(i64 piece) {
  if (kind_ == Kind::broadcast) {
    const char* const from = rank_ == call_.root ? x_.data : published_by(call_.root);
    if (from != out_.data) copy_bytes(out_.data, from, piece);
    return finish();
  }
  if (staging_.uses_tree() && first_step_.summary().has_result) {
    copy_bytes(out_.data, staging_.shared_result(), out_.bytes);
    return finish();
  }
  const bool cut = kind_ == Kind::all_to_all;
  for (int peer = 0; peer < size_; ++peer) {
    const int index = peer + rank_ < size_ ? peer + rank_ : peer + rank_ - size_;
    const char* const from =
        peer == rank_ ? x_.data + cut * rank_ * piece : published_by(peer) + cut * index * piece;
    copy_bytes(out_.data + peer * piece, from, piece);
  }
  return finish();
}

// The layout is that of Move.
InlineOutcome Step::move() {
  if (algorithm_ == Algorithm::single_copy) return InlineOutcome::unsuited;
  const bool cut = is_cut(kind_), joined = is_joined(kind_);
  const auto first_piece = [&](int sender) { return Move::first_piece(sender, size_); };
  const bool publishes = size_ > 1 && !(kind_ == Kind::gather && rank_ == call_.root);
  const bool has_all = open(publishes ? x_.bytes : 0, [&](char* to) {
    if (!cut && x_.contiguous) return copy_bytes(to, x_.data, x_.bytes);
    if (!cut) return View(call_.x).read(0, x_.bytes, to);
    for (int index = 0, peer = first_piece(rank_); index < size_; ++index, ++peer) {
      if (peer == size_) peer = 0;
      if (peer != rank_) read_piece(peer, to);
      to += piece_bytes(peer);
    }
  });
  if (!has_all) return InlineOutcome::opened;
  if (const i64 piece = even_piece(); piece > 0 && find_same_records()) return join_evenly(piece);
  const Summary summary = first_step_.summary();
  if (!summary.agreed || summary.leaves_joins || summary.any_direct ||
      std::max(summary.longest_staged, summary.longest_direct) > most_bytes_) {
    return InlineOutcome::opened;
  }
  const Records records = first_step_.load_senders(call_);
  for (int rank = 0; size_ == 2 && rank < size_; ++rank) {
    uses_buffers_ |= records[rank].has_array() && !records[rank].has(Record::kPayload);
  }

  Array& out = result_.out;
  const bool has_out = bool(out);
  if ((!has_out || call_.wants_counts) && !find_result_spec(records, rank_, out)) return finish();
  if (!has_out) {
    if (!(result_.block = allocate_block(out.bytes()))) {
      out.dtype = Dtype::none;
      return InlineOutcome::opened;
    }
    out.lay_over(result_.block.get());
  }
  // Pieces that lie one after another need no views, which are a tenth of a small call.
  const bool is_flat = out_.contiguous && out.is_outermost(call_.join_axis);
  char* next = out.data;
  for (i64 sender = joined ? 0 : call_.root, start = 0; sender < (joined ? size_ : call_.root + 1);
       ++sender) {
    const Record& record = records[sender];
    i64 offset = 0, bytes = record.array.bytes();
    if (cut) {
      const i64 row_bytes = record.array.bytes(record.head.axis), first = first_piece(sender);
      offset = (record.bound(rank_) - record.bound(first)) * row_bytes + (rank_ < first) * bytes;
      bytes = record.piece_length(rank_) * row_bytes;
    }
    const i64 length = joined ? joined_length(record, rank_) : 0;
    if (call_.wants_counts) result_.counts.push_back(length);
    const bool is_own = sender == rank_;
    if (bytes > 0 && is_flat && (!is_own || (!cut && x_.contiguous))) {
      const char* const from = is_own ? x_.data : first_step_.published_by(sender) + offset;
      if (from != next) copy_bytes(next, from, bytes);
    } else if (bytes > 0) {
      const View to(out, joined ? call_.join_axis : -1, start, length);
      is_own ? to.write(0, bytes, cut ? piece_of_x(rank_) : View(call_.x), Store::cached)
             : to.write(0, bytes, first_step_.published_by(sender) + offset);
    }
    start += length;
    next += bytes;
  }
  return finish();
}

// A barrier, or a reduction whose caller has the function, and does the rest by messages.
InlineOutcome Step::only_agree() {
  return open(0, [](char*) {}) && find_same_records() ? finish() : InlineOutcome::opened;
}

InlineOutcome Step::run() {
  if (!suits()) return InlineOutcome::unsuited;
  if (kind_ == Kind::barrier || call_.op == Op::custom) return only_agree();
  algorithm_ = queue_.selector.choose(call_, x_.bytes);
  if (is_cut(kind_) && call_.x) {
    const i64 length = call_.x.shape[call_.axis];
    even_length_ = length / size_;
    longer_pieces_ = length % size_;
    row_bytes_ = call_.x.itemsize;
    for (int axis = 0; axis < call_.x.ndim; ++axis) {
      if (axis != call_.axis) row_bytes_ *= call_.x.shape[axis];
    }
  }
  return is_reduction(kind_) ? reduce() : move();
}

}  // namespace

[[gnu::flatten]] InlineOutcome run_inline(Team& team, const Call& call, InlineResult& result,
                                          bool is_async) {
  return Step(team, call, result, is_async).run();
}

}  // namespace rankmesh
