#include "messages/mailbox.hpp"

#include <bit>

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

// Polling this many costs less than the trip of one more cache line, which resuming takes.
constexpr size_t kChannelsAlwaysPolled = 8;
constexpr int kPassesBeforeSuspending = 32;

}  // namespace

void Mailbox::post(Send& send) {
  std::lock_guard lock(lock_);
  outbox_.post(send);
}

void Mailbox::post(Receive& receive) {
  std::lock_guard lock(lock_);
  if (receive.peek) pump(receive.team().span());  // The message may have been withdrawn since.
  inbox_.post(receive);
}

bool Mailbox::send_short(const Team& team, int peer, i64 tag, u8 subcontext, const Array& x,
                         const ChannelWriter*& channel) {
  const i64 bytes = x.bytes();
  if (bytes > kLargestShort || subcontext & kSynchronous) return false;
  const Envelope envelope{team.context_id(), tag, u16(team.rank()), u16(peer), subcontext, false};
  std::lock_guard lock(lock_);
  return outbox_.send_short(team, envelope, x, bytes, channel);
}

std::optional<Inbox::Seen> Mailbox::receive_short(const Address& address, int spins,
                                                  ShortTaker& taker) {
  std::unique_lock lock(lock_, std::try_to_lock);
  const ProcessSlot& slot = process_.slot();
  if (!lock || polled_.size() > kChannelsAlwaysPolled || !outbox_.is_idle() ||
      !inbox_.is_idle_for(address)) {
    return std::nullopt;
  }
  while (slot.newest_channel.load() == newest_channel_ && slot.resumed_writers.load() == 0 &&
         freed_count_.load() == 0) {
    for (auto place = polled_.begin(); place != polled_.end(); ++place) {
      ChannelReader& channel = *place;
      const std::optional<Frame> frame = channel.peek();
      if (!frame) continue;
      const std::optional<Inbox::Seen> seen = inbox_.pass_on(*frame, address, taker);
      if (!seen) return seen;
      channel.pop(*frame);
      channel.empty_passes = 0;
      process_.segment().slot(channel.writer()).wake();  // It may be waiting for room.
      polled_.splice(polled_.end(), polled_, place);     // So that no sender starves the others.
      return seen;
    }
    if (spins-- <= 0) break;
    outbox_.prepare_next();
    sys::relax();
  }
  return std::nullopt;
}

std::optional<Inbox::Seen> Mailbox::peek(const Address& address, bool polls_link) {
  std::lock_guard lock(lock_);
  pump(polls_link);
  return inbox_.peek(address);
}

bool Mailbox::abandon(Send& send, bool even_if_accepted) {
  std::lock_guard lock(lock_);
  if (send.done() || (outbox_.is_accepted(send) && !even_if_accepted)) return false;
  outbox_.drop(send, {Outcome::abandoned});
  outbox_.advance();
  return true;
}

bool Mailbox::abandon(Receive& receive, bool even_if_matched) {
  std::lock_guard lock(lock_);
  if (receive.done() || (inbox_.is_matched(receive) && !even_if_matched)) return false;
  inbox_.drop(receive, {Outcome::abandoned});
  return true;
}

void Mailbox::open_channels_up_to(i64 newest) {
  std::list<ChannelReader> opened;
  for (i64 offset = newest; offset != newest_channel_; offset = opened.back().older_channel()) {
    opened.emplace_back(process_.segment(), offset);
  }
  polled_.splice(polled_.end(), opened);
  newest_channel_ = newest;
}

void Mailbox::resume_channels() {
  for (u64 bits = process_.slot().resumed_writers.exchange(0); bits != 0; bits &= bits - 1) {
    polled_.splice(polled_.end(), suspended_[std::countr_zero(bits)]);
  }
}

void Mailbox::suspend_idle_channels() {
  for (auto next = polled_.begin(); next != polled_.end();) {
    const auto channel = next++;
    if (++channel->empty_passes < kPassesBeforeSuspending || !channel->suspend()) continue;
    channel->empty_passes = 0;
    std::list<ChannelReader>& alike = suspended_[channel->writer() % 64];
    alike.splice(alike.end(), polled_, channel);
  }
}

void Mailbox::handle(Route route, const Frame& frame, SharedCopy* shared_copy) {
  switch (frame.type) {
    case FrameType::short_message:
      return inbox_.on_short_message(frame);
    case FrameType::offer:
      return inbox_.on_offer(route, frame, shared_copy);
    case FrameType::data:
      return inbox_.on_data(route, frame);
    case FrameType::accept:
      return outbox_.on_accept(route, read_as<Notice>(frame.body));
    case FrameType::help:
      return outbox_.on_help(route, read_as<Notice>(frame.body).id);
    case FrameType::withdraw:
      return inbox_.on_withdraw(route, read_as<Notice>(frame.body).id);
    default:  // The link's own.
      return;
  }
}

// Each look costs as much as a small message, so it ends with the first packet that is of use.
bool Mailbox::drain(Link& link) {
  bool moved = false;
  do {
    const std::optional<Link::Incoming> next = link.peek(moved);
    if (!next) break;
    handle(route_to(next->sender, true), next->frame, nullptr);
    link.pop(process_.slot().mailbox_full.load(std::memory_order_relaxed));
    moved = true;
  } while (link.is_within_packet());
  return moved;
}

