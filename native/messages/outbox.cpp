#include "messages/outbox.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

Outbox::Destination& Outbox::destination(Route route) {
  const size_t index = 2 * slot_of(route) + is_remote(route);
  if (index >= destinations_.size()) destinations_.resize(index + 1);
  if (destinations_[index]) return *destinations_[index];
  auto made = std::make_unique<Destination>();
  made->slot = slot_of(route);
  if (is_remote(route)) {
    made->writer = std::make_unique<RemoteWriter>(*process_.link(), made->slot);
  } else {
    made->channel = new ChannelWriter(process_.segment(), process_.slot_index(), made->slot);
    made->writer.reset(made->channel);
  }
  return *(destinations_[index] = std::move(made));
}

// A packet is read next by this very core.
void Outbox::copy_in(Destination& destination, const View& from, i64 offset, i64 bytes, char* to,
                     bool from_memory) {
  destination.channel&& bytes > Channel::kLargestTiny
      ? process_.adaptive_copy().copy(from, offset, bytes, to, from_memory)
      : from.read(offset, bytes, to);
}

void Outbox::mark_busy(Destination& destination) {
  if (!std::exchange(destination.busy, true)) busy_.push_back(&destination);
}

void Outbox::post(Send& send) {
  const Team& team = send.team();
  if (team.broken()) return send.complete({Outcome::broken});
  if (team.has_said_goodbye(send.peer)) return send.complete({Outcome::lost, send.peer});
  Destination& to = destination(team.route(send.peer));
  if (to.unannounced.empty()) {
    const Announced announced = announce(to, send);
    if (announced == Announced::sent) send.complete();
    if (announced != Announced::no_room) return to.writer->wake_reader();
  }
  to.unannounced.push_back(send);
  mark_busy(to);
}

i64 Outbox::part_bytes(const Destination& destination, i64 payload) const {
  const i64 asked = process_.options().chunk_bytes;
  return std::min(
      asked > 0 && destination.channel ? asked : destination.writer->part_bytes(payload),
      destination.writer->capacity() / (destination.channel ? 8 : 4) - i64(sizeof(DataHead)));
}

// Whether an offer and all of its data could be written without waiting for the reader.
bool Outbox::fits_now(Destination& destination, i64 head, i64 payload) {
  const i64 part = part_bytes(destination, payload), parts = divide_up(payload, part);
  const i64 offer = head + i64(sizeof(Offer)), data_head = sizeof(DataHead);
  return destination.writer->takes(1 + parts, offer + parts * data_head + payload,
                                   std::max(offer, data_head + part));
}

// Writes a short message, or an offer in place of its payload. False if there is no room.
bool Outbox::write_frame(Destination& destination, const Envelope& envelope, const Array& x,
                         i64 payload, const Offer* offer) {
  const i64 head = sizeof(Envelope) + 8 * x.description_words();
  const i64 bytes = head + (offer ? i64(sizeof(Offer)) : payload);
  char* const body = destination.writer->reserve(bytes);
  if (!body) return false;
  // A body within the cell is written in one burst, since the receiver is polling that line.
  alignas(8) char draft[120];
  char* const to = bytes <= i64(sizeof draft) ? draft : body;
  std::memcpy(to, &envelope, sizeof envelope);
  x.describe(reinterpret_cast<i64*>(to + sizeof envelope));
  if (offer) {
    std::memcpy(to + head, offer, sizeof *offer);
  } else {
    copy_in(destination, View(x), 0, payload, to + head, false);
  }
  if (to == draft) std::memcpy(body, draft, bytes);
  destination.writer->commit(offer ? FrameType::offer : FrameType::short_message, bytes);
  if ((!offer || offer->eager) && head + payload > Channel::kLargestTiny) {
    latest_ = destination.channel;
    latest_bytes_ = head + payload;
  }
  return true;
}

bool Outbox::may_be_eager(Destination& destination, const Array& x, i64 payload) {
  const i64 head = sizeof(Envelope) + 8 * x.description_words();
  return head + payload <= destination.writer->capacity() / 2 &&
         !destination.writer->is_reader_full() &&
         (payload <= kLargestShort || fits_now(destination, head, payload));
}

bool Outbox::send_short(const Team& team, const Envelope& envelope, const Array& x, i64 bytes,
                        const ChannelWriter*& channel) {
  if (team.broken() || team.has_said_goodbye(envelope.dest)) return false;
  Destination& to = destination(team.route(envelope.dest));
  if (!to.unannounced.empty() || !may_be_eager(to, x, bytes) ||
      !write_frame(to, envelope, x, bytes, nullptr)) {
    return false;
  }
  to.writer->wake_reader();
  channel = to.channel;
  return true;
}

Outbox::Announced Outbox::announce(Destination& destination, Send& send) {
  const View view(send.x);
  const i64 payload = send.bytes;
  Source source = destination.channel ? process_.pool().find(view, payload) : Source();
  const bool synchronous = send.subcontext & kSynchronous;
  const bool eager = !synchronous && !source && may_be_eager(destination, send.x, payload);
  const Team& team = send.team();
  const Envelope envelope{team.context_id(),
                          send.tag,
                          u16(team.rank()),
                          u16(send.peer),
                          u8(send.subcontext & ~kSynchronous),
                          synchronous};
  if (eager && payload <= kLargestShort) {
    return write_frame(destination, envelope, send.x, payload, nullptr) ? Announced::sent
                                                                        : Announced::no_room;
  }
  if (!eager && !source && destination.channel && payload > 0 && view.contiguous() &&
      process_.peer_memory().is_enabled() &&
      Selector::choose_for_message(payload, team.tuning().forced) == Algorithm::single_copy) {
    source = Source::at_address(view.data());
  }
  const Offer offer{++offers_made_, source, eager};
  if (!write_frame(destination, envelope, send.x, payload, &offer)) return Announced::no_room;
  send.id = offer.id;
  if (!eager) {
    destination.offered[offer.id] = &send;
    return Announced::offered;
  }
  destination.writer->wake_reader();
  while (send.sent < payload) pour(destination, send);
  return Announced::sent;
}

