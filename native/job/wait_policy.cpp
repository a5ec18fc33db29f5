#include "job/wait_policy.hpp"

#include <algorithm>

namespace rankmesh {
namespace {

constexpr i64 kShortestSlice = 700 * kMicrosecond;
// One stall, such as a virtual machine has now and then, should change nothing.
constexpr i64 kToleratedLoss = 5 * kMillisecond;
// The next yield is a trial, and may lose another slice. The more have, the later it comes.
constexpr i64 kMostLoss = 64 * kMillisecond, kDelayPerLoss = 3;

}  // namespace

bool WaitPolicy::pause(i64 now, i64 idle, bool oversubscribed) {
  if (!oversubscribed && idle < kSpinTime) {
    sys::relax();
    return true;
  }
  if (idle < poll_time() && yield(now)) return true;
  segment_.last_pause(sys::current_cpu()).store(now, kRelaxed);
  return false;
}

bool WaitPolicy::yield(i64 now) {
  if (avoids_yields(now)) return false;
  segment_.last_pause(sys::current_cpu()).store(now, kRelaxed);
  sys::yield();
  const i64 after = sys::now();
  const i64 gap = after - std::max(now, segment_.last_pause(sys::current_cpu()).load(kRelaxed));
  const i64 change = gap > kShortestSlice ? std::min(gap, kToleratedLoss)
                                          : -std::min(after - now, kShortestSlice) / 2;
  const i64 lost = std::clamp<i64>(lost_.load(kRelaxed) + change, 0, kMostLoss);
  lost_.store(lost, kRelaxed);
  if (change > 0 && lost > kToleratedLoss)
    next_yield_.store(after + kDelayPerLoss * lost, kRelaxed);
  return true;
}

// Two waits of one sort in a row decide. One that even the shortest poll covers says nothing.
void WaitPolicy::note_wait(i64 duration) {
  if (duration <= kShortestPoll) return;
  const int doubt = doubt_.load(kRelaxed) + (duration >= kLongestPoll ? 2 : -1);
  doubt_.store(std::clamp(doubt, 0, 4), kRelaxed);
}

}  // namespace rankmesh
