// The shared memory through which one team runs its collectives, and the steps that order them.
//
// Every collective is a series of "steps". In each, a rank fills its own "header" and "buffers",
// sets its "flag" to the step's number, waits until all ranks have set theirs, and reads whatever
// it needs. Each rank has two sets, used in turn: whoever has flagged step n + 1 has finished
// reading step n, so once all have, step n's set is free for step n + 2. No step needs a closing
// barrier.
#pragma once

#include "collectives/record.hpp"

namespace rankmesh {

class Team;

class Staging {
 public:
  // A header holds the flag and, in a collective's first step, the record. The odd size spreads
  // the flags over the cache's sets.
  static constexpr i64 kHeaderBytes = 48 * kKiB + 128;
  static_assert(8 * (1 + Record::kMaxWords) <= kHeaderBytes);

  // The size of a buffer: the most that a rank publishes in one step.
  static i64 choose_chunk(int size, i64 requested, bool oversubscribed);
  static i64 region_bytes(int size, i64 chunk) {
    return headers_bytes(size) + kBuffers * size * chunk;
  }

  explicit Staging(Team& team);
  void open();  // Maps the region, the first time.

  i64* header(int rank) const { return reinterpret_cast<i64*>(header_start(rank) + 8); }
  // Two ranks exchange buffers instead, each writing where it has just read. Those lines are
  // already in its cache, which about halves the traffic between the cores. So a rank never reads
  // back its own input buffer, and the buffers change hands only after a step that used them.
  char* input(int rank) const { return input(rank, uses_ & 1); }
  char* next_input() const { return input(rank_, ~uses_ & 1); }
  char* result(int rank) const { return buffer(rank, 2 + (step_ & 1)); }
  char* next_result() const { return buffer(rank_, 3 - (step_ & 1)); }
  char* scratch() const { return buffer(rank_, 4); }  // No other rank reads it.
  // Room for `bytes`, in turn from the other buffers of ranks 0 and 1. Those are free in a
  // collective that has no results, from its second step until before its last.
  char* spare(i64 turn, i64 bytes) const {
    return buffer(turn & 1, 2) + turn / 2 % (3 * chunk_ / bytes) * bytes;
  }

  void begin_step() {
    ++step_;
    uses_ += std::exchange(buffers_used_, false);
  }
  void note_buffers_used() { buffers_used_ = true; }  // All ranks do, or none.
  void set_flag() {
    first_missing_ = 0;
    flag_of(rank_).store(step_, std::memory_order_release);
  }
  bool has_arrived(int rank) const {
    return flag_of(rank).load(std::memory_order_acquire) >= step_;
  }
  bool all_arrived(int spins) {
    for (; first_missing_ < size_; ++first_missing_) {
      while (first_missing_ != rank_ && !has_arrived(first_missing_)) {
        if (spins-- <= 0) return false;
        sys::relax();
      }
    }
    return true;
  }
  // Ranks that share cores run one after another, so the first to find a small call agreed can
  // share its result, from its result buffer, and spare the others that work.
  bool shares_results() const { return shares_results_; }
  void share_result() { sharer().store(step_ * kMaxMembers + rank_, std::memory_order_release); }
  int result_sharer() const {  // Negative if nobody has shared this step's.
    const u64 word = shares_results_ ? sharer().load(std::memory_order_acquire) : 0;
    return word / kMaxMembers == step_ ? int(word % kMaxMembers) : -1;
  }
  // Each rank calls this on seeing a step complete. The last to arrive is among them, and so
  // nobody needs a fence between setting its flag and polling.
  void wake_sleepers();

 private:
  static constexpr int kBuffers = 5;
  static constexpr int kTeamsInAddressSpace = 512;

  static i64 headers_bytes(int size) { return round_up(2 * size * kHeaderBytes + kLine, 4 * kKiB); }
  std::atomic<u64>& sharer() const {
    return reinterpret_cast<std::atomic<u64>*>(buffers_ - kLine)[step_ & 1];
  }
  char* header_start(int rank) const {
    return mapping_.data() + (2 * rank + (step_ & 1)) * kHeaderBytes;
  }
  std::atomic<u64>& flag_of(int rank) const {
    return *reinterpret_cast<std::atomic<u64>*>(header_start(rank));
  }
  char* input(int rank, int set) const {
    return size_ == 2 ? buffer(rank ^ set, 0) : buffer(rank, set);
  }
  char* buffer(int rank, int index) const { return buffers_ + (kBuffers * rank + index) * chunk_; }

  Team& team_;
  sys::Mapping mapping_;
  char* buffers_ = nullptr;
  i64 chunk_ = 0;
  u64 step_ = 0, uses_ = 0;
  bool buffers_used_ = false;
  const bool shares_results_;
  int rank_ = 0, size_ = 0, first_missing_ = 0;
};

}  // namespace rankmesh
