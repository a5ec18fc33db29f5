// The inbox's single copies: from a sender's pool, or from its own memory through the kernel.
#include <utility>

#include "job/process.hpp"
#include "messages/inbox.hpp"

namespace rankmesh {
namespace {

constexpr i64 kFetchBytesPerPass = 4 * kMiB;

}  // namespace

// Only for a receive, whose owner always says when its memory may no longer be written.
void Inbox::share_copy(Message& message) {
  if (!message.claimer || !message.offer.source.is_remote() || process_.oversubscribed() ||
      slot_of(message.route) == process_.slot_index() || !message.flat_target() ||
      !process_.peer_memory().is_reachable(slot_of(message.route))) {
    return;
  }
  message.is_shared =
      message.shared_copy->open(message.offer.id, message.flat_target(), message.bytes);
  if (!message.is_shared) return;
  outbox_.notify(message.route, FrameType::help, {message.offer.id});
  outbox_.advance();  // Before this rank's own first block.
}

// What the sender has written counts only once it meets what was read.
void Inbox::stop_sharing(Message& message) {
  if (std::exchange(message.is_shared, false)) message.shared_copy->close();
}

// The sender then sends whatever is left.
void Inbox::stop_fetching(Message& message) {
  stop_sharing(message);
  outbox_.notify(message.route, FrameType::accept, {message.offer.id, message.received});
  fetching_.erase(message.order);
}

// False if it only waits for the sender's last block.
bool Inbox::fetch(Message& message) {
  const Source source = message.offer.source;
  i64 bytes = std::min(kFetchBytesPerPass, message.bytes - message.received);
  bool has_failed = false;
  if (!source.is_remote()) {
    const Pool::SharedMapping pool = process_.pool().mapping_of(slot_of(message.route));
    store(message, pool->data() + source.position() + message.received, bytes);
  } else if (message.is_shared && (bytes = message.shared_copy->claim_front().bytes) == 0) {
    if (!message.shared_copy->is_complete()) return false;
    message.received = message.bytes;
  } else {
    char* const to = message.flat_target();
    has_failed = !to || !process_.peer_memory().read(slot_of(message.route),
                                                     source.position() + message.received,
                                                     to + message.received, bytes);
    if (!has_failed) message.received += bytes;
  }
  if (has_failed || message.received == message.bytes) stop_fetching(message);
  return true;
}

// They stay in their places, so that a receive fails and does not take a later message instead.
void Inbox::disconnect(Route route) {
  for (const auto& [key, message] : incomplete_) {
    if (key.first != route) continue;
    stop_sharing(*message);
    fetching_.erase(message->order);
    message->offer.source = {};
    message->shared_copy = nullptr;
  }
}

bool Inbox::fetch() {
  for (const auto& [order, message] : fetching_) {
    if (!fetch(*message)) continue;
    for (const auto& [later_order, waiting] : fetching_) {  // Each has come closer to its turn.
      ++waiting->shared_copy->fetches;
      if (waiting->claimer) waiting->claimer->count_part();
    }
    return true;
  }
  return false;
}

}  // namespace rankmesh
