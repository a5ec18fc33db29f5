#include "messages/inbox.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

constexpr i64 kBookkeepingBytes = 256;

struct Announcement {
  explicit Announcement(const Frame& frame)
      : envelope(read_as<Envelope>(frame.body)),
        description(reinterpret_cast<const i64*>(frame.body + sizeof(Envelope))),
        rest(frame.body + sizeof(Envelope) + description.words().size_bytes()) {}

  Envelope envelope;
  Description description;
  const char* rest;
};

void hand_over(Receive& receive, Description description, Block block) {
  receive.out.take_spec(description);
  receive.out.lay_over(block.get());
  receive.block = std::move(block);
}

// For memory that a message cannot do without: there is no call to fail, and no way to drop it.
Block allocate_or_throw(i64 bytes) {
  Block block = allocate_block(bytes);
  if (!block) throw std::bad_alloc();
  return block;
}

}  // namespace

bool fits_loosely(const Array& out, Description message) {
  const bool is_same_type = out.dtype == message.dtype() && out.text == message.text();
  const bool is_untyped = out.dtype == Dtype::uint8 || message.dtype() == Dtype::uint8;
  return message.bytes() <= out.bytes() && (is_same_type || is_untyped || message.bytes() == 0);
}

Inbox::Inbox(Process& process, Outbox& outbox) : process_(process), outbox_(outbox) {}

void Inbox::hold(Message& message, i64 bytes) {
  held_ += bytes - std::exchange(message.held, bytes);
  const u32 full = held_ >= process_.options().unexpected_bytes;
  std::atomic<u32>& published = process_.slot().mailbox_full;
  if (published.load(std::memory_order_relaxed) != full) published = full;
}

Inbox::Message& Inbox::enqueue(const Envelope& envelope, Description description) {
  std::list<Message> made(1);  // Aside, so that running out of memory changes nothing.
  Message& message = made.front();
  message.envelope = envelope;
  message.words.assign(description.words().begin(), description.words().end());
  message.bytes = description.bytes();
  message.place = made.begin();
  message.owner = messages_.try_emplace(envelope.context_id).first;
  message.owner->second.splice(message.owner->second.end(), made);
  unclaimed_.number(message);
  unclaimed_.push_back(message);
  return message;
}

void Inbox::erase(Message& message) {
  stop_sharing(message);
  hold(message, 0);
  if (!message.claimer) unclaimed_.erase(message);
  if (!message.complete) {
    incomplete_.erase({message.route, message.offer.id});
    message.accepted ? fetching_.erase(message.order) : unaccepted_.erase(message.size_order());
  }
  const auto owner = message.owner;
  owner->second.erase(message.place);
  if (owner->second.empty()) messages_.erase(owner);
}

std::optional<Address> Inbox::find_other_tag(const Receive& receive) {
  const Message* message = unclaimed_.find(receive.address().widened(Address::kAnyTagBit));
  if (!message || receive.address().covers(message->address())) return std::nullopt;
  return message->address();
}

std::optional<Inbox::Seen> Inbox::peek(const Address& address) {
  const Message* message = unclaimed_.empty() ? nullptr : unclaimed_.find(address);
  if (!message) return std::nullopt;
  return Seen{message->envelope.source, message->envelope.tag, message->bytes};
}

std::optional<Inbox::Seen> Inbox::pass_on(const Frame& frame, const Address& address,
                                          ShortTaker& taker) {
  if (frame.type != FrameType::short_message) return std::nullopt;
  const auto [envelope, description, payload] = Announcement(frame);
  const Address its = envelope_address(envelope);
  if (!address.covers(its) || (!posted_.empty() && posted_.find(its)) ||
      !taker.take(description, payload)) {
    return std::nullopt;
  }
  return Seen{envelope.source, envelope.tag, description.bytes()};
}

