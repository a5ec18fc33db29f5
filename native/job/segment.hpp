// The one sparse file that all processes of a job share.
//
// It starts with a control area: a slot per process, and a context per communicator. The rest is
// handed out in regions whose offsets are never reused, so no allocator has to survive a crash.
#pragma once

#include <array>
#include <mutex>

#include "job/tuning.hpp"
#include "kernels/kernels.hpp"

namespace rankmesh {

constexpr int kMaxSlots = 65536;
constexpr int kMaxMembers = 1024;
constexpr int kMaxContexts = 1 << 17;
constexpr i64 kWaitStateBytes = 1024 * kMiB;  // Of a sparse file.
constexpr i64 kNotesBytes = i64{1} << 42;     // Likewise.

// `elsewhere`: a rank of another host, which has a slot so that slots are ranks of the world.
// `vanished`: the process is gone and nobody has said why.
enum class SlotState : u32 { empty, elsewhere, running, finished, failed, vanished };

struct alignas(128) ProcessSlot {
  std::atomic<SlotState> state;
  std::atomic<i32> pid;
  std::atomic<u32> mailbox_full;
  std::atomic<i64> newest_channel;  // Heads the list of the channels that lead here.
  std::atomic<i64> pool_offset, pool_bytes;
  std::atomic<u64> token, token_address;  // See PeerMemory.
  Place place;                            // Set by whoever makes the job, before any joins.
  // Offsets of texts that Python writes: why the process ended, what it is waiting for, a
  // peer's finding that it is deadlocked, and its trace.
  std::atomic<i64> cause, wait_state, verdict, trace;
  std::atomic<i64> spawn_spec;  // On a spawned world's first slot: the offset of how to start it.
  std::atomic<i64> holdings;    // The offset of its Holdings, which its PeerRegions follow.

  // A replacement has a slot of its own, and the rank of the process that it replaces.
  std::atomic<i32> rank;
  std::atomic<i32> newest;  // On a rank's first slot: that of its newest process.
  std::atomic<i64> world;   // On a replacement's: the offset of the repair that has taken it in.
  std::atomic<bool> has_closed;    // It has left the job, and may live on with its pool's arrays.
  std::atomic<bool> is_reclaimed;  // It has died, and what it held has been given back.
  std::atomic<bool> is_outlived;   // It was lost, and the survivors have regrouped since.

  alignas(kLine) std::atomic<u32> futex_word;  // All of the process's threads sleep on this futex.
  std::atomic<u32> asleep;
  std::atomic<u64> resumed_writers;  // A bit for each slot, modulo 64; see ChannelReader::suspend.
  sys::RobustMutex liveness_lock;    // Held for as long as the process lives.

  alignas(kLine) std::atomic<i64> last_call;  // When it last entered or left a call.
  std::atomic<u32> status_requests;

  alignas(kLine) std::atomic<u32> agent_calls;  // The futex of its Agent.
  std::atomic<bool> is_serving;  // A waiting thread is likely to answer a request at once.

  bool gone() const { return state.load(std::memory_order_acquire) > SlotState::running; }
  sys::Run pool_region() const { return {pool_offset, round_up(pool_bytes, kHugePage)}; }
  bool check_gone();  // Also notices a process that could not say goodbye.
  void interrupt_sleep();
  // The caller has published its news.
  void wake() {
    sys::full_fence();
    if (asleep.load() && asleep.exchange(0)) interrupt_sleep();
  }
};

class RankSet {
 public:
  static constexpr int kWords = kMaxMembers / 64;
  std::atomic<u64>& word(int index) { return words_[index]; }
  void add(int rank) { words_[rank / 64].fetch_or(u64{1} << rank % 64); }
  void remove(int rank) { words_[rank / 64].fetch_and(~(u64{1} << rank % 64)); }
  bool has(int rank) const { return words_[rank / 64].load() >> rank % 64 & 1; }
  u32 count() const {
    u32 total = 0;
    for (const std::atomic<u64>& word : words_) total += __builtin_popcountll(word.load());
    return total;
  }
  // Takes out the ranks below `size`, and visits each.
  template <class Visit>
  void drain(int size, Visit visit) {
    for (int index = 0; index * 64 < size; ++index) {
      u64 bits = words_[index].load() ? words_[index].exchange(0) : 0;
      for (; bits; bits &= bits - 1) visit(index * 64 + __builtin_ctzll(bits));
    }
  }

 private:
  std::atomic<u64> words_[kWords];
};

using Identity = std::array<u8, 32>;

// What the members of one communicator share, from the first one's making it to the last one's
// letting go.
struct alignas(kLine) Context {
  std::atomic<u64> context_id;  // Never reused. Its low bits are the context's index.
  // Zero, the offset of a text that says why, or minus one minus the rank that was lost.
  std::atomic<i64> broken;
  i64 region;
  Tuning tuning;
  std::atomic<bool> is_single_copy_denied;
  std::atomic<i32> lost_pool;  // One more than a member whose pool has been given back, if any.
  std::atomic<i64> revoked;    // The offset of a text that says who revoked it or an ancestor.
  Identity identity;
  alignas(kLine) RankSet sleepers;
  RankSet freed;
  std::atomic<bool> region_used;

