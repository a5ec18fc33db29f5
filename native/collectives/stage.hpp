// The shared memory through which one team runs its collectives, and the steps that order them.
//
// Every collective is a series of "steps". In each, a rank fills its own "slot" and "zones", stamps
// the slot with the step's number, waits until all ranks have stamped theirs, and reads whatever it
// needs. Each rank has two sets, used in turn: whoever has stamped step n + 1 has finished reading
// step n, so once all have, step n's set is free for step n + 2. No step needs a closing barrier.
#pragma once

#include "collectives/record.hpp"

namespace rankmesh {

class Team;

class Stage {
 public:
  // A slot holds the stamp and, in a collective's first step, the record. The odd size spreads
  // the stamps over the cache's sets.
  static constexpr i64 kSlotBytes = 48 * kKiB + 128;
  static_assert(8 * (1 + Record::kMaxWords) <= kSlotBytes);

  // The size of a zone: the most that a rank publishes in one step.
  static i64 choose_chunk(int size, i64 requested, bool crowded);
  static i64 region_bytes(int size, i64 chunk) { return slots_bytes(size) + kZones * size * chunk; }

  explicit Stage(Team& team);
  void open();  // Maps the region, the first time.

  i64* slot(int rank) const { return reinterpret_cast<i64*>(slot_start(rank) + 8); }
  // Two ranks trade zones instead, each writing where it has just read. Those lines are already in
  // its cache, which about halves the traffic between the cores. So a rank never reads back its own
  // input zone, and the zones change hands only after a step that used them.
  char* input(int rank) const { return input(rank, uses_ & 1); }
  char* next_input() const { return input(rank_, ~uses_ & 1); }
  char* result(int rank) const { return zone(rank, 2 + (step_ & 1)); }
  char* next_result() const { return zone(rank_, 3 - (step_ & 1)); }
  char* scratch() const { return zone(rank_, 4); }  // No other rank reads it.
  // Room for `bytes`, in turn from the other zones of ranks 0 and 1. Those are free in a collective
  // that has no results, from its second step until before its last.
  char* spare(i64 turn, i64 bytes) const {
    return zone(turn & 1, 2) + turn / 2 % (3 * chunk_ / bytes) * bytes;
  }

  void begin_step() {
    ++step_;
    uses_ += std::exchange(zones_used_, false);
  }
  void note_zones_used() { zones_used_ = true; }  // All ranks do, or none.
  void stamp() {
    first_missing_ = 0;
    stamp_of(rank_).store(step_, std::memory_order_release);
  }
  bool has_arrived(int rank) const {
    return stamp_of(rank).load(std::memory_order_acquire) >= step_;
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
  // "vouch" for it, with any result in its result zone, and spare the others that work.
  bool takes_vouchers() const { return takes_vouchers_; }
  void vouch() { voucher().store(step_ * kMaxMembers + rank_, std::memory_order_release); }
  int voucher_rank() const {  // Negative if nobody has vouched for this step.
    const u64 word = takes_vouchers_ ? voucher().load(std::memory_order_acquire) : 0;
    return word / kMaxMembers == step_ ? int(word % kMaxMembers) : -1;
  }
  // Each rank calls this on seeing a step complete. The last to arrive is among them, and so
  // nobody needs a fence between stamping and polling.
  void wake_sleepers();

 private:
  static constexpr int kZones = 5;
  static constexpr int kTeamsInAddressSpace = 512;

  static i64 slots_bytes(int size) { return round_up(2 * size * kSlotBytes + kLine, 4 * kKiB); }
  std::atomic<u64>& voucher() const {
    return reinterpret_cast<std::atomic<u64>*>(zones_ - kLine)[step_ & 1];
  }
  char* slot_start(int rank) const {
    return mapping_.data() + (2 * rank + (step_ & 1)) * kSlotBytes;
  }
  std::atomic<u64>& stamp_of(int rank) const {
    return *reinterpret_cast<std::atomic<u64>*>(slot_start(rank));
  }
  char* input(int rank, int set) const {
    return size_ == 2 ? zone(rank ^ set, 0) : zone(rank, set);
  }
  char* zone(int rank, int index) const { return zones_ + (kZones * rank + index) * chunk_; }

  Team& team_;
  sys::Mapping mapping_;
  char* zones_ = nullptr;
  i64 chunk_ = 0;
  u64 step_ = 0, uses_ = 0;
  bool zones_used_ = false;
  const bool takes_vouchers_;
  int rank_ = 0, size_ = 0, first_missing_ = 0;
};

}  // namespace rankmesh
