// The threads that advance asynchronous operations while the caller computes. The public setting
// that bounds them is `streams`, hence the name; they have nothing to do with CUDA's.
//
// A stream usually shares its core with the caller, so it keeps out of the way: it never yields
// (that would give away a whole time slice), and while the caller keeps making calls it naps and
// needs no waking, which would cost each of those calls a system call.
#pragma once

#include <mutex>
#include <vector>

#include "job/operation.hpp"

namespace rankmesh {

class Process;

class Streams {
 public:
  explicit Streams(Process& process) : process_(process) {}

  void adopt(Operation& operation);
  void withdraw() { --adopted_; }
  void stop();
  bool has_visitors() const { return visitors_ > 0; }

  void count_call() {
    calls_.store(calls_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  // While one of the user's threads waits, it does a stream's work.
  class Visit {
   public:
    explicit Visit(Streams& streams) : streams_(streams) { ++streams_.visitors_; }
    ~Visit() {
      --streams_.visitors_;
      if (streams_.adopted_ > 0) streams_.unpark();
    }

   private:
    Streams& streams_;
  };

 private:
  int useful_threads() const;
  bool needed(int index) const { return !stopping_ && index + visitors_ < useful_threads(); }
  void run(int index);
  void drive(int index);
  void park(int index);
  void unpark();

  Process& process_;
  const int cpus_ = sys::usable_cpus();
  std::atomic<int> adopted_ = 0, visitors_ = 0, started_ = 0;
  std::atomic<u32> calls_ = 0, gate_ = 0;
  std::atomic<bool> parked_ = false, stopping_ = false;
  std::mutex threads_lock_;
  std::vector<std::thread> threads_;
};

}  // namespace rankmesh
