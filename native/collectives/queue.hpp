// A team's collectives, which run one at a time in the order issued, on whichever thread asks.
#pragma once

#include <mutex>
#include <vector>

#include "collectives/first_step.hpp"
#include "collectives/selection.hpp"
#include "job/operation.hpp"
#include "job/pool.hpp"
#include "platform/mutex.hpp"

namespace rankmesh {

class Collective;

// What one peer sends this rank in a collective that only moves data.
struct Share {
  i64 chunk;           // How much of its stream it publishes per step.
  i64 offset, bytes;   // This rank's piece of that stream.
  i64 start, length;   // Where the piece goes along the join axis.
  const char* direct;  // The piece, if it lies in a pool.
  i64 address;         // Or where its sender has it, if the kernel is to read it there.
};

class CollectiveQueue {
 public:
  explicit CollectiveQueue(Team& team) : staging(team), first_step(team, staging), team_(team) {}

  void open();                       // Before the first collective is made. Later calls do nothing.
  i64 push(Collective& collective);  // Returns its place in the team's history.
  bool empty() const { return head_.load(std::memory_order_acquire) == nullptr; }
  // These four are for a thread that issues, and runs a collective without queueing it.
  bool is_idle() const { return is_open_ && empty(); }
  i64 next_sequence() const { return issued_; }
  void count_issued() { ++issued_; }
  void claim_next_header() const {
    if (is_idle()) staging.claim_next_header();
  }
  Progress advance(int spins);
  void inspect();
  std::vector<int> awaited();
  void abandon(Collective& collective, i64 reason);
  void fail_if_revoked();

  // The running collective's workspace, kept here so that a call allocates none.
  Staging staging;
  FirstStep first_step;
  Selector selector;
  std::vector<Share> shares;
  std::vector<Pool::SharedMapping> pools;  // By rank. They stay mapped even if their owners die.

  i64 tickets = 0;      // How many collectives on arrays have been deferred.
  bool listed = false;  // Belongs to Process::activate.

 private:
  void finish_head(Failure failure);
  void fail_all(Failure failure);

  Team& team_;
  sys::Mutex driver_;  // Held by the thread that runs the head.
  sys::Mutex links_;   // Held briefly, so that issuing never waits for a copy.
  std::atomic<Collective*> head_ = nullptr;
  Collective* tail_ = nullptr;
  i64 issued_ = 0;
  bool is_open_ = false;
};

}  // namespace rankmesh
