// The one sparse file that all processes of a job share.
//
// It starts with a control area: a seat per process, and an entry per communicator. The rest is
// handed out in regions whose offsets are never reused, so no allocator has to survive a crash.
#pragma once

#include <array>
#include <mutex>

#include "kernels/kernels.hpp"

namespace rankmesh {

constexpr int kMaxSeats = 65536;
constexpr int kMaxMembers = 1024;
constexpr int kMaxEntries = 1 << 17;

// `elsewhere`: a rank of another host, which has a seat so that seats are ranks of the world.
// `vanished`: the process is gone and nobody has said why.
enum class SeatState : u32 { empty, elsewhere, running, finished, failed, vanished };

struct alignas(128) Seat {
  std::atomic<SeatState> state;
  std::atomic<i32> pid;
  std::atomic<u32> mailbox_full;
  std::atomic<i64> newest_channel;  // Heads the list of the channels that lead here.
  std::atomic<i64> pool_offset, pool_bytes;
  // Offsets of texts that Python writes: why the process ended, what it is waiting for, a
  // peer's finding that it is deadlocked, and its trace.
  std::atomic<i64> cause, board, verdict, trace;
  std::atomic<i64> recipe;  // On the first seat of a spawned world, the offset of how to start it.

  alignas(kLine) std::atomic<u32> bell;  // All of the process's threads sleep on this futex.
  std::atomic<u32> asleep;
  sys::RobustMutex lifeline;  // Held for as long as the process lives.

  alignas(kLine) std::atomic<i64> last_call;  // When it last entered or left a call.
  std::atomic<u32> status_requests;

  bool gone() const { return state.load(std::memory_order_acquire) > SeatState::running; }
  bool check_gone();  // Also notices a process that could not say goodbye.
  void ring();
  // The caller has published its news.
  void wake() {
    sys::full_fence();
    if (asleep.load() && asleep.exchange(0)) ring();
  }
};

class RankSet {
 public:
  static constexpr int kWords = kMaxMembers / 64;
  std::atomic<u64>& word(int index) { return words_[index]; }
  void add(int rank) { words_[rank / 64].fetch_or(u64{1} << rank % 64); }
  bool has(int rank) const { return words_[rank / 64].load() >> rank % 64 & 1; }

 private:
  std::atomic<u64> words_[kWords];
};

using Identity = std::array<u8, 32>;

// What the members of one communicator share, from the first one's making it to the last one's
// letting go.
struct alignas(kLine) Entry {
  std::atomic<u64> context;  // Never reused. Its low bits are the entry's index.
  // Zero, the offset of a text that says why, or minus one minus the rank that was lost.
  std::atomic<i64> broken;
  i64 region, chunk_bytes;
  bool crowded;  // As the job was when the entry was made, so the members agree on it.
  Identity identity;
  alignas(kLine) RankSet sleepers;
  RankSet freed;
  u32 next, holders;
  std::atomic<bool> region_used;
};

class Segment {
 public:
  // `cores` is how many the job may keep busy.
  Segment(int seats, int cores);
  explicit Segment(int fd);

  const sys::SharedFile& file() const { return file_; }
  i64 allocate(i64 bytes);
  sys::Mapping map(i64 offset, i64 bytes, const char* purpose, i64 alignment = 0) const {
    return {file_, offset, bytes, purpose, alignment};
  }

  Seat& seat(int index) const { return control_->seats[index]; }
  int seat_count() const { return control_->seat_count.load(std::memory_order_relaxed); }
  int add_seats(int count);  // Returns the first.
  void mark_elsewhere(int seat);
  bool is_whole_job() const { return !control_->spans_hosts; }
  // Records how a process ended. The first cause stands.
  void vacate(int seat, SeatState state, i64 cause);
  void wake_all() const;
  int cores() const { return control_->cores; }
  int present() const { return control_->present.load(std::memory_order_relaxed); }
  bool crowded() const { return present() > cores(); }
  // About as much is read as is written, and a job cannot count on more than half of a cache that
  // others share.
  bool outgrows_cache(i64 bytes_written) const { return bytes_written > control_->cache_bytes / 4; }
  // The same on all ranks, so it may decide an algorithm.
  Store store_for(i64 bytes_written) const {
    return control_->streams && outgrows_cache(bytes_written) ? Store::streamed : Store::cached;
  }
  std::atomic<i64>& abort_note() const { return control_->abort_note; }

  // The first member to ask decides the chunk size, and reserves `region_bytes` for that size.
  Entry& open_entry(const Identity& identity, int members, i64 chunk_bytes, i64 region_bytes);
  void close_entry(Entry& entry, int rank, i64 region_bytes);
  bool is_open(u64 context, int rank) const;

 private:
  static constexpr int kBuckets = 4096;

  struct Control {
    u64 magic;
    i64 cache_bytes;
    bool streams;
    int cores;
    bool spans_hosts;
    std::atomic<int> seat_count, present;
    std::atomic<i64> abort_note;
    alignas(128) std::atomic<i64> allocated;
    sys::RobustMutex registry_lock;
    u64 contexts_made;
    u32 entries_made, unused_entry;  // Entry 0 stands for none.
    u32 buckets[kBuckets];
    Seat seats[kMaxSeats];
    Entry entries[kMaxEntries];
  };

  u32& bucket(const Identity& identity) const;

  sys::SharedFile file_;
  sys::Mapping mapping_{file_, 0, sizeof(Control), "the job's table of ranks"};
  Control* control_ = reinterpret_cast<Control*>(mapping_.data());
};

}  // namespace rankmesh
