// When compiled code may issue a collective without the GIL.
//
// Otherwise it is the GIL that keeps two threads from issuing at once. So compiled code does
// without it only while one compiled function runs and no other thread has made a call meanwhile.
#pragma once

#include <atomic>
#include <thread>

namespace rankmesh {

class GilFreeCalls {
 public:
  // These two go around a call.
  bool try_enter() {
    State expected = allowed;
    return state_.compare_exchange_strong(expected, in_call, std::memory_order_acquire);
  }
  void leave() { state_.store(allowed, std::memory_order_release); }

  // The rest needs the GIL.
  int runs() const { return runs_; }
  void begin_run() { ++runs_ == 1 ? leave() : forbid(); }
  void end_run() { forbid(), --runs_; }
  // Until the next run. It waits for a call that is under way, which takes microseconds.
  void forbid() {
    State found = allowed;
    while (!state_.compare_exchange_strong(found, forbidden) && found == in_call) {
      found = allowed;
      std::this_thread::yield();
    }
  }

 private:
  enum State { forbidden, allowed, in_call };
  std::atomic<State> state_ = forbidden;
  int runs_ = 0;
};

inline GilFreeCalls gil_free_calls;

}  // namespace rankmesh
