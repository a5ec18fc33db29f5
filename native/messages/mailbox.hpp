// A process's point-to-point traffic, over all of its communicators, under one lock.
#pragma once

#include <mutex>

#include "messages/inbox.hpp"
#include "network/link.hpp"

namespace rankmesh {

class Mailbox {
 public:
  explicit Mailbox(Process& process) : process_(process) {}

  void post(Send& send);
  void post(Receive& receive);
  // These need no operation. The first is false unless the message has gone, whole and at once. It
  // then sets `channel`, if it went through one.
  bool send_short(const Team& team, int peer, i64 tag, u8 subcontext, const Array& x,
                  const ChannelWriter*& channel);
  // Only if the very next frame to come is a short message for this receive, and the taker's.
  std::optional<Inbox::Seen> receive_short(const Address& address, int spins, ShortTaker& taker);
  std::optional<Inbox::Seen> peek(const Address& address, bool polls_link);
  bool abandon(Send& send, bool even_if_accepted);
  bool abandon(Receive& receive, bool even_if_matched);

  Progress advance(bool idle);
  Progress advance_until(const Transfer& transfer, int spins);
  i64 inspect();  // Returns how many transfers it has looked at.
  void fail_revoked();
  void disconnect(int slot);  // From a process that has been reclaimed. What it has sent is kept.
  std::optional<Address> find_other_tag(const Receive& receive);
  void request_sweep(u64 context_id);  // Of a communicator that was freed. The lock may be held.

 private:
  bool pump(bool polls_link);
  void sweep();
  void open_channels_up_to(i64 newest);
  void unlink(const ChannelReader& channel);
  void resume_channels();
  void suspend_idle_channels();
  bool drain(ChannelReader& channel);
  bool drain(Link& link);
  void handle(Route route, const Frame& frame, SharedCopy* shared_copy);

  Process& process_;
  sys::Mutex lock_;
  Outbox outbox_{process_};
  Inbox inbox_{process_, outbox_};
  std::list<ChannelReader> polled_;
  std::array<std::list<ChannelReader>, 64> suspended_;  // By their writers' bits.
  i64 newest_channel_ = 0;

  std::mutex freed_lock_;
  std::array<u64, 64> freed_;  // Contexts. If more were freed, all are checked.
  std::atomic<size_t> freed_count_ = 0;
};

}  // namespace rankmesh
