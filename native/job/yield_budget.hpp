// How long a waiting thread yields before it sleeps.
//
// Yielding spares a short wait the cost of being woken, and only burns the core in a long one. So
// it is cut short while the recent waits have outlasted it.
#pragma once

#include <algorithm>

#include "platform/system.hpp"

namespace rankmesh {

class YieldBudget {
 public:
  static constexpr i64 kLeast = 100 * kMicrosecond, kMost = 2 * kMillisecond;

  i64 yield_time() const { return doubt_.load(std::memory_order_relaxed) > 2 ? kLeast : kMost; }

  // Two waits of one sort in a row decide. One that even the least yielding covers says nothing.
  void note_wait(i64 duration) {
    if (duration <= kLeast) return;
    const int doubt = doubt_.load(std::memory_order_relaxed) + (duration >= kMost ? 2 : -1);
    doubt_.store(std::clamp(doubt, 0, 4), std::memory_order_relaxed);
  }

 private:
  std::atomic<int> doubt_ = 0;
};

}  // namespace rankmesh
