// A send and a receive, as their owner sees them.
#pragma once

#include <optional>

#include "job/operation.hpp"
#include "messages/frame.hpp"
#include "messages/match_queue.hpp"

namespace rankmesh {

class Transfer : public Operation {
 public:
  using Operation::Operation;

  Progress advance(int spins) final;
  std::vector<int> awaited() final;

  int peer = kAnyRank;
  i64 tag = kAnyTag;
  u8 subcontext = 0;

  // Why it can never complete, if nothing that is already on its way completes it.
  Failure find_obstacle(int rank) const;
  Failure obstacle;  // The mailbox's note of that, while it takes a last look.
};

class Send final : public Transfer, public Linked<Send> {
 public:
  using Transfer::Transfer;

  void start() override;
  void abandon(i64 reason = 0) override;
  bool withdraw();  // False once the receiver has accepted it.

  Array x;

  // The outbox's.
  u64 id = 0;
  i64 bytes = 0, sent = 0;
};

class Receive final : public Transfer, public Queued<Receive> {
 public:
  using Transfer::Transfer;

  void start() override;
  void abandon(i64 reason = 0) override;
  bool cancel();  // False once a message has matched.
  Address address() const;
  // The oldest message that it would match but for its tag.
  std::optional<Address> find_other_tag();

  bool peek = false;    // A probe: it describes the message and leaves it queued.
  bool pickle = false;  // It takes an object and not an array.

  // A loose receive takes even a message that does not fit, as MPI's does, and then fails.
  bool discards = false;
  bool fills_out() const { return out && !discards; }
  void deliver() { complete(discards ? Failure{Outcome::mismatch, found_source} : Failure{}); }

  std::pair<Route, u64> offer;  // The sender and the id of the one that it has claimed.

  // Of the message that matched, whether or not it fitted.
  int found_source = kAnyRank;
  i64 found_tag = kAnyTag;
  std::vector<i64> found_description;  // Only where `out` does not give it.
};

}  // namespace rankmesh