// Completes a probe, or a strict receive that the message does not fit, and leaves it queued.
bool Inbox::settle_without_payload(Receive& receive, const Envelope& envelope,
                                   Description description) {
  receive.found_source = envelope.source;
  receive.found_tag = envelope.tag;
  const bool loose = receive.subcontext & kLoose;
  const bool fits = !receive.out ? receive.pickle == (description.dtype() == Dtype::pickle)
                    : loose      ? fits_loosely(receive.out, description)
                                 : receive.out.fits(description);
  const bool takes = (fits || loose) && !receive.peek;
  receive.discards = takes && !fits;
  if (loose || !takes) {
    receive.found_description.assign(description.words().begin(), description.words().end());
  }
  if (takes) return false;
  receive.complete(receive.peek ? Failure{} : Failure{Outcome::mismatch, envelope.source});
  return true;
}

Receive* Inbox::take_posted(const Envelope& envelope, Description description) {
  while (Receive* receive = posted_.find(envelope_address(envelope))) {
    posted_.erase(*receive);
    if (!settle_without_payload(*receive, envelope, description)) return receive;
  }
  return nullptr;
}

// The message is not complete.
void Inbox::offer_to_posted(Message& message) {
  while (!message.claimer) {
    Receive* receive = take_posted(message.envelope, message.description());
    if (!receive) return;
    claim(message, *receive);
  }
}

bool Inbox::match(Receive& receive) {
  Message* message = unclaimed_.find(receive.address());
  if (message && !settle_without_payload(receive, message->envelope, message->description())) {
    claim(*message, receive);
  }
  return message != nullptr;
}

void Inbox::post(Receive& receive) {
  if (receive.team().broken()) return receive.complete({Outcome::broken});
  posted_.number(receive);
  if (unclaimed_.empty() || !match(receive)) posted_.push_back(receive);
}

void Inbox::claim(Message& message, Receive& receive) {
  if (receive.fills_out()) {
    if (message.received > 0) View(receive.out).write(0, message.received, message.buffer.get());
    message.buffer.reset();
  } else if (!message.buffer && !(message.buffer = allocate_block(message.bytes))) {
    return receive.complete({Outcome::no_memory});
  }
  unclaimed_.erase(message);
  message.claimer = &receive;
  receive.offer = {message.route, message.offer.id};
  receive.obstacle = {};
  hold(message, 0);
  if (message.complete) return deliver(message);
  if (!message.accepted) accept(message);
}

void Inbox::accept(Message& message) {
  message.accepted = true;
  unaccepted_.erase(message.size_order());
  if (message.offer.source) {
    fetching_[message.order] = &message;
    share_copy(message);
  } else {
    outbox_.notify(message.route, FrameType::accept, {message.offer.id});
  }
}

void Inbox::store(Message& message, const char* from, i64 bytes) {
  const Store store = process_.segment().store_for(2 * message.bytes);
  if (message.buffer) {
    copy_bytes(message.buffer.get() + message.received, from, bytes, store);
  } else {
    View(message.claimer->out).write(message.received, bytes, from, store);
  }
  message.received += bytes;
  if (message.claimer) message.claimer->count_part();
}

void Inbox::deliver(Message& message) {
  Receive& receive = *message.claimer;
  if (!receive.out) hand_over(receive, message.description(), std::move(message.buffer));
  erase(message);
  receive.deliver();
}

void Inbox::on_short_message(const Frame& frame) {
  const auto [envelope, description, payload] = Announcement(frame);
  const i64 bytes = description.bytes();
  while (Receive* receive = take_posted(envelope, description)) {
    if (!receive->out) {
      Block block = allocate_block(bytes);
      if (!block) {
        receive->complete({Outcome::no_memory});
        continue;
      }
      hand_over(*receive, description, std::move(block));
    }
    if (!receive->discards) View(receive->out).write(0, bytes, payload);
    return receive->deliver();
  }
  if (process_.segment().is_open(envelope.context_id, envelope.dest)) {
    Block buffer = allocate_or_throw(bytes);
    Message& message = enqueue(envelope, description);
    message.buffer = std::move(buffer);
    store(message, payload, bytes);
    message.complete = true;
    hold(message, bytes + kBookkeepingBytes);
  }
}