// Reads at least all that was in the channel when it was called.
bool Mailbox::drain(ChannelReader& channel) {
  i64 frames = 0;
  for (; frames < channel.capacity(); ++frames) {
    const std::optional<Frame> frame = channel.peek();
    if (!frame) break;
    handle(route_to(channel.writer(), false), *frame, &channel.shared_copy());
    channel.pop(*frame);
  }
  if (frames == 0) return false;
  channel.empty_passes = 0;
  process_.segment().slot(channel.writer()).wake();  // It may be waiting for room.
  return true;
}

std::optional<Address> Mailbox::find_other_tag(const Receive& receive) {
  std::lock_guard lock(lock_);
  return inbox_.find_other_tag(receive);
}

void Mailbox::request_sweep(u64 context_id) {
  std::lock_guard lock(freed_lock_);
  if (const size_t index = freed_count_++; index < freed_.size()) freed_[index] = context_id;
}

void Mailbox::sweep() {
  std::lock_guard lock(freed_lock_);
  const size_t count = freed_count_.exchange(0);
  if (count > freed_.size()) return inbox_.sweep();
  for (size_t index = 0; index < count; ++index) inbox_.forget(freed_[index]);
}

bool Mailbox::pump(bool polls_link) {
  if (freed_count_.load(std::memory_order_relaxed) > 0) sweep();
  const i64 newest = process_.slot().newest_channel.load(std::memory_order_acquire);
  if (newest != newest_channel_) open_channels_up_to(newest);
  bool moved = false;
  if (process_.slot().resumed_writers.load() != 0) resume_channels();
  for (ChannelReader& channel : polled_) moved |= drain(channel);
  if (polled_.size() > kChannelsAlwaysPolled) suspend_idle_channels();
  if (Link* const link = process_.link(); link && polls_link) moved |= drain(*link);
  moved |= inbox_.fetch();
  moved |= outbox_.advance();
  if (!moved) outbox_.prepare_next();
  return moved;
}

Progress Mailbox::advance(bool idle) {
  std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return {.contended = true};
  return {.moved = pump(true) || (idle && inbox_.take_in() && (outbox_.advance(), true))};
}

Progress Mailbox::advance_until(const Transfer& transfer, int spins) {
  std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return {.contended = true};
  Progress progress;
  const bool polls_link = transfer.team().span();
  // The caller may hold the GIL, so traffic for others does not buy it more time.
  for (progress.moved = pump(polls_link); !progress.moved && !transfer.done() && spins > 0;
       --spins) {
    sys::relax();
    progress.moved = pump(polls_link);
  }
  return progress;
}

// Obstacles are noted first and the channels drained second, so that what a peer sent before it
// left still arrives.
i64 Mailbox::inspect() {
  std::unique_lock lock(lock_, std::try_to_lock);
  if (!lock) return 0;
  outbox_.count_fetches();
  bool any = false;
  const std::vector<Send*> sends = outbox_.pending();
  const std::vector<Receive*> receives = inbox_.pending();
  const i64 count = i64(sends.size() + receives.size());
  for (Send* send : sends) any |= bool(send->obstacle = send->find_obstacle(send->peer));
  for (Receive* receive : receives) {
    const int source = inbox_.is_matched(*receive) ? receive->found_source : receive->peer;
    any |= bool(receive->obstacle = receive->find_obstacle(source));
  }
  if (!any) return count;
  for (std::list<ChannelReader>& alike : suspended_) polled_.splice(polled_.end(), alike);
  pump(false);
  for (Link* const link = process_.link(); link && link->has_arrivals() && drain(*link);) continue;
  for (Send* send : outbox_.pending()) {
    if (send->obstacle) outbox_.drop(*send, send->obstacle);
  }
  for (Receive* receive : inbox_.pending()) {
    if (receive->obstacle) inbox_.drop(*receive, receive->obstacle);
  }
  outbox_.advance();
  return count;
}

void Mailbox::fail_revoked() {
  std::lock_guard lock(lock_);
  for (Send* send : outbox_.pending()) {
    if (send->team().context().revoked) outbox_.drop(*send, {Outcome::broken});
  }
  for (Receive* receive : inbox_.pending()) {
    if (receive->team().context().revoked) inbox_.drop(*receive, {Outcome::broken});
  }
  inbox_.sweep();
  outbox_.advance();
}

void Mailbox::disconnect(int slot) {
  std::lock_guard lock(lock_);
  for (std::list<ChannelReader>& alike : suspended_) polled_.splice(polled_.end(), alike);
  open_channels_up_to(process_.slot().newest_channel.load());
  const auto channel = std::ranges::find(polled_, slot, &ChannelReader::writer);
  if (channel != polled_.end()) {
    drain(*channel);
    inbox_.disconnect(route_to(slot, false));
    unlink(*channel);
    channel->discard(process_.segment());
    polled_.erase(channel);
  }
  outbox_.disconnect(slot);
}

// From the slot's list, to whose head writers may add at any time. No channel is suspended.
void Mailbox::unlink(const ChannelReader& channel) {
  const i64 offset = channel.region().start, older = channel.older_channel();
  i64 newest = offset;
  if (process_.slot().newest_channel.compare_exchange_strong(newest, older)) {
    newest_channel_ = older;
    return;
  }
  open_channels_up_to(newest);
  std::ranges::find(polled_, offset, &ChannelReader::older_channel)->set_older_channel(older);
}

}  // namespace rankmesh
