// Something that a rank has started and can wait for: a collective, a send or a receive.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "arrays/array.hpp"

namespace rankmesh {

class Team;

enum class Outcome : u8 {
  success,
  mismatch,       // The ranks' calls differ, or a message is not what the receive takes.
  size_mismatch,  // The result does not fit the `out` of the rank named.
  lost,           // The rank named has ended or freed the communicator.
  broken,         // An earlier collective was cut short.
  abandoned,      // The owner gave it up.
  no_memory,
  deferred,  // The ranks agree on the collective, and Python is to move its data.
};

struct Failure {
  Outcome outcome = Outcome::success;
  int rank = -1;
  explicit operator bool() const { return outcome != Outcome::success; }
};

// Where the user's program made a call. The file name lives as long as the process.
struct Site {
  const char* file = "";
  int line = 0;
};

// What a call to advance achieved. `contended` means that another thread was at it.
struct Progress {
  bool moved = false, contended = false;
  void operator|=(Progress other) {
    moved |= other.moved;
    contended |= other.contended;
  }
};

// Its owner keeps it and its arrays alive until it is done, or abandons it first. Any thread may
// advance it, and must not touch it after completing it.
class Operation {
 public:
  explicit Operation(std::shared_ptr<Team> team);
  Operation(const Operation&) = delete;
  virtual ~Operation();

  // A few spare blocks serve a run of calls: malloc is slow at this size.
  static void* operator new(size_t bytes);
  static void operator delete(void* block, size_t bytes);

  virtual void start() = 0;
  // Lets other threads advance it. A call that finishes at once spares itself that.
  virtual void expose() {}
  // Works on this operation and what is ahead of it, polling for a peer up to `spins` times.
  virtual Progress advance(int spins) = 0;
  // For a collective, `reason` is what breaks the team; see Context::broken. Zero gives none.
  virtual void abandon(i64 reason = 0) = 0;
  // The ranks of its team that it is waiting for.
  virtual std::vector<int> awaited() = 0;

  Team& team() const { return *team_; }
  const std::shared_ptr<Team>& shared_team() const { return team_; }
  bool done() const { return state_.load(std::memory_order_acquire) & kDone; }
  Failure failure() const { return failure_; }
  bool has_succeeded() const { return done() && !failure_; }
  void complete(Failure failure = {});

  // Both tell `complete` whom to notify, and are false if it has already run.
  bool mark_watched() { return !(state_.fetch_or(kWatched) & kDone); }
  bool is_background() const { return state_.load() & kBackground; }
  bool mark_background() { return !(state_.fetch_or(kBackground) & kDone); }

  // Finding the user's line costs as much as a small call, so it is set only once a call lingers.
  void set_site(Site site) {
    site_ = site;
    state_.fetch_or(kHasSite);
  }
  bool has_site() const { return state_.load(std::memory_order_acquire) & kHasSite; }
  Site site() const { return site_; }

  // Grows whenever a part of it completes, which tells a slow operation from a stalled one.
  i64 parts_done() const { return parts_done_.load(std::memory_order_relaxed); }
  void count_part() { parts_done_.store(parts_done() + 1, std::memory_order_relaxed); }

  Array out;    // Where the result goes. If there was none, the engine fills this in ...
  Block block;  // ... over this memory.
  // The size of `out` at the start, or -1 if there was none. Until the operation is done, its owner
  // reads this instead, since another thread may be filling `out` in.
  i64 given_out_bytes = -1;

 private:
  enum : u8 { kDone = 1, kWatched = 2, kBackground = 4, kHasSite = 8 };

  const std::shared_ptr<Team> team_;
  std::atomic<u8> state_ = 0;
  bool uses_team_ = true;
  Failure failure_;
  Site site_;
  std::atomic<i64> parts_done_ = 0;
};

}  // namespace rankmesh
