#include "collectives/algorithms/neighbors.hpp"

namespace rankmesh {
namespace {

constexpr i64 kMostStreamInExtension = 2 * kKiB;
constexpr size_t kMostMismatches = 16;
constexpr size_t kMostNoteBytes = 4 * kKiB;
constexpr u64 kAnyArray = 0;

// Of the dtype and the shape.
u64 digest_of(const Array& array) {
  if (!array) return kAnyArray;
  u64 digest = array.text.empty() ? 0 : std::hash<std::string>{}(array.text);
  digest = mix(digest, u64(array.dtype) << 8 | array.ndim);
  for (int axis = 0; axis < array.ndim; ++axis) digest = mix(digest, array.shape[axis]);
  return digest | 1;
}

i64 bytes_in_stream(const Array& array) {
  return array ? round_up(array.bytes(), 8) + 8 * array.description_words() : 0;
}

// Calls `copy(offset in the piece, offset in the window, bytes)` if the two meet.
template <class Copy>
void where_they_meet(i64 offset, i64 bytes, i64 window, i64 window_end, Copy copy) {
  const i64 begin = std::max(offset, window), end = std::min(offset + bytes, window_end);
  if (begin < end) copy(begin - offset, begin - window, end - begin);
}

}  // namespace

// The stream's length, the counts of pieces and of receiving ports, the pieces, the digest that
// each receiving port wants, and a short stream.
class NeighborExchange::Ports {
 public:
  static constexpr i64 kPieceWords = 3, kHeadWords = 2;
  static_assert(8 * (8 + (kPieceWords + 1) * Topology::kMaxPorts) + kMostStreamInExtension <=
                Staging::kHeaderBytes);

  explicit Ports(const i64* words) : words_(words), pieces_(u16(words[1])) {}

  i64 stream_bytes() const { return words_[0]; }
  // One piece serves all ports. Its size leaves out the description.
  Piece piece(int port) const {
    const i64* at = words_ + kHeadWords + kPieceWords * (pieces_ == 1 ? 0 : port);
    return {u64(at[0]), at[1], at[2]};
  }
  i64 end_of_piece(int port) const {
    return pieces_ == 1 || port + 1 == pieces_ ? stream_bytes() : piece(port + 1).offset;
  }
  u64 wanted(int port) const { return digests()[port]; }
  const char* short_stream() const {
    const auto* start = reinterpret_cast<const char*>(digests() + (words_[1] >> 16));
    return stream_bytes() <= kMostStreamInExtension ? start : nullptr;
  }

 private:
  const i64* digests() const { return words_ + kHeadWords + kPieceWords * pieces_; }

