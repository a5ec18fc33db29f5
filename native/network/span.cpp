#include "network/span.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

constexpr i64 kLargestChunk = kMiB;
// Of an array that goes to hosts that do not need all of it.
constexpr i64 kMostWastedBytes = 64 * kKiB;
constexpr i64 kLeastFoldedBytes = 512;
constexpr i64 kTimeToAnnounce = 20 * kMillisecond;

// A `rows` frame has this, and then for each row a RowHead, the header and the input.
struct RowsHead {
  u64 key, step;
};

}  // namespace

Span::Span(std::shared_ptr<Link> link, u64 key, std::vector<int> host_of, int rank,
           bool has_collectives, bool is_reproducible)
    : key(key | kKeyBit),
      has_collectives(has_collectives),
      link_(std::move(link)),
      host_of_(std::move(host_of)),
      own_host_(host_of_.at(rank)),
      is_reproducible_(is_reproducible),
      hosts_(1 + std::ranges::max(host_of_)),
      issued_by_(host_of_.size()) {
  for (const int host : host_of_) {
    issued_by_[places_.size()] = kPresent;
    hosts_[host].push_back(int(places_.size()));
    places_.push_back(int(hosts_[host].size()) - 1);
  }
  sources_.resize(neighbors().size());
}

void Span::attach(const std::shared_ptr<Team>& team) {
  team_ = team;
  link_->add(shared_from_this());
}

// False if the team has let go of its context.
template <class Visit>
bool Span::visit_team(Visit visit) {
  const std::shared_ptr<Team> team = team_.lock();
  if (!team || !team->add_user_unless_closed()) return false;
  visit(*team);
  team->drop_user();
  return true;
}

i64 Span::chunk() const {
  return std::clamp(4 * kMiB / std::ssize(host_of_) / kLine * kLine, 32 * kKiB, kLargestChunk);
}

bool Span::folds_by_host(const Call& call) const {
  const Dtype dtype = call.x.dtype;
  const bool is_rounded = dtype == Dtype::float16 || dtype == Dtype::bfloat16;
  return call.kind == Kind::all_reduce && call.op != Op::mean && !is_rounded && !is_reproducible_ &&
         hosts_.size() < host_of_.size() && call.x.bytes() >= kLeastFoldedBytes;
}

i64 Span::most_bytes(const Call& call) const {
  const i64 widening = call.op == Op::mean && call.x.dtype <= Dtype::uint64 ? 8 : 1;
  const bool has_one_each = hosts_.size() == host_of_.size();
  const bool crosses_once = call.kind == Kind::broadcast || call.kind == Kind::all_gather ||
                            (call.kind == Kind::all_reduce && has_one_each) || folds_by_host(call);
  const i64 wasteful = std::min(kMostWastedBytes, chunk() / std::ssize(host_of_) / widening);
  if (!crosses_once) return wasteful;
  return std::max(wasteful, chunk() / std::max<i64>(std::ssize(hosts_) - 1, 1) / widening);
}

bool Span::may_defer(const Call& call, const Array& out) const {
  if (call.refused || call.op == Op::custom) return false;
  const Array& own = call.x ? call.x : out;
  const bool knows_size = is_reduction(call.kind) || (call.kind == Kind::broadcast && own);
  return knows_size ? own.bytes() > most_bytes(call) : call.kind != Kind::barrier;
}

[[gnu::noinline]] void Span::arrive(Team& team, Staging::Extent extent, const HostFold* fold) {
  Staging& staging = team.collectives().staging;
  const std::vector<int>& here = neighbors();
  staging.row(team.rank(), staging.step()).notes.extent = extent;
  const bool is_last = here.size() == 1 || ++staging.host_arrivals() % here.size() == 0;
  if (is_last && fold) {  // If the others' calls differ, nobody will read the result.
    for (size_t at = 0; at < here.size(); ++at) sources_[at] = staging.input(here[at]);
    fold->fold(staging.results(), sources_.data(), int(here.size()), 0, fold->count);
  }
  try {
    if (is_last) send_rows(team, here, fold);
  } catch (const std::bad_alloc&) {
    team.break_with(-1 - team.rank());
  }
  staging.arrive();
}

