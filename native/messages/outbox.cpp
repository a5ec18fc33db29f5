#include "messages/outbox.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

Outbox::Route& Outbox::route(int seat) {
  if (seat >= int(routes_.size())) routes_.resize(seat + 1);
  if (!routes_[seat]) {
    routes_[seat] = std::make_unique<Route>(process_.segment(), process_.seat_index(), seat);
  }
  return *routes_[seat];
}

void Outbox::mark_busy(Route& route) {
  if (!std::exchange(route.busy, true)) busy_.push_back(&route);
}

void Outbox::post(Send& send) {
  const Team& team = send.team();
  if (team.broken()) return send.complete({Outcome::broken});
  if (team.seat(send.peer).gone() || team.entry().freed.has(send.peer)) {
    return send.complete({Outcome::lost, send.peer});
  }
  Route& to = route(team.seat_index(send.peer));
  if (to.unannounced.empty()) {
    const Announced announced = announce(to, send);
    if (announced == Announced::sent) send.complete();
    if (announced != Announced::no_room) return to.reader.wake();
  }
  to.unannounced.push_back(send);
  mark_busy(to);
}

// Several frames per message and per ring keep both ends copying at once.
i64 Outbox::part_bytes(const Route& route, i64 payload) const {
  const i64 asked = process_.options().chunk_bytes;
  const i64 tuned = std::max(16 * kKiB, round_up(payload / 16, kLine));
  return std::min(asked > 0 ? asked : tuned,
                  route.channel.ring_bytes() / 8 - i64(sizeof(DataHead)));
}

// Whether an offer and all of its data could be written without waiting for the reader.
bool Outbox::fits_now(Route& route, i64 head, i64 payload) {
  const i64 part = part_bytes(route, payload), parts = divide_up(payload, part);
  const i64 offer = head + i64(sizeof(Offer)), data_head = sizeof(DataHead);
  return route.channel.takes(1 + parts, offer + parts * data_head + payload,
                             std::max(offer, data_head + part));
}

Outbox::Announced Outbox::announce(Route& route, Send& send) {
  const View view(send.x);
  const i64 payload = send.bytes;
  const i64 head = sizeof(Envelope) + 8 * send.x.description_words();
  const i64 pool_offset = process_.pool().find(view, payload);
  const bool synchronous = send.lane & kSynchronous;
  const bool eager = !synchronous && head + payload <= route.channel.ring_bytes() / 2 &&
                     pool_offset == Pool::kOutside && !route.reader.mailbox_full.load() &&
                     (payload <= kLargestWhole || fits_now(route, head, payload));
  const bool whole = eager && payload <= kLargestWhole;
  const i64 bytes = head + (whole ? payload : i64(sizeof(Offer)));
  char* const body = route.channel.reserve(bytes);
  if (!body) return Announced::no_room;

  // A body within the cell is written in one burst, since the receiver is polling that line.
  alignas(8) char draft[120];
  char* const to = bytes <= i64(sizeof draft) ? draft : body;
  const Team& team = send.team();
  const Envelope envelope{
      team.context(), send.tag, u16(team.rank()), u16(send.peer), u8(send.lane & ~kSynchronous),
      synchronous};
  std::memcpy(to, &envelope, sizeof envelope);
  send.x.describe(reinterpret_cast<i64*>(to + sizeof envelope));
  if (whole) {
    process_.handover().copy(view, 0, payload, to + head, false);
  } else {
    const Offer offer{++offers_made_, pool_offset, eager};
    if (!eager) route.offered[offer.id] = &send;
    send.id = offer.id;
    std::memcpy(to + head, &offer, sizeof offer);
  }
  if (to == draft) std::memcpy(body, draft, bytes);
  route.channel.commit(whole ? FrameType::whole : FrameType::offer, bytes);
  if (eager && !whole) {
    route.reader.wake();
    while (send.sent < payload) pour(route, send);
  }
  return eager ? Announced::sent : Announced::offered;
}

void Outbox::notify(int seat, FrameType type, Notice notice) {
  Route& to = route(seat);
  to.notices.emplace_back(type, notice);
  mark_busy(to);
}

void Outbox::on_accept(int seat, Notice notice) {
  Route& to = route(seat);
  const auto offer = to.offered.extract(notice.id);
  if (!offer) return;
  Send* send = offer.mapped();
  if (notice.fetched) send->sent = send->bytes;
  to.flowing.push_back(*send);
  mark_busy(to);
}

// Writes one data frame. False if the channel has no room.
bool Outbox::pour(Route& route, Send& send) {
  const i64 total = send.bytes, part = std::min(part_bytes(route, total), total - send.sent);
  char* const body = route.channel.reserve(sizeof(DataHead) + part);
  if (!body) return false;
  std::memcpy(body, &send.id, sizeof send.id);
  const bool from_memory = process_.segment().store_for(2 * total) == Store::streamed;
  process_.handover().copy(View(send.x), send.sent, part, body + sizeof(DataHead), from_memory);
  route.channel.commit(FrameType::data, sizeof(DataHead) + part);
  send.sent += part;
  send.count_part();
  return true;
}

bool Outbox::advance(Route& route) {
  constexpr int kFramesPerTurn = 16;
  bool moved = false;
  for (; !route.notices.empty(); route.notices.pop_front(), moved = true) {
    char* body = route.channel.reserve(sizeof(Notice));
    if (!body) return moved;
    std::memcpy(body, &route.notices.front().second, sizeof(Notice));
    route.channel.commit(route.notices.front().first, sizeof(Notice));
  }
  for (; !route.unannounced.empty(); moved = true) {
    Send& send = *route.unannounced.front();
    const Announced announced = announce(route, send);
    if (announced == Announced::no_room) return moved;
    route.unannounced.erase(send);
    if (announced == Announced::sent) send.complete();
  }
  for (int frames = 0; frames < kFramesPerTurn && !route.flowing.empty(); ++frames, moved = true) {
    Send& send = *route.flowing.front();
    if (!pour(route, send)) break;
    if (send.sent < send.bytes) continue;
    route.flowing.erase(send);
    send.complete();
  }
  return moved;
}

bool Outbox::advance_busy_routes() {
  bool moved = false;
  std::erase_if(busy_, [&](Route* route) {
    if (advance(*route)) {
      moved = true;
      route->reader.wake();
    }
    route->busy = !route->notices.empty() || !route->unannounced.empty() || !route->flowing.empty();
    return !route->busy;
  });
  return moved;
}

void Outbox::drop(Send& send, Failure failure) {
  const int seat = send.team().seat_index(send.peer);
  Route& to = route(seat);
  if (send.id == 0) {
    to.unannounced.erase(send);
  } else {
    notify(seat, FrameType::withdraw, {send.id, false});
    if (!to.offered.erase(send.id)) to.flowing.erase(send);
  }
  send.complete(failure);
}

bool Outbox::is_accepted(const Send& send) {
  return send.id != 0 && !route(send.team().seat_index(send.peer)).offered.contains(send.id);
}

std::vector<Send*> Outbox::pending() const {
  std::vector<Send*> sends;
  const auto add = [&](Send& send) { sends.push_back(&send); };
  for (const auto& route : routes_) {
    if (!route) continue;
    route->unannounced.for_each(add);
    route->flowing.for_each(add);
    for (const auto& [id, send] : route->offered) sends.push_back(send);
  }
  return sends;
}

}  // namespace rankmesh
