// One process's side of a communicator.
#pragma once

#include <vector>

#include "collectives/queue.hpp"
#include "job/operation.hpp"
#include "job/segment.hpp"
#include "network/span.hpp"

namespace rankmesh {

class Process;

class Team {
 public:
  // Waits for nobody: members that pass the same identity find each other's context.
  Team(std::shared_ptr<Process> process, const Identity& identity, std::vector<int> slots,
       Lineage lineage = {}, std::shared_ptr<Span> span = nullptr);
  Team(const Team&) = delete;
  ~Team();

  Process& process() const { return *process_; }
  Context& context() const { return context_; }
  u64 context_id() const { return context_id_; }
  const Tuning& tuning() const { return tuning_; }
  std::vector<Place> places() const;  // By rank.
  int rank() const { return rank_; }
  int size() const { return int(slots_.size()); }
  int slot_index(int rank) const { return slots_[rank]; }
  ProcessSlot& slot(int rank) const { return segment_.slot(slots_[rank]); }
  Span* span() const { return span_.get(); }  // Null unless some members are remote.
  bool is_remote(int rank) const { return span_ && span_->is_remote(rank); }
  Route route(int rank) const { return route_to(slots_[rank], is_remote(rank)); }
  int spins(int most) const;  // How often to poll before doing anything else.
  void flush() const {        // With the GIL; see Link::flush.
    if (span_) span_->link().flush();
  }
  CollectiveQueue& collectives() { return collectives_; }

  // The owner is one user, and each unfinished operation another. The last one lets go of the
  // context.
  void add_user() { users_.fetch_add(1, std::memory_order_relaxed); }
  bool add_user_unless_closed();
  void drop_user();

  // The ranks that a wildcard stands for: all, or the remote side of an intercommunicator.
  std::pair<int, int> peers() const { return peers_; }
  void set_peers(int first, int beyond) { peers_ = {first, beyond}; }

  // Whatever the rank published before is visible once this is true.
  bool has_left(int rank) const {
    return is_remote(rank) ? span_->has_left(rank) : has_freed(rank) || slot(rank).check_gone();
  }
  bool has_said_goodbye(int rank) const {  // Cheaper, and misses a rank that was killed.
    return is_remote(rank) ? span_->has_left(rank) : has_freed(rank) || slot(rank).gone();
  }
  bool has_freed(int rank) const { return !is_remote(rank) && context_.freed.has(place_of(rank)); }
  SlotState state_of(int rank) const {
    if (!is_remote(rank)) return slot(rank).state;
    return span_->has_failed(rank) ? SlotState::failed : SlotState::elsewhere;
  }
  bool broken() const { return context_.broken.load() != 0; }
  void break_with(i64 reason);  // The first reason stands. See Context::broken.

  i64 consensus_offset() const;  // In the context's region, behind the staging.

 private:
  int place_of(int rank) const { return span_ ? span_->place_of(rank) : rank; }

  const std::shared_ptr<Process> process_;
  Segment& segment_;
  const std::vector<int> slots_;
  const std::shared_ptr<Span> span_;
  const int rank_;
  Context& context_;
  const u64 context_id_;
  const Tuning tuning_;
  std::pair<int, int> peers_{0, size()};
  std::atomic<int> users_ = 1;
  CollectiveQueue collectives_{*this};
};

}  // namespace rankmesh