void Outbox::notify(Route route, FrameType type, Notice notice) {
  if (!is_remote(route) && process_.segment().slot(slot_of(route)).is_reclaimed) return;
  Destination& to = destination(route);
  to.notices.emplace_back(type, notice);
  mark_busy(to);
}

void Outbox::on_accept(Route route, Notice notice) {
  Destination& to = destination(route);
  const auto offer = to.offered.extract(notice.id);
  if (!offer) return;
  Send* send = offer.mapped();
  if (to.helped == send) to.helped = nullptr;
  send->sent = notice.fetched;
  to.flowing.push_back(*send);
  mark_busy(to);
}

void Outbox::on_help(Route route, u64 id) {
  Destination& to = destination(route);
  const auto offer = to.offered.find(id);
  if (offer == to.offered.end()) return;
  to.helped = offer->second;
  mark_busy(to);
}

// Writes one block straight to the receiver's array. What this rank leaves, the receiver reads.
bool Outbox::help(Destination& destination) {
  Send& send = *destination.helped;
  const i64 written = destination.channel->shared_copy().write_back(
      send.id, View(send.x).data(), process_.peer_memory(), destination.slot);
  if (written > 0) {
    send.count_part();
  } else {
    destination.helped = nullptr;
  }
  return written != 0;
}

// Writes one data frame. False if the channel has no room.
bool Outbox::pour(Destination& destination, Send& send) {
  const i64 total = send.bytes, part = std::min(part_bytes(destination, total), total - send.sent);
  char* const body = destination.writer->reserve(sizeof(DataHead) + part);
  if (!body) return false;
  std::memcpy(body, &send.id, sizeof send.id);
  const bool from_memory = process_.segment().store_for(2 * total) == Store::streamed;
  copy_in(destination, View(send.x), send.sent, part, body + sizeof(DataHead), from_memory);
  destination.writer->commit(FrameType::data, sizeof(DataHead) + part);
  send.sent += part;
  send.count_part();
  return true;
}

bool Outbox::advance(Destination& destination) {
  constexpr int kFramesPerPass = 16;
  bool moved = destination.helped && help(destination);
  for (; !destination.notices.empty(); destination.notices.pop_front(), moved = true) {
    char* body = destination.writer->reserve(sizeof(Notice));
    if (!body) return moved;
    std::memcpy(body, &destination.notices.front().second, sizeof(Notice));
    destination.writer->commit(destination.notices.front().first, sizeof(Notice));
  }
  for (; !destination.unannounced.empty(); moved = true) {
    Send& send = *destination.unannounced.front();
    const Announced announced = announce(destination, send);
    if (announced == Announced::no_room) return moved;
    destination.unannounced.erase(send);
    if (announced == Announced::sent) send.complete();
  }
  for (int frames = 0; frames < kFramesPerPass && !destination.flowing.empty();
       ++frames, moved = true) {
    Send& send = *destination.flowing.front();
    if (!pour(destination, send)) break;
    if (send.sent < send.bytes) continue;
    destination.flowing.erase(send);
    send.complete();
  }
  return moved;
}

bool Outbox::advance_busy_destinations() {
  bool moved = false;
  std::erase_if(busy_, [&](Destination* destination) {
    if (advance(*destination)) {
      moved = true;
      destination->writer->wake_reader();
    }
    destination->busy = destination->helped || !destination->notices.empty() ||
                        !destination->unannounced.empty() || !destination->flowing.empty();
    return !destination->busy;
  });
  return moved;
}

void Outbox::count_fetches() {
  for (const auto& to : destinations_) {
    if (!to || !to->channel || to->offered.empty()) continue;
    const u64 fetches = to->channel->shared_copy().fetches;
    if (std::exchange(to->fetches, fetches) == fetches) continue;
    for (const auto& [id, send] : to->offered) send->count_part();
  }
}

void Outbox::disconnect(int slot) {
  if (size_t(2 * slot) >= destinations_.size() || !destinations_[2 * slot]) return;
  Destination& to = *destinations_[2 * slot];
  for (Send* send : pending()) {
    if (send->team().route(send->peer) != route_to(slot, false)) continue;
    drop(*send, send->find_obstacle(send->peer));
  }
  std::erase(busy_, &to);
  if (latest_ == to.channel) latest_ = nullptr;
  to.channel->discard(process_.segment());
  discarded_.push_back(std::move(to.writer));
  destinations_[2 * slot].reset();
}

void Outbox::drop(Send& send, Failure failure) {
  const Route route = send.team().route(send.peer);
  Destination& to = destination(route);
  if (send.id == 0) {
    to.unannounced.erase(send);
  } else {
    notify(route, FrameType::withdraw, {send.id});
    if (to.helped == &send) to.helped = nullptr;
    if (!to.offered.erase(send.id)) to.flowing.erase(send);
  }
  send.complete(failure);
}

bool Outbox::is_accepted(const Send& send) {
  return send.id != 0 && !destination(send.team().route(send.peer)).offered.contains(send.id);
}

std::vector<Send*> Outbox::pending() const {
  std::vector<Send*> sends;
  const auto add = [&](Send& send) { sends.push_back(&send); };
  for (const auto& destination : destinations_) {
    if (!destination) continue;
    destination->unannounced.for_each(add);
    destination->flowing.for_each(add);
    for (const auto& [id, send] : destination->offered) sends.push_back(send);
  }
  return sends;
}

}  // namespace rankmesh
