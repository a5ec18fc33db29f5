// A lock that is quick to take, and may be held while MPI is polled.
//
// MPI may then call a reduction that the program has written in Python, which waits for the GIL.
// So a thread that has waited long for such a lock lets go of the GIL until it has it.
#pragma once

#include <atomic>

#include "platform/system.hpp"

namespace rankmesh::sys {

class Mutex {
 public:
  static inline std::atomic<void (*)(Mutex&)> lock_without_gil = nullptr;

  bool try_lock() {
    u32 expected = kFree;
    return state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
  }
  void unlock() {
    if (state_.exchange(kFree, std::memory_order_release) == kAwaited) futex_wake(state_);
  }
  void lock() {
    if (!try_lock()) wait();
  }
  void lock_however_long() {
    while (!try_or_sleep()) continue;
  }

 private:
  enum : u32 { kFree, kHeld, kAwaited };
  static constexpr i64 kLongWait = 10 * kMillisecond;

  bool try_or_sleep() {
    if (state_.exchange(kAwaited, std::memory_order_acquire) == kFree) return true;
    futex_wait(state_, kAwaited, kLongWait);
    return false;
  }
  [[gnu::noinline]] void wait() {
    for (const i64 deadline = now() + kLongWait; now() < deadline;) {
      if (try_or_sleep()) return;
    }
    const auto patiently = lock_without_gil.load();
    patiently ? patiently(*this) : lock_however_long();
  }

  std::atomic<u32> state_ = kFree;
};

}  // namespace rankmesh::sys
