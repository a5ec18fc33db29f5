// A lock that may be held while MPI is polled.
//
// MPI may then call a reduction that the program has written in Python, which waits for the GIL.
// So a thread that has waited long for such a lock lets go of the GIL until it has it.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

namespace rankmesh::sys {

class Mutex {
 public:
  static inline std::atomic<void (*)(std::timed_mutex&)> lock_without_gil = nullptr;

  bool try_lock() { return mutex_.try_lock(); }
  void unlock() { mutex_.unlock(); }
  void lock() {
    if (!mutex_.try_lock()) wait();
  }

 private:
  [[gnu::noinline]] void wait() {
    const auto patiently = lock_without_gil.load();
    if (!patiently) return mutex_.lock();
    const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(10);
    if (!mutex_.try_lock_until(soon)) patiently(mutex_);
  }

  std::timed_mutex mutex_;
};

}  // namespace rankmesh::sys
