#include "collectives/algorithms/exchange.hpp"

#include <bit>
#include <map>

#include "job/process.hpp"

namespace rankmesh {
namespace {

constexpr int kMostEnds = 1024;
constexpr i64 kMostShortBytes = 512;
constexpr size_t kMostDiscords = 8;
// Several steps let a receiver start while its sender still copies.
constexpr i64 kLeastBytesPerStep = 16 * kKiB, kStepsWanted = 8;

u64 hash_of_edge(int sender, int receiver, int k, const Array& array, i64 bytes) {
  if (array.dtype == Dtype::pickle) bytes = 0;
  const u64 edge = u64(sender) << 40 | u64(receiver) << 24 | u64(k) << 8 | u64(array.dtype);
  // The hashes are added, so those of evenly spaced lengths must not be evenly spaced.
  return mix(mix(mix(mix(mix(0, edge), bytes), 0), 0), 0);
}

}  // namespace

// The head, the sends, the short pieces, and last the receives, which are seldom read.
class Exchange::Lists {
 public:
  static_assert(sizeof(Head) + kMostEnds * (sizeof(SendListing) + sizeof(Listing)) +
                    kMostShortBytes + 8 * kShortRecordWords <=
                Staging::kHeaderBytes);

  explicit Lists(const i64* words) : head(*reinterpret_cast<Head*>(const_cast<i64*>(words))) {}

  std::span<SendListing> sends() const {
    return {reinterpret_cast<SendListing*>(&head + 1), head.sends};
  }
  char* short_pieces() const { return reinterpret_cast<char*>(sends().data() + head.sends); }
  std::span<Listing> receives() const {
    return {reinterpret_cast<Listing*>(short_pieces() + head.short_bytes), head.receives};
  }

  Head& head;
};

Exchange::Lists Exchange::lists_of(int rank) const {
  const char* const after_record = first_step_.records()[rank].payload();
  return Lists(rank == rank_ ? extension_.data() : reinterpret_cast<const i64*>(after_record));
}

int Exchange::most_ends(Team& team) {
  return int(std::min<i64>(kMostEnds, team.collectives().staging.common_chunk() / 2));
}

bool Exchange::starts_piece(int index) const {
  if (ends[index].peer == rank_) return false;
  int before = index - 1;
  while (before >= 0 && ends[before].peer == rank_) --before;
  if (before < 0) return true;
  const Array &array = ends[index].array, &other = ends[before].array;
  return array.data != other.data || !(View(array) == View(other));
}

// What a buffer keeps free for rounding the windows up.
i64 Exchange::alignment_slack() const { return std::min(staging_.common_chunk() / 2, 4 * kKiB); }

i64 Exchange::steps_for(i64 staged_bytes) const {
  const i64 room = staging_.common_chunk() - alignment_slack();
  if (staged_bytes <= std::min(room, kLeastBytesPerStep)) return 1;
  const bool overlaps = !team().tuning().oversubscribed && !team().span();
  return std::max(divide_up(staged_bytes, room),
                  overlaps ? std::min(staged_bytes / kLeastBytesPerStep, kStepsWanted) : 1);
}

i64 Exchange::prepare() {
  i64 total = 0, padded = 0, pieces = 0;
  for (sends_ = 0; sends_ < std::ssize(ends) && ends[sends_].is_send; ++sends_) {
    if (!starts_piece(sends_)) continue;
    total += ends[sends_].array.bytes();
    padded += round_up(ends[sends_].array.bytes(), 8);
    ++pieces;
  }
  const bool is_short = padded <= kMostShortBytes;
  const size_t receives = ends.size() - sends_;
  const Head head{0, is_short ? 0 : total, u16(sends_), u16(receives), u32(is_short ? padded : 0)};
  const size_t words =
      (sizeof head + sends_ * sizeof(SendListing) + head.short_bytes + receives * sizeof(Listing)) /
      8;
  if (words > std::size(few_words_)) many_words_.resize(words);
  if (receives > std::size(few_origins_)) many_origins_.resize(receives);
  extension_ = {many_words_.empty() ? few_words_ : many_words_.data(), words};
  origins_ = {many_origins_.empty() ? few_origins_ : many_origins_.data(), receives};

  const Lists lists(extension_.data());
  lists.head = head;
  const i64 steps = steps_for(head.staged_bytes);
  const i64 alignment =
      is_short ? 8 : std::bit_floor(u64(std::min<i64>(kLine, alignment_slack() / pieces)));
  i64 offset = 0, window = 0;
  for (int index = 0; index < std::ssize(ends); ++index) {
    const auto& [peer, k, is_send, array, block] = ends[index];
    const Listing listing{u16(peer), u16(k), array.dtype, array.bytes()};
    if (!is_send) {
      lists.head.balance -= hash_of_edge(peer, rank_, k, array, listing.bytes);
      lists.receives()[index - sends_] = listing;
      continue;
    }
    lists.head.balance += hash_of_edge(rank_, peer, k, array, listing.bytes);
    if (starts_piece(index)) {
      offset += window;
      window = steps == 1 ? listing.bytes : divide_up(listing.bytes, steps);
      window = (window + alignment - 1) & -alignment;
      if (is_short) View(array).read(0, listing.bytes, lists.short_pieces() + offset);
    }
    lists.sends()[index] = {listing, i32(offset), i32(window)};
  }
  const bool is_deferred = team().span() && total > team().span()->most_bytes(call);
  if (!is_short && !is_deferred) first_bytes_ = offset + window;
  return 0;
}

[[gnu::noinline]] std::vector<Exchange::Discord> Exchange::find_discords() const {
  std::map<std::array<int, 3>, Discord> edges;
  for (int rank = 0; rank < size_; ++rank) {
    const Lists lists = lists_of(rank);
    for (const Listing& each : lists.sends()) {
      edges[{rank, each.peer, each.k}].sent = {each.dtype, each.bytes};
    }
    for (const Listing& each : lists.receives()) {
      edges[{each.peer, rank, each.k}].due = {each.dtype, each.bytes};
    }
  }
  std::vector<Discord> found;
  for (const auto& [edge, each] : edges) {
    const auto &sent = each.sent, &due = each.due;
    const bool is_untyped = sent.dtype == Dtype::uint8 || due.dtype == Dtype::uint8;
    if (sent.dtype == Dtype::pickle && due.dtype == Dtype::pickle) continue;
    if (sent.bytes == due.bytes && (sent.dtype == due.dtype || is_untyped)) continue;
    if (found.size() < kMostDiscords) found.push_back({edge[0], edge[1], sent, due});
  }
  return found;
}

void Exchange::add_to_summary(Summary& summary) const {
  u64 balance = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Head& head = lists_of(rank).head;
    balance += head.balance;
    summary.longest_staged = std::max(summary.longest_staged, head.staged_bytes);
  }
  summary.agreed = balance == 0 || find_discords().empty();
}

