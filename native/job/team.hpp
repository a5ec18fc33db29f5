// One process's side of a communicator.
#pragma once

#include <vector>

#include "collectives/queue.hpp"
#include "job/operation.hpp"
#include "job/segment.hpp"

namespace rankmesh {

class Process;

class Team {
 public:
  // Waits for nobody: members that pass the same identity find each other's context.
  Team(std::shared_ptr<Process> process, const Identity& identity, std::vector<int> slots);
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
  CollectiveQueue& collectives() { return collectives_; }

  // The owner is one user, and each unfinished operation another. The last one lets go of the
  // context.
  void add_user() { users_.fetch_add(1, std::memory_order_relaxed); }
  void drop_user();

  // The ranks that a wildcard stands for: all, or the remote side of an intercommunicator.
  std::pair<int, int> peers() const { return peers_; }
  void set_peers(int first, int beyond) { peers_ = {first, beyond}; }

  // Whatever the rank published before is visible once this is true.
  bool has_left(int rank) const { return context_.freed.has(rank) || slot(rank).check_gone(); }
  bool broken() const { return context_.broken.load() != 0; }
  void break_with(i64 reason);  // The first reason stands. See Context::broken.

 private:
  const std::shared_ptr<Process> process_;
  Segment& segment_;
  const std::vector<int> slots_;
  const int rank_;
  Context& context_;
  const u64 context_id_;
  const Tuning tuning_;
  std::pair<int, int> peers_{0, size()};
  std::atomic<int> users_ = 1;
  CollectiveQueue collectives_{*this};
};

}  // namespace rankmesh