  const i64* words_;
  int pieces_;
};

NeighborExchange::Ports NeighborExchange::ports_of(int rank) const {
  const char* const after_record = first_step_.records()[rank].payload();
  return Ports(rank == rank_ ? extension_.data() : reinterpret_cast<const i64*>(after_record));
}

i64 NeighborExchange::prepare() {
  for (const Array& x : sends) stream_bytes_ += bytes_in_stream(x);
  const i64 stream_words = stream_bytes_ <= kMostStreamInExtension ? stream_bytes_ / 8 : 0;
  extension_.resize(Ports::kHeadWords + Ports::kPieceWords * sends.size() + receives.size() +
                    stream_words);
  i64* next = extension_.data();
  *next++ = stream_bytes_;
  *next++ = sends.size() | receives.size() << 16;
  i64 offset = 0;
  for (const Array& x : sends) {
    *next++ = digest_of(x);
    *next++ = std::exchange(offset, offset + bytes_in_stream(x));
    *next++ = x.bytes();
  }
  for (const Received& each : receives) *next++ = digest_of(each.out);
  write_stream(0, 8 * stream_words, reinterpret_cast<char*>(next));
  incoming_.reserve(receives.size());
  const bool is_deferred = team().span() && stream_bytes_ > team().span()->most_bytes(call);
  if (stream_words == 0 && !is_deferred) first_bytes_ = stream_bytes_;
  return 0;
}

void NeighborExchange::write_stream(i64 begin, i64 end, char* to) const {
  i64 offset = 0;
  for (const Array& x : sends) {
    if (!x) continue;
    where_they_meet(offset, x.bytes(), begin, end,
                    [&](i64 from, i64 at, i64 bytes) { View(x).read(from, bytes, to + at); });
    offset += round_up(x.bytes(), 8);
    const i64 description_bytes = 8 * x.description_words();
    where_they_meet(offset, description_bytes, begin, end, [&](i64 from, i64 at, i64 bytes) {
      i64 words[Description::kMaxWords];
      x.describe(words);
      std::memcpy(to + at, reinterpret_cast<char*>(words) + from, bytes);
    });
    offset += description_bytes;
  }
}

bool NeighborExchange::fits(const Edge& edge) const {
  const u64 wanted = ports_of(edge.receiver).wanted(edge.receive_port);
  return wanted == kAnyArray || wanted == ports_of(edge.sender).piece(edge.send_port).digest;
}

void NeighborExchange::add_to_summary(Summary& summary) const {
  summary.agreed =
      std::ranges::all_of(topology_->edges, [&](const Edge& edge) { return fits(edge); });
  for (int rank = 0; rank < size_; ++rank) {
    const Ports ports = ports_of(rank);
    if (!ports.short_stream())
      summary.longest_staged = std::max(summary.longest_staged, ports.stream_bytes());
  }
}

void NeighborExchange::explain_extension() {
  for (const Edge& edge : topology_->edges) {
    if (fits(edge)) continue;
    mismatches_.push_back(edge);
    if (edge.sender == rank_) add_to_note(sent_from(edge.send_port));
    if (edge.receiver == rank_) add_to_note(receives[edge.receive_port].out);
    if (mismatches_.size() == kMostMismatches) break;
  }
}

// A note describes this rank's ends of the mismatches, in their order, as far as they fit.
void NeighborExchange::add_to_note(const Array& array) {
  std::vector<i64> words(array.description_words());
  array.describe(words.data());
  if (call.note.size() + 8 * words.size() > kMostNoteBytes) words.assign(1, 0);
  call.note.append(reinterpret_cast<char*>(words.data()), 8 * words.size());
}

std::vector<NeighborExchange::EdgeMismatch> NeighborExchange::mismatches() const {
  std::vector<EdgeMismatch> all;
  std::vector<size_t> bytes_read(size_);
  const auto next_description = [&](int rank) {
    const std::string& note = reports.at(rank).note;
    std::vector<i64> words(kMostNoteBytes / 8);
    note.copy(reinterpret_cast<char*>(words.data()), kMostNoteBytes,
              std::min(bytes_read[rank], note.size()));
    const Description description(words.data());
    bytes_read[rank] += description.words().size_bytes();
    if (description.dtype() == Dtype::none) words.clear();
    return words;
  };
  for (const Edge& edge : mismatches_) {
    all.push_back({edge, next_description(edge.sender), next_description(edge.receiver)});
  }
  return all;
}

i64 NeighborExchange::count_steps() {
  if (summary_.longest_staged > 0) {
    staging_.note_buffers_used();
    last_step_ = (summary_.longest_staged - 1) / staging_.common_chunk();
  }
  for (const Edge& edge : topology_->edges_into(rank_)) {
    first_step_.load(edge.sender);
    const Ports ports = ports_of(edge.sender);
    const Piece piece = ports.piece(edge.send_port);
    Received& received = receives[edge.receive_port];
    const i64 bytes =
        received.out ? received.out.bytes() : ports.end_of_piece(edge.send_port) - piece.offset;
    if (!received.out && !(received.block = allocate_block(bytes))) return 0;
    incoming_.push_back(
        {edge, piece.offset, bytes, round_up(piece.bytes, 8), ports.short_stream()});
  }
  return last_step_ + 1;
}

void NeighborExchange::publish(i64 step, char* to) {
  const i64 chunk = staging_.common_chunk();
  if (first_bytes_ > 0) write_stream(step * chunk, (step + 1) * chunk, to);
}

void NeighborExchange::consume(i64 step) {
  const i64 chunk = staging_.common_chunk();
  for (const Incoming& each : incoming_) {
    auto& [out, block] = receives[each.edge.receive_port];
    const auto store = [&](i64 at, i64 bytes, const char* from) {
      block ? copy_bytes(block.get() + at, from, bytes) : View(out).write(at, bytes, from);
    };
    if (each.in_extension) {
      if (step == 0 && each.bytes > 0) store(0, each.bytes, each.in_extension + each.offset);
    } else if (each.edge.sender != rank_) {
      where_they_meet(each.offset, each.bytes, step * chunk, (step + 1) * chunk,
                      [&](i64 at, i64 from, i64 bytes) {
                        store(at, bytes, staging_.input(each.edge.sender) + from);
                      });
    } else if (step == 0 && block) {  // A rank cannot read back what it has published.
      write_stream(each.offset, each.offset + each.bytes, block.get());
    } else if (step == 0 && each.bytes > 0) {
      View(out).write(0, each.bytes, View(sent_from(each.edge.send_port)), Store::cached);
    }
    if (step < last_step_ || !block) continue;
    out.take_spec(Description(reinterpret_cast<i64*>(block.get() + each.description_offset)));
    out.lay_over(block.get());
  }
}

}  // namespace rankmesh