i64 Exchange::count_steps() {
  if (summary_.longest_staged > 0) staging_.note_buffers_used();
  const i64 steps = steps_for(summary_.longest_staged);
  for (int index = 0; Origin& origin : origins_) {
    End& end = ends[sends_ + index++];
    Array& array = end.array;
    const int peer = end.peer, k = end.k;
    first_step_.load(peer);
    const Lists lists = lists_of(peer);
    const auto sends = lists.sends();
    const auto is_its = [&](const Listing& each) { return each.peer == rank_ && each.k == k; };
    // A rank that sends to all lists them in order.
    auto sent = size_t(rank_) < sends.size() ? sends.begin() + rank_ : sends.end();
    if (sent == sends.end() || !is_its(*sent)) sent = std::ranges::find_if(sends, is_its);
    if (sent != sends.end() && array.dtype == Dtype::pickle) {
      if (!(end.block = allocate_block(array.shape[0] = sent->bytes))) return 0;
      array.lay_over(end.block.get());
    }
    if (sent == sends.end() || sent->bytes != array.bytes()) return 0;  // The hashes have collided.
    if (peer == rank_) {
      origin = {nullptr, &ends[sent - sends.begin()].array, 0,
                steps == 1 ? sent->bytes : round_up(divide_up(sent->bytes, steps), kLine)};
    } else {
      origin = {lists.head.staged_bytes == 0 ? lists.short_pieces() : nullptr, nullptr,
                sent->offset, sent->window};
    }
  }
  return steps;
}

void Exchange::publish(i64 step, char* to) {
  if (first_bytes_ == 0) return;
  i64 published = -1;
  for (int index = 0; const SendListing& each : Lists(extension_.data()).sends()) {
    const Array& array = ends[index++].array;
    if (each.peer == rank_ || each.bytes == 0) continue;
    if (std::exchange(published, each.offset) == each.offset) continue;
    const i64 start = step * each.window, bytes = std::min<i64>(each.window, each.bytes - start);
    if (bytes > 0) View(array).read(start, bytes, to + each.offset);
  }
}

void Exchange::consume(i64 step) {
  for (int index = 0; const Origin& origin : origins_) {
    const End& end = ends[sends_ + index++];
    const i64 total = end.array.bytes(), start = step * origin.window;
    const i64 bytes = std::min(origin.window, total - start);
    if (bytes <= 0) continue;
    const View to(end.array);
    const Store store = choose_store(total);
    if (origin.own) {
      to.write(start, bytes, View(*origin.own), store);
    } else {
      const char* const from = origin.in_extension ? origin.in_extension : staging_.input(end.peer);
      to.write(start, bytes, from + origin.offset, store);
    }
  }
}

}  // namespace rankmesh