// A folded input travels in the first row.
void Span::send_rows(Team& team, std::span<const int> ranks, bool is_folded) {
  Staging& staging = team.collectives().staging;
  const auto extent_of = [&](int rank) { return staging.row(rank, staging.step()).notes.extent; };
  const i32 part = i32(link_->part_bytes());
  heads_.clear();
  for (const int rank : ranks) {
    i32 left = !is_folded        ? extent_of(rank).input_bytes
               : rank == relay() ? extent_of(team.rank()).input_bytes
                                 : 0;
    i64 offset = 0;
    for (; left > part; left -= part, offset += part) heads_.push_back({rank, {0, part}, offset});
    heads_.push_back({rank, {extent_of(rank).header_bytes, left}, offset});
  }
  for (std::span<const RowHead> heads = heads_; !heads.empty();) {
    i64 bytes = sizeof(RowsHead) + heads[0].bytes();
    size_t count = 1;
    while (count < heads.size() && bytes + heads[count].bytes() <= part + kKiB) {
      bytes += heads[count++].bytes();
    }
    Packet packet = Packet::for_body(bytes);
    char* to = reinterpret_cast<char*>(new (packet.body()) RowsHead{key, staging.step()} + 1);
    for (const RowHead& head : heads.first(count)) {
      const auto [header_bytes, input_bytes] = head.extent;
      const char* const input = is_folded ? staging.results() : staging.input(int(head.rank));
      char* const header = reinterpret_cast<char*>(new (to) RowHead(head) + 1);
      std::memcpy(header, staging.header(int(head.rank)), header_bytes);
      copy_bytes(header + round_up(header_bytes, 8), input + head.input_offset, input_bytes);
      to += head.bytes();
    }
    send_to_relays(team, std::move(packet), bytes);
    heads = heads.subspan(count);
  }
}

// Each host starts with the next one, so that not all send to the same at once.
void Span::send_to_relays(Team& team, Packet packet, i64 bytes) {
  const int hosts = int(hosts_.size());
  for (int distance = 1; distance < hosts; ++distance) {
    const int slot = team.slot_index(hosts_[(own_host_ + distance) % hosts][0]);
    if (distance == hosts - 1) return link_->send(slot, FrameType::rows, std::move(packet), bytes);
    link_->post(slot, FrameType::rows, {packet.body(), size_t(bytes)});
  }
}

// Their places are free: a host sends a step's rows only once it has this host's of the step
// before, whose members have then all finished reading the one before that.
void Span::deposit(std::string_view rows) {
  visit_team([&](Team& team) {
    Staging& staging = team.collectives().staging;
    try {
      staging.open();
    } catch (const std::exception&) {
      return team.break_with(-1 - team.rank());
    }
    const u64 step = read_as<RowsHead>(rows.data()).step;
    for (rows.remove_prefix(sizeof(RowsHead)); !rows.empty();) {
      const auto head = read_as<RowHead>(rows.data());
      const auto [header_bytes, input_bytes] = head.extent;
      const Staging::Row row = staging.row(int(head.rank), step);
      const char* const header = rows.data() + sizeof head;
      std::memcpy(row.header, header, header_bytes);
      copy_bytes(row.input + head.input_offset, header + round_up(header_bytes, 8), input_bytes);
      // An announcement may come late, but only ever for a step that is over.
      if (header_bytes == 0 && input_bytes == 0) row.notes.announced = step;
      if (header_bytes > 0) row.flag.store(step, std::memory_order_release);
      rows.remove_prefix(head.bytes());
    }
    staging.wake_sleepers();
  });
}

void Span::announce_arrival(Team& team) {
  Staging& staging = team.collectives().staging;
  const i64 now = sys::now();
  if (std::exchange(lingering_step_, staging.step()) != staging.step()) {
    announce_at_ = now + kTimeToAnnounce;
  }
  if (now < announce_at_ || staging.host_arrivals() % neighbors().size() == 0) return;
  constexpr i64 kBytes = sizeof(RowsHead) + sizeof(RowHead);
  Packet packet = Packet::for_body(kBytes);
  new (new (packet.body()) RowsHead{key, staging.step()} + 1) RowHead{team.rank(), {}};
  send_to_relays(team, std::move(packet), kBytes);
  announce_at_ = INT64_MAX;
}

void Span::note_departure(int rank, std::optional<i64> issued) {
  issued_by_.at(rank) = issued.value_or(kFailed);
  visit_team([](Team& team) { team.process().slot().wake(); });
}

void Span::note_closing(i64 broken, i64 issued) {
  last_broken_ = broken;
  last_issued_ = issued;
  is_closed_ = true;
  note_change();
}

i64 Span::broken() {
  visit_team([&](Team& team) { last_broken_ = team.context().broken.load(); });
  return last_broken_;
}

i64 Span::issued() {
  visit_team([&](Team& team) { last_issued_ = team.collectives().next_sequence(); });
  return last_issued_;
}

void Span::break_with(i64 reason) {
  visit_team([&](Team& team) { team.break_with(reason); });
}

}  // namespace rankmesh
