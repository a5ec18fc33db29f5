#include "collectives/instant.hpp"

#include "collectives/collective.hpp"
#include "collectives/reduction.hpp"
#include "job/process.hpp"

namespace rankmesh {
namespace {

// Up to here, no array is cut into chunks or read from the pool.
constexpr i64 kMostInstantBytes = 16 * kKiB;
constexpr int kInstantSpins = 128;
constexpr int kInstantYields = 8;

struct Flat {
  explicit Flat(const Array& array) : data(array.data), bytes(array ? array.itemsize : 0) {
    for (int axis = array.ndim - 1; axis >= 0; --axis) {
      contiguous &= array.strides[axis] == bytes || array.shape[axis] == 1;
      bytes *= array.shape[axis];
    }
  }
  bool overlaps(const Flat& other) const {
    return data < other.data + other.bytes && other.data < data + bytes;
  }

  char* data;
  i64 bytes;
  bool contiguous = true;
};

bool suits(Team& team, const Call& call, const Flat& x, const Flat& out) {
  const int size = team.size();
  if (call.kind == Kind::barrier) return true;
  if (!x.contiguous || !out.contiguous || out.bytes == 0 || !call.bounds.empty() ||
      call.axis != 0 || call.join_axis != 0 || call.wants_counts || call.op == Op::custom ||
      (is_reduction(call.kind) && folded_dtype(call.x.dtype, call.op) != call.x.dtype) ||
      std::max(x.bytes, out.bytes) > std::min(kMostInstantBytes, team.entry().chunk_bytes / 2)) {
    return false;
  }
  const bool apart = !x.overlaps(out), in_place = x.data == out.data;
  switch (call.kind) {
    case Kind::broadcast:
      return apart || in_place;
    case Kind::all_reduce:
      return (apart || in_place) && !Reduction::is_worth_slicing(team, call.kind, x.bytes);
    case Kind::all_gather:
      return apart && out.bytes == size * x.bytes;
    case Kind::all_to_all:
      return apart && out.bytes == x.bytes && call.x.shape[0] % size == 0 &&
             std::ranges::all_of(call.expected, [&](i64 n) { return n * size == call.x.shape[0]; });
    case Kind::reduce_scatter:
      return apart && x.bytes == size * out.bytes &&
             team.entry().chunk_bytes >= size * (kLine + out.bytes);
    default:
      return false;
  }
}

// Where a sender's piece for a receiver lies in what it publishes; see Move and Reduction.
i64 place_of(Kind kind, int sender, int receiver, int size, i64 piece) {
  const int turn = kind == Kind::all_to_all ? sender + receiver : receiver - sender - 1 + size;
  return (turn < size ? turn : turn - size) * piece;
}

bool await_all(Stage& stage, bool crowded) {
  if (!crowded) return stage.all_arrived(kInstantSpins);
  for (int yields = 0; stage.voucher_rank() < 0 && !stage.all_arrived(0); ++yields) {
    if (yields == kInstantYields) return false;
    sys::yield();
  }
  return true;
}

}  // namespace

Instant run_instantly(Team& team, const Call& call, const Array& result) {
  CollectiveQueue& queue = team.collectives();
  const Flat x(call.x), out(result);
  const i64 most_words = Record::most_words(call, result);
  if (!queue.is_idle() || team.broken() || most_words > Collective::kInlineWords ||
      !suits(team, call, x, out)) {
    return Instant::unsuited;
  }
  const Kind kind = call.kind;
  const int rank = team.rank(), size = team.size();
  const bool cut = is_cut(kind);
  const i64 piece = kind == Kind::all_to_all ? x.bytes / size : cut ? out.bytes : x.bytes;
  const i64 published = size == 1 ? 0 : kind == Kind::reduce_scatter ? x.bytes - piece : x.bytes;
  const bool rides = Collective::rides_with_record(published, most_words);

  i64 words[Collective::kInlineWords];
  const i64 record_words = Record::write(words, call, result, Pool::kOutside) - words;
  const i64 plain_head = words[0];
  Record::announce_payload(words);
  const i64 loaded_head = words[0];
  if (!rides) words[0] = plain_head;

  Stage& stage = queue.stage;
  stage.begin_step();
  char* const to = rides ? reinterpret_cast<char*>(words + record_words) : stage.input(rank);
  if (!cut && published > 0) copy_bytes(to, x.data, published);
  for (int peer = 0; cut && peer < size; ++peer) {
    if (peer == rank) continue;
    copy_bytes(to + place_of(kind, rank, peer, size, piece), x.data + peer * piece, piece);
  }
  std::memcpy(stage.slot(rank), words, 8 * record_words + (rides ? published : 0));
  stage.stamp();
  if (!await_all(stage, team.process().crowded())) return Instant::opened;

  bool uses_zones = kind != Kind::barrier && !rides;
  const auto finish = [&] {
    if (uses_zones) stage.note_zones_used();
    stage.wake_sleepers();
    queue.count_turn();
    return Instant::finished;
  };
  if (const int voucher = stage.voucher_rank(); voucher >= 0) {
    if (out.bytes > 0) copy_bytes(out.data, stage.result(voucher), out.bytes);
    return finish();
  }

  const char** const sources = queue.sources.data();
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;
    const i64* const theirs = stage.slot(peer);
    const bool loaded = theirs[0] == loaded_head;
    if (!(loaded || theirs[0] == plain_head)) return Instant::opened;
    for (i64 word = 1; word < record_words; ++word) {
      if (theirs[word] != words[word]) return Instant::opened;
    }
    uses_zones |= kind != Kind::barrier && !loaded;
    sources[peer] =
        loaded ? reinterpret_cast<const char*>(theirs + record_words) : stage.input(peer);
    if (cut) sources[peer] += place_of(kind, peer, rank, size, piece);
  }
  sources[rank] = cut ? x.data + rank * piece : x.data;

  if (is_reduction(kind)) {
    kernels.find_fold(call.x.dtype, call.op)(out.data, sources, size, 0, result.count());
  } else if (kind == Kind::broadcast) {
    if (sources[call.root] != out.data) copy_bytes(out.data, sources[call.root], out.bytes);
  } else if (kind != Kind::barrier) {
    for (int peer = 0; peer < size; ++peer)
      copy_bytes(out.data + peer * piece, sources[peer], piece);
  }
  if (stage.takes_vouchers() && (kind == Kind::barrier || kind == Kind::all_reduce)) {
    if (out.bytes > 0) copy_bytes(stage.result(rank), out.data, out.bytes);
    stage.vouch();
  }
  return finish();
}

}  // namespace rankmesh
