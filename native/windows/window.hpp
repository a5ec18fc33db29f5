// Memory that the ranks of a team on one host open to each other, and the locks that go with it.
//
// Each rank has a *part*. Either all parts lie in the shared file, or each is its program's own
// memory, which peers reach through the kernel or, where that is denied, through its Agent.
// Only `wait` blocks.
#pragma once

#include "job/process.hpp"
#include "job/team.hpp"
#include "windows/agent.hpp"
#include "windows/lock.hpp"

namespace rankmesh {

struct WindowWait {
  enum Reason : u8 {
    lock,        // For the program's lock on a part.
    update,      // For the lock that makes accumulates atomic.
    post,        // For the target to open an epoch to this rank.
    completion,  // For that rank to end its epoch on this one.
    request,     // For this rank's one request, which another of its threads is using.
    reply,       // For the target's agent.
    nothing,     // The call cannot succeed, and is to fail as a wait would.
  };
  Reason reason;
  int target;
  bool is_shared = false;
  i64 since = 0;  // Zero until it has begun to wait.
};

class Window {
 public:
  struct Part {
    char* data;   // Where this process has it, if it `is_mapped`.
    i64 address;  // Where its owner has it, if it is the program's own memory.
    i64 bytes;
    bool is_mapped;
    bool is_kernel_denied = false;
    u32 unserved_copies = 0;
  };

  // With `addresses`, the parts are the programs' own. Otherwise each starts at a multiple of
  // `alignment` in the region.
  struct Layout {
    Layout(std::vector<i64> sizes, std::vector<i64> addresses, i64 alignment);
    std::vector<i64> sizes, addresses, offsets;
    i64 requests, bytes;
  };

  // Waits for nobody: members that pass the same identity find the same region.
  Window(std::shared_ptr<Team> team, const Identity& identity, Layout layout);
  Window(const Window&) = delete;
  ~Window();
  // Once all ranks have, the parts that no array refers to go back to the system.
  void release();
  bool is_released() const { return is_released_.load(std::memory_order_relaxed); }
  bool is_usable() const { return !is_released() && !process_.forked() && !team_->broken(); }

  Team& team() const { return *team_; }
  int size() const { return size_; }
  Part& part(int rank) { return parts_[rank]; }
  void add_view(int rank) { ++target(rank).views; }
  void drop_view(int rank);

  // False if it is held, or if another rank is to have it first.
  bool try_lock(const WindowWait& wait) {
    RankLock& lock = lock_of(wait);
    if (!lock.is_free(wait.is_shared, size_) || gives_way(lock, wait)) return false;
    if (!lock.claim(rank_, wait.is_shared)) return false;
    if (lock.confirm(wait.is_shared, size_) && !is_deserted(wait)) return true;
    unlock(wait);
    return false;
  }
  void unlock(const WindowWait& wait) {
    RankLock& lock = lock_of(wait);
    lock.release(rank_, wait.is_shared);
    wake_sleepers(lock);
  }
  void stop_waiting(const WindowWait& wait);
  // This rank has been told that the lock's holder is lost, and may take the lock from now on.
  void accept_loss(const WindowWait& wait, int holder);

  // Between `flat` and runs of a part that is not mapped. False if the agent must be asked.
  bool copy_through_kernel(int rank, std::span<const Run> runs, char* flat, bool is_write);
  std::atomic<bool> is_request_taken = false;
  AgentRequest& request_of(int origin) const;
  void send_request(int rank);  // To the agent's thread.
  // Whether a request is worth offering. If not, it now and then asks the rank to start serving.
  bool is_served(int rank);
  bool offer_request(int rank);  // False if nobody claimed it soon, and it has been taken back.
  void serve_requests();

  // Of a post or a completion. A rank cannot give the same news again before it has been taken.
  void tell(int rank, WindowWait::Reason news) {
    news_for(rank, news).add(rank_);
    team_->slot(rank).wake();
  }
  void take_news(int rank, WindowWait::Reason news) { news_for(rank_, news).remove(rank); }

  bool is_ready(const WindowWait& wait);
  std::vector<int> awaited(const WindowWait& wait);
  int find_lost(const WindowWait& wait);  // One of those that has left for good, or -1.
  // Advances the process meanwhile. False if the time is up, a signal comes, or it must fail.
  bool wait(const WindowWait& wait, i64 timeout_ns, bool eager);

 private:
  // A context of its own, since arrays keep the region after the team has been let go. So a rank
  // that dies gives up its share as it does a communicator's.
  struct Region {
    Region(Team& team, const Identity& identity, i64 bytes);
    ~Region();
    Team& team;
    Context& context;
  };
  struct alignas(RankLock) Header {
    RankSet released;
  };
  struct Target {
    RankLock locks[2];  // By WindowWait::Reason.
    RankSet askers;     // The ranks whose requests the agent has yet to serve.
    RankSet news[2];    // The ranks that have posted to this one, and those that have completed.
    std::atomic<i64> views;
  };

  Header& header() const { return *reinterpret_cast<Header*>(mapping_.data()); }
  Target& target(int rank) const { return reinterpret_cast<Target*>(&header() + 1)[rank]; }
  RankLock& lock_of(const WindowWait& wait) const { return target(wait.target).locks[wait.reason]; }
  RankSet& news_for(int rank, WindowWait::Reason news) const {
    return target(rank).news[news - WindowWait::post];
  }
  void post_request(int rank);
  bool gives_way(const RankLock& lock, const WindowWait& wait) const {
    const int starved = lock.starved();
    return starved != RankLock::kNobody && starved != rank_ && is_recent(wait);
  }
  // Each rank must hear of that once, since what the lock guards may be half written.
  bool is_deserted(const WindowWait& wait) const {
    const int deserter = lock_of(wait).deserter();
    return deserter != RankLock::kNobody && deserter + 1 != known_deserters_[wait.target];
  }
  static bool is_recent(const WindowWait& wait);
  void wake_sleepers(RankLock& lock) {
    lock.sleepers.drain(size_, [&](int rank) { team_->slot(rank).wake(); });
  }
  bool has_all(const RankSet& ranks) const;
  void discard_if_unused(int rank);

  const std::shared_ptr<Team> team_;
  Process& process_ = team_->process();
  const int rank_ = team_->rank(), size_ = team_->size();
  const Layout layout_;
  const Region region_;
  const sys::Mapping mapping_;
  std::vector<Part> parts_;
  // By target, and one more than the rank.
  std::vector<std::atomic<int>> known_deserters_ = std::vector<std::atomic<int>>(size_);
  std::atomic<bool> is_released_ = false;
};

}  // namespace rankmesh
