// One process's part in a job: its slot, and the loop that advances all that it has started.
#pragma once

#include <span>

#include "job/adaptive_copy.hpp"
#include "job/operation.hpp"
#include "job/pool.hpp"
#include "job/streams.hpp"
#include "job/wait_policy.hpp"
#include "messages/mailbox.hpp"
#include "windows/agent.hpp"

namespace rankmesh {

struct Options {
  i64 chunk_bytes = 0;  // Zero: chosen per communicator.
  i64 unexpected_bytes = 1024 * kMiB;
  i64 pool_bytes = 512 * kMiB;
  int streams = 4;
  bool zero_copy = true;
  bool supervised = false;  // A launcher records how each process ends.
  int cores = 0;            // Zero: as many as the job was given.
  Algorithm algorithm = Algorithm::automatic;
  AssumedTopology topology{};
};

class Process : public std::enable_shared_from_this<Process> {
 public:
  // Claims the slot. Null if it is not empty.
  static std::shared_ptr<Process> join(int fd, int slot, Options options);
  ~Process();
  // Stops the threads. Unless the slot was vacated first, peers see it as vanished.
  void close();

  const Options& options() const { return options_; }
  Segment& segment() { return segment_; }
  int slot_index() const { return slot_index_; }
  ProcessSlot& slot() const { return segment_.slot(slot_index_); }
  bool oversubscribed() const { return segment_.present() > cores_; }
  bool forked() const { return fork_depth_ != sys::fork_depth; }
  WaitPolicy& wait_policy() { return wait_policy_; }
  PeerMemory& peer_memory() { return peer_memory_; }
  Holdings& holdings() { return *reinterpret_cast<Holdings*>(holdings_.data()); }
  Pool& pool() { return pool_; }
  AdaptiveCopy& adaptive_copy() { return adaptive_copy_; }
  Mailbox& mailbox() { return mailbox_; }
  Agent& agent() { return agent_; }
  Streams& streams() { return streams_; }
  Link* link() const { return link_.load(std::memory_order_acquire); }  // Null on one host.
  void connect(std::shared_ptr<Link> link);
  const std::shared_ptr<Link>& shared_link() const { return shared_link_; }

  // Lets any thread advance the team's collectives, until it has none left.
  void activate(const std::shared_ptr<Team>& team);
  int active_teams() const { return active_count_.load(std::memory_order_relaxed); }

  // One pass over everything. An idle process also takes in messages that it has not asked for.
  Progress advance(bool idle);
  Progress poll_link();  // A pass over the messages alone, which also brings other hosts' rows.
  // Fails the operations whose peers are gone. False if that was done too recently to repeat.
  bool inspect();
  // Fails all that is pending on revoked teams, so that nothing touches its arrays afterwards.
  void fail_revoked();
  // Gives back what the processes that have died held, and this one's ends of their channels.
  // With no launcher to do it, `inspect` does the same for those that are still exiting.
  void release_dead();
  // Sleeps until a peer has news, unless `wanted` turns false. False if a signal came.
  bool sleep(i64 timeout_ns, const std::function<bool()>& wanted);

  // Returns when one of the operations is done, the time is up, or a signal comes. An `eager` wait
  // spins and yields before it sleeps. Operations of other jobs may be among them.
  // Given a count of `nudges`, it also returns as soon as there have been more.
  bool wait_any(std::span<Operation* const> operations, i64 timeout_ns, bool eager,
                i64 nudges = INT64_MAX);
  // Tells waiting threads of news from outside the job, such as from another host.
  void nudge() {
    ++nudges_;
    slot().wake();
  }
  i64 nudges() const { return nudges_.load(); }

  // Passes that moved something, and whole passes that found nothing to do. A process whose second
  // count grows while its first stands still has nothing deliverable.
  i64 busy_passes() const { return busy_passes_.load(); }
  i64 calm_passes() const { return calm_passes_.load(); }

 private:
  Process(int fd, int slot, Options options) : options_(options), segment_(fd), slot_index_(slot) {}

  bool claim_slot();
  template <class Visit>
  void for_each_active(Visit visit);
  bool advance_other_jobs();
  void disconnect_reclaimed();

  const Options options_;
  Segment segment_;
  const int slot_index_;
  const int cores_ = options_.cores ? options_.cores : segment_.cores();
  const int fork_depth_ = sys::fork_depth;
  sys::Mapping holdings_;
  Pool pool_{segment_, slot_index_, options_.pool_bytes, options_.zero_copy};
  AdaptiveCopy adaptive_copy_;
  PeerMemory peer_memory_{segment_, options_.zero_copy};
  WaitPolicy wait_policy_{segment_};
  std::shared_ptr<Link> shared_link_;
  std::atomic<Link*> link_ = nullptr;
  Mailbox mailbox_{*this};
  Agent agent_{segment_, slot_index_};
  Streams streams_{*this};

  std::mutex active_lock_;
  std::vector<std::weak_ptr<Team>> active_;
  std::atomic<int> active_count_ = 0;
  std::atomic<i64> busy_passes_ = 0, calm_passes_ = 0, next_inspection_ = 0, nudges_ = 0;

  std::mutex disconnecting_;
  std::vector<bool> is_disconnected_;  // By slot.
  std::atomic<int> reclaimed_seen_ = 0;
  std::atomic<bool> awaits_exits_ = false;

  std::thread liveness_thread_;
  std::atomic<u32> closed_ = 0;
};

}  // namespace rankmesh
