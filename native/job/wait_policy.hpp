// What a waiting thread does with its core: spin, yield or sleep.
//
// It "polls" first, which spares a short wait the cost of being woken. With a core of its own it
// spins and then yields, and without one it only yields. Two things cut that short:
//
// - Recent waits have outlasted the polling, which then only burns the core.
// - Recent yields have "lost" the core to something other than a waiting rank. That gets a whole
//   time slice for each yield, whereas a sleeper that is woken has the core back at once.
//
// Threads may race on the counts, which at worst spoils one choice.
#pragma once

#include "job/segment.hpp"

namespace rankmesh {

class WaitPolicy {
 public:
  static constexpr i64 kSpinTime = 20 * kMicrosecond;
  static constexpr i64 kShortestPoll = 100 * kMicrosecond, kLongestPoll = 2 * kMillisecond;

  explicit WaitPolicy(Segment& segment) : segment_(segment) {}

  i64 poll_time() const { return doubt_.load(kRelaxed) > 2 ? kShortestPoll : kLongestPoll; }
  bool avoids_yields(i64 now) const { return now < next_yield_.load(kRelaxed); }

  // Between two polls of a wait that has seen nothing for `idle`. False if it is time to sleep.
  bool pause(i64 now, i64 idle, bool oversubscribed);
  bool yield(i64 now);  // False if the thread should sleep instead.
  void note_wait(i64 duration);

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  Segment& segment_;
  std::atomic<int> doubt_ = 0;
  std::atomic<i64> lost_ = 0, next_yield_ = 0;
};

}  // namespace rankmesh
