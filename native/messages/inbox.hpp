// The receiving half of a mailbox: it matches messages with receives, and holds the early ones.
#pragma once

#include <list>
#include <map>

#include "arrays/view.hpp"
#include "messages/outbox.hpp"

namespace rankmesh {

// Where a short message goes, straight from its frame.
class ShortTaker {
 public:
  virtual bool take(Description description, const char* payload) = 0;  // False to leave it.

 protected:
  ~ShortTaker() = default;
};

bool fits_loosely(const Array& out, Description message);

class Inbox {
 public:
  Inbox(Process& process, Outbox& outbox);

  void post(Receive& receive);
  void on_short_message(const Frame& frame);
  void on_offer(Route route, const Frame& frame, SharedCopy* shared_copy);
  void on_data(Route route, const Frame& frame);
  void on_withdraw(Route route, u64 id);

  bool fetch();    // Copies on from where senders have their arrays.
  bool take_in();  // Accepts offers that no receive has asked for, as far as there is room.
  void sweep();    // Forgets the messages of communicators that were freed.
  void forget(u64 context_id);   // Those of one.
  void disconnect(Route route);  // The unfinished messages of a dead sender get no further.

  bool is_matched(const Receive& receive) const { return receive.found_source != kAnyRank; }
  void drop(Receive& receive, Failure failure);  // What it had received so far is kept.
  std::vector<Receive*> pending() const;
  std::optional<Address> find_other_tag(const Receive& receive);
  struct Seen {
    int source;
    i64 tag, bytes;
  };
  std::optional<Seen> peek(const Address& address);
  // Whether no message for that receive has come, and none for another is on its way in.
  bool is_idle_for(const Address& address) { return incomplete_.empty() && !peek(address); }
  // Gives a frame to a receive that is not posted, if that would match it.
  std::optional<Seen> pass_on(const Frame& frame, const Address& address, ShortTaker& taker);

 private:
  struct Message;
  using Messages = std::map<u64, std::list<Message>>;  // By context.

  // It is kept until it is delivered, so that an abandoned receive loses nothing.
  struct Message : Queued<Message> {
    Messages::iterator owner;
    std::list<Message>::iterator place;
    Envelope envelope;
    std::vector<i64> words;
    i64 bytes, received = 0, held = 0;
    Route route{};
    Offer offer{};
    SharedCopy* shared_copy = nullptr;  // Its channel's, if it came through one.
    bool accepted = false, complete = false, is_shared = false;
    Block buffer;  // Where its bytes go, unless they go to the claimer's `out`.
    Receive* claimer = nullptr;

    char* flat_target() const {  // Null if the claimer's `out` is strided.
      if (buffer) return buffer.get();
      const View out(claimer->out);
      return out.contiguous() ? out.data() : nullptr;
    }
    Description description() const { return Description(words.data()); }
    Address address() const { return envelope_address(envelope); }
    std::pair<i64, u64> size_order() const { return {bytes, order}; }
  };

  static Address envelope_address(const Envelope& envelope) {
    return {envelope.tag, envelope.context_id, envelope.source, envelope.subcontext};
  }
  Message& enqueue(const Envelope& envelope, Description description);
  void erase(Message& message);
  void offer_to_posted(Message& message);
  Receive* take_posted(const Envelope& envelope, Description description);
  bool settle_without_payload(Receive& receive, const Envelope& envelope, Description description);
  bool match(Receive& receive);
  void claim(Message& message, Receive& receive);
  void accept(Message& message);
  void store(Message& message, const char* from, i64 bytes);
  bool fetch(Message& message);
  void share_copy(Message& message);
  void stop_sharing(Message& message);
  void stop_fetching(Message& message);
  void deliver(Message& message);
  void hold(Message& message, i64 bytes);

  Process& process_;
  Outbox& outbox_;
  Messages messages_;
  MatchQueue<Receive, true> posted_;
  MatchQueue<Message, false> unclaimed_;
  std::map<std::pair<Route, u64>, Message*> incomplete_;  // By the sender and the offer's id.
  std::map<std::pair<i64, u64>, Message*> unaccepted_;    // Those that `take_in` may accept.
  std::map<u64, Message*> fetching_;                      // Oldest first.
  i64 held_ = 0;
};

}  // namespace rankmesh