void Inbox::on_offer(Route route, const Frame& frame, SharedCopy* shared_copy) {
  const auto [envelope, description, rest] = Announcement(frame);
  if (!process_.segment().is_open(envelope.context_id, envelope.dest)) return;
  const auto offer = read_as<Offer>(rest);
  if (!offer.eager) outbox_.open(route);  // If this fails, the frame is read again.
  Message& message = enqueue(envelope, description);
  message.route = route;
  message.offer = offer;
  message.shared_copy = shared_copy;
  message.accepted = offer.eager;
  try {
    incomplete_[{route, offer.id}] = &message;
    offer_to_posted(message);
    if (message.claimer) return;
    if (offer.eager) {
      message.buffer = allocate_or_throw(message.bytes);
      hold(message, message.bytes + kBookkeepingBytes);
    } else if (!envelope.synchronous) {
      unaccepted_[message.size_order()] = &message;
    }
  } catch (const std::bad_alloc&) {
    if (!message.claimer) erase(message);  // Its frame stays in the channel, and is read again.
    throw;
  }
}

void Inbox::on_data(Route route, const Frame& frame) {
  const auto found = incomplete_.find({route, read_as<u64>(frame.body)});
  if (found == incomplete_.end()) return;
  Message& message = *found->second;
  store(message, frame.body + sizeof(DataHead), frame.bytes - sizeof(DataHead));
  if (message.received < message.bytes) return;
  incomplete_.erase(found);
  message.complete = true;
  if (message.claimer) deliver(message);
}

void Inbox::on_withdraw(Route route, u64 id) {
  const auto found = incomplete_.find({route, id});
  if (found == incomplete_.end()) return;
  Receive* receive = found->second->claimer;
  erase(*found->second);
  if (!receive) return;
  receive->found_source = kAnyRank;
  if (!match(*receive)) posted_.restore(*receive);
}

// Smallest first, so the first that finds no room ends the search.
bool Inbox::take_in() {
  bool moved = false;
  while (!unaccepted_.empty()) {
    Message& message = *unaccepted_.begin()->second;
    const i64 cost = message.bytes + kBookkeepingBytes;
    if (held_ + cost > process_.options().unexpected_bytes) break;
    if (!(message.buffer = allocate_block(message.bytes))) break;
    hold(message, cost);
    accept(message);
    moved = true;
  }
  return moved;
}

void Inbox::sweep() {
  for (auto each = messages_.begin(); each != messages_.end();) {
    const Envelope envelope = (each++)->second.front().envelope;
    if (!process_.segment().is_open(envelope.context_id, envelope.dest))
      forget(envelope.context_id);
  }
}

void Inbox::forget(u64 context_id) {
  const auto found = messages_.find(context_id);
  if (found == messages_.end()) return;
  // On a context that has only just been revoked, a receive may still hold one.
  auto next = found->second.begin();
  for (size_t left = found->second.size(); left > 0; --left) {
    if (Message& message = *next++; !message.claimer) erase(message);
  }
}

void Inbox::drop(Receive& receive, Failure failure) {
  if (!is_matched(receive)) {
    posted_.erase(receive);
    return receive.complete(failure);
  }
  Message& message = *incomplete_.at(receive.offer);
  stop_sharing(message);
  const bool can_finish = failure.outcome == Outcome::abandoned;
  if (can_finish && !message.buffer && (message.buffer = allocate_block(message.bytes))) {
    View(receive.out).read(0, message.received, message.buffer.get());
  }
  receive.complete(failure);
  if (!can_finish || !message.buffer) return erase(message);
  message.claimer = nullptr;
  hold(message, message.bytes + kBookkeepingBytes);
  unclaimed_.restore(message);
  offer_to_posted(message);
}

std::vector<Receive*> Inbox::pending() const {
  std::vector<Receive*> receives;
  posted_.for_each([&](Receive& receive) { receives.push_back(&receive); });
  for (const auto& [key, message] : incomplete_) {
    if (message->claimer) receives.push_back(message->claimer);
  }
  return receives;
}

}  // namespace rankmesh
