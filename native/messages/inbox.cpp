#include "messages/inbox.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

constexpr i64 kBookkeepingBytes = 256;
constexpr i64 kFetchBytesPerTurn = 4 * kMiB;

struct Announcement {
  explicit Announcement(const Frame& frame)
      : envelope(read_as<Envelope>(frame.body)),
        description(reinterpret_cast<const i64*>(frame.body + sizeof(Envelope))),
        rest(frame.body + sizeof(Envelope) + description.words().size_bytes()) {}

  Envelope envelope;
  Description description;
  const char* rest;
};

bool wants(const Receive& receive, const Envelope& envelope) {
  return receive.team().context() == envelope.context && receive.lane == envelope.lane &&
         (receive.peer == kAnyRank || receive.peer == envelope.source) &&
         (receive.tag == kAnyTag || receive.tag == envelope.tag);
}

bool fits_loosely(const Array& out, Description message) {
  const bool is_same_type = out.dtype == message.dtype() && out.text == message.text();
  const bool is_untyped = out.dtype == Dtype::uint8 || message.dtype() == Dtype::uint8;
  return message.bytes() <= out.bytes() && (is_same_type || is_untyped || message.bytes() == 0);
}

void hand_over(Receive& receive, Description description, Block block) {
  receive.out.take_form(description);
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

Inbox::Inbox(Process& process, Outbox& outbox) : process_(process), outbox_(outbox) {}

void Inbox::hold(Message& message, i64 bytes) {
  held_ += bytes - std::exchange(message.held, bytes);
  const u32 full = held_ >= process_.options().unexpected_bytes;
  std::atomic<u32>& published = process_.seat().mailbox_full;
  if (published.load(std::memory_order_relaxed) != full) published = full;
}

Inbox::Message& Inbox::enqueue(const Envelope& envelope, Description description) {
  Message& message = queues_[{envelope.context, envelope.lane, envelope.source}].emplace_back();
  message.envelope = envelope;
  message.words.assign(description.words().begin(), description.words().end());
  message.arrival = arrivals_++;
  message.bytes = description.bytes();
  return message;
}

void Inbox::erase(Message& message) {
  const auto remove_from = [&](auto& list, auto is_it) {
    const auto found = std::ranges::find_if(list, is_it);
    if (found != list.end()) list.erase(found);
  };
  hold(message, 0);
  if (!message.complete) {
    incomplete_.erase({message.seat, message.offer.id});
    remove_from(message.accepted ? fetching_ : unaccepted_,
                [&](Message* each) { return each == &message; });
  }
  const Envelope& envelope = message.envelope;
  const auto queue = queues_.find({envelope.context, envelope.lane, envelope.source});
  remove_from(queue->second, [&](const Message& each) { return &each == &message; });
  if (queue->second.empty()) queues_.erase(queue);
}

Inbox::Message* Inbox::find_unclaimed(const Receive& receive) {
  const u64 context = receive.team().context();
  const bool any = receive.peer == kAnyRank;
  const Source last{context, receive.lane, any ? kMaxMembers : receive.peer};
  Message* oldest = nullptr;
  for (auto queue = queues_.lower_bound({context, receive.lane, receive.peer});
       queue != queues_.end() && queue->first <= last; ++queue) {
    const auto found = std::ranges::find_if(queue->second, [&](const Message& message) {
      return !message.claimer && wants(receive, message.envelope);
    });
    if (found != queue->second.end() && (!oldest || found->arrival < oldest->arrival)) {
      oldest = &*found;
    }
  }
  return oldest;
}

// Completes a probe, or a strict receive that the message does not fit, and leaves it queued.
bool Inbox::settle_without_payload(Receive& receive, const Envelope& envelope,
                                   Description description) {
  receive.found_source = envelope.source;
  receive.found_tag = envelope.tag;
  const bool loose = receive.lane & kLoose;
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
  for (auto each = posted_.begin(); each != posted_.end();) {
    Receive* receive = *each;
    if (!wants(*receive, envelope)) {
      ++each;
      continue;
    }
    each = posted_.erase(each);
    if (!settle_without_payload(*receive, envelope, description)) return receive;
  }
  return nullptr;
}

bool Inbox::match(Receive& receive) {
  Message* message = find_unclaimed(receive);
  if (message && !settle_without_payload(receive, message->envelope, message->description())) {
    claim(*message, receive);
  }
  return message != nullptr;
}

void Inbox::post(Receive& receive) {
  if (receive.team().broken()) return receive.complete({Outcome::broken});
  receive.posting = postings_++;
  if (queues_.empty() || !match(receive)) posted_.push_back(&receive);
}

void Inbox::claim(Message& message, Receive& receive) {
  if (receive.fills_out()) {
    if (message.received > 0) View(receive.out).write(0, message.received, message.buffer.get());
    message.buffer.reset();
  } else if (!message.buffer && !(message.buffer = allocate_block(message.bytes))) {
    return receive.complete({Outcome::no_memory});
  }
  message.claimer = &receive;
  receive.obstacle = {};
  hold(message, 0);
  if (message.complete) return deliver(message);
  if (!message.accepted) accept(message);
}

void Inbox::accept(Message& message) {
  message.accepted = true;
  unaccepted_.erase(std::ranges::find(unaccepted_, &message));
  if (message.offer.pool_offset >= 0) {
    fetching_.push_back(&message);
  } else {
    outbox_.notify(message.seat, FrameType::accept, {message.offer.id, false});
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

void Inbox::on_whole(const Frame& frame) {
  const auto [envelope, description, payload] = Announcement(frame);
  const i64 bytes = description.bytes();
  if (Receive* receive = take_posted(envelope, description)) {
    if (!receive->out) hand_over(*receive, description, allocate_or_throw(bytes));
    if (!receive->discards) View(receive->out).write(0, bytes, payload);
    receive->deliver();
  } else if (process_.segment().is_open(envelope.context, envelope.dest)) {
    Block buffer = allocate_or_throw(bytes);
    Message& message = enqueue(envelope, description);
    message.buffer = std::move(buffer);
    store(message, payload, bytes);
    message.complete = true;
    hold(message, bytes + kBookkeepingBytes);
  }
}

void Inbox::on_offer(int seat, const Frame& frame) {
  const auto [envelope, description, rest] = Announcement(frame);
  if (!process_.segment().is_open(envelope.context, envelope.dest)) return;
  Message& message = enqueue(envelope, description);
  message.seat = seat;
  message.offer = read_as<Offer>(rest);
  incomplete_[{seat, message.offer.id}] = &message;
  message.accepted = message.offer.eager;
  if (!message.accepted) unaccepted_.push_back(&message);
  if (Receive* receive = take_posted(envelope, description)) claim(message, *receive);
  if (!message.offer.eager || message.claimer) return;
  if (!(message.buffer = allocate_block(message.bytes))) {
    erase(message);  // Its frame stays in the channel, and is read again.
    throw std::bad_alloc();
  }
  hold(message, message.bytes + kBookkeepingBytes);
}

void Inbox::on_data(int seat, const Frame& frame) {
  const auto found = incomplete_.find({seat, read_as<u64>(frame.body)});
  if (found == incomplete_.end()) return;
  Message& message = *found->second;
  store(message, frame.body + sizeof(DataHead), frame.bytes - sizeof(DataHead));
  if (message.received < message.bytes) return;
  incomplete_.erase(found);
  message.complete = true;
  if (message.claimer) deliver(message);
}

void Inbox::on_withdraw(int seat, u64 id) {
  const auto found = incomplete_.find({seat, id});
  if (found == incomplete_.end()) return;
  Receive* receive = found->second->claimer;
  erase(*found->second);
  if (!receive) return;
  receive->found_source = kAnyRank;
  if (match(*receive)) return;
  posted_.insert(std::ranges::upper_bound(posted_, receive->posting, {}, &Receive::posting),
                 receive);
}

bool Inbox::fetch() {
  if (fetching_.empty()) return false;
  Message& message = *fetching_.front();
  const char* payload = process_.pool().locate(message.seat, message.offer.pool_offset);
  store(message, payload + message.received,
        std::min(kFetchBytesPerTurn, message.bytes - message.received));
  if (message.received == message.bytes) {
    fetching_.pop_front();
    outbox_.notify(message.seat, FrameType::accept, {message.offer.id, true});
  }
  return true;
}

bool Inbox::take_in() {
  bool moved = false;
  for (auto each = unaccepted_.begin(); each != unaccepted_.end();) {
    Message& message = **each++;
    if (message.envelope.synchronous) continue;
    const i64 cost = message.bytes + kBookkeepingBytes;
    if (held_ + cost > process_.options().unexpected_bytes) continue;
    if (!(message.buffer = allocate_block(message.bytes))) continue;
    hold(message, cost);
    accept(message);
    moved = true;
  }
  return moved;
}

void Inbox::sweep() {
  for (auto queue = queues_.begin(); queue != queues_.end();) {
    Queue& messages = (queue++)->second;
    const Envelope envelope = messages.front().envelope;
    if (process_.segment().is_open(envelope.context, envelope.dest)) continue;
    for (size_t left = messages.size(); left > 0; --left) erase(messages.front());
  }
}

void Inbox::drop(Receive& receive, Failure failure) {
  if (!is_matched(receive)) {
    posted_.erase(std::ranges::find(posted_, &receive));
    return receive.complete(failure);
  }
  Message& message = *std::ranges::find_if(incomplete_, [&](const auto& each) {
                        return each.second->claimer == &receive;
                      })->second;
  message.claimer = nullptr;
  const bool can_finish = failure.outcome == Outcome::abandoned;
  if (can_finish && !message.buffer && (message.buffer = allocate_block(message.bytes))) {
    View(receive.out).read(0, message.received, message.buffer.get());
  }
  receive.complete(failure);
  if (!can_finish || !message.buffer) return erase(message);
  hold(message, message.bytes + kBookkeepingBytes);
  if (Receive* next = take_posted(message.envelope, message.description())) claim(message, *next);
}

std::vector<Receive*> Inbox::pending() const {
  std::vector<Receive*> receives = posted_;
  for (const auto& [key, message] : incomplete_) {
    if (message->claimer) receives.push_back(message->claimer);
  }
  return receives;
}

}  // namespace rankmesh