  // The rest is used under the registry's lock. A closed context stays while it has children.
  i64 region_bytes;
  u32 next, parent, children, members, openers;
  bool is_open, is_derived;
  bool is_orphan;  // Its parent is revoked, so a member that comes late needs nothing from it.
};

// By a context's index: one more than the process's place among its members, while it has it open.
using Holdings = std::array<u16, kMaxContexts>;
// What a process uses of the memory that is given back with a peer. It has one for each slot.
struct PeerRegions {
  sys::Run channel, pool;
};
constexpr i64 kHoldingsRegionBytes = sizeof(Holdings) + kMaxSlots * sizeof(PeerRegions);

// What a new context is revoked along with.
struct Lineage {
  const Context* source = nullptr;
  // It takes over from `source`, and so shares only those of its ancestors that are not revoked.
  bool is_successor = false;
};

struct ContextSpec {
  const Identity& identity;
  int members, place;
  Tuning tuning;
  i64 region_bytes;
  Lineage lineage;
};

class Segment {
 public:
  // `cores` is how many the job may keep busy.
  Segment(int slots, int cores);
  explicit Segment(int fd);

  const sys::SharedFile& file() const { return file_; }
  i64 allocate(i64 bytes);
  i64 allocate_note(i64 bytes);  // Notes share pages, and are never given back.
  sys::Mapping map(i64 offset, i64 bytes, const char* purpose, i64 alignment = 0) const {
    return {file_, offset, bytes, purpose, alignment};
  }

  ProcessSlot& slot(int index) const { return control_->slots[index]; }
  int slot_count() const { return control_->slot_count.load(std::memory_order_relaxed); }
  int add_slots(int count);  // Returns the first.
  void mark_elsewhere(int slot);
  bool is_on_one_host() const { return !control_->spans_hosts; }
  // Records how a process ended. The first cause stands.
  void vacate(int slot, SlotState state, i64 cause);
  void wake_all() const;
  int cores() const { return control_->cores; }
  int present() const { return control_->present.load(std::memory_order_relaxed); }
  // When any rank last yielded that CPU, or went to sleep on it.
  std::atomic<i64>& last_pause(int cpu) const { return control_->cpus[cpu % kMostCpus].last_pause; }
  // About as much is read as is written, and a job cannot count on more than half of a cache that
  // others share.
  bool outgrows_cache(i64 bytes_written) const { return bytes_written > control_->cache_bytes / 4; }
  // The same on all ranks, so it may decide an algorithm.
  i64 most_cached_bytes() const {
    return control_->streams ? control_->cache_bytes / 4 : INT64_MAX;
  }
  Store store_for(i64 bytes_written) const {
    return bytes_written > most_cached_bytes() ? Store::streamed : Store::cached;
  }
  std::atomic<i64>& abort_note() const { return control_->abort_note; }

  // How many ranks, from the first, the launcher replaces when lost. Negative once it has stopped.
  std::atomic<i32>& replaceable() const { return control_->replaceable; }
  int add_replacement(int rank);  // Returns its slot.

  // Gives back the contexts, channels and pool of a process, if it has died.
  void reclaim(int slot);
  int reclaimed() const { return control_->reclaimed.load(); }
  // Even a read brings back a page that went with its owner. So the user discards the region again
  // when it is done, and `reclaim` does that for a user that dies first.
  void record_use(int user, int peer, sys::Run PeerRegions::* kind, sys::Run region);
  void discard(sys::Run region) const;

  // The first member to ask decides the tuning and the lineage.
  Context& open_context(const ContextSpec& spec, Holdings& holdings);
  void close_context(Context& context, int place, Holdings& holdings);
  // Breaks it and all that derives from it, now or later. `reason` is the offset of a note.
  void revoke(Context& context, i64 reason);
  bool is_open(u64 context_id, int rank) const;  // Whether that rank may yet receive on it.

 private:
  static constexpr int kBuckets = 4096, kMostCpus = 1024;

  struct Control {
    u64 magic;
    i64 cache_bytes;
    bool streams;
    int cores;
    bool spans_hosts;
    std::atomic<int> slot_count, present, replaceable, reclaimed;
    std::atomic<i64> abort_note;
    alignas(128) std::atomic<i64> allocated, notes_allocated;
    sys::RobustMutex registry_lock;
    u64 context_ids_issued;
    u32 contexts_made, unused_context;  // Context 0 stands for none.
    u32 buckets[kBuckets];
    struct alignas(kLine) {
      std::atomic<i64> last_pause;
    } cpus[kMostCpus];
    ProcessSlot slots[kMaxSlots];
    Context contexts[kMaxContexts];
  };

  u32& bucket(const Identity& identity) const;
  u32 index_of(const Context& context) const { return u32(&context - control_->contexts); }
  // These need the registry's lock. The last two give the region that is to be discarded.
  Context& make_context(const ContextSpec& spec);
  u32 find_parent(Lineage lineage);
  void set_parent(Context& context, u32 parent);
  void recycle(u32 index);
  sys::Run let_go(Context& context, Holdings& holdings);
  sys::Run retire_if_unused(Context& context);

  sys::SharedFile file_;
  sys::Mapping mapping_{file_, 0, sizeof(Control), "the job's table of ranks"};
  Control* control_ = reinterpret_cast<Control*>(mapping_.data());
};

}  // namespace rankmesh
