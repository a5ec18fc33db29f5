// Reads and writes its process's own memory for the peers of its windows.
//
// Its thread serves those that the kernel turns away. That never takes the GIL, so it serves
// whatever the program is doing. A thread of the program's that is waiting anyway serves too, since
// it can answer in less time than the kernel takes to copy a few bytes.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "job/segment.hpp"

namespace rankmesh {

class Window;
using sys::Run;

// Each rank has one in a window's region.
struct alignas(128) AgentRequest {
  static constexpr i64 kMostRuns = 1024, kMostBytes = 256 * kKiB;
  static constexpr int kIdle = 0, kClaimed = -1;

  std::atomic<int> state;  // Between those two, one more than the rank that it is for.
  bool is_write;
  i64 run_count;
  Run runs[kMostRuns];
  alignas(kLine) char data[kMostBytes];
};

// An element is moved by one instruction, so that a rank that polls it never sees half of it, nor
// has its own next store overwritten: memcpy stores short lengths twice.
inline void copy_whole(char* to, const char* from, i64 bytes, Store store = Store::cached) {
  switch (bytes) {
    case 8:
      return void(std::memcpy(to, from, 8));
    case 4:
      return void(std::memcpy(to, from, 4));
    case 2:
      return void(std::memcpy(to, from, 2));
    case 0:
      return;
    default:
      if (u64(to - from) + bytes < 2 * u64(bytes)) return void(std::memmove(to, from, bytes));
      copy_bytes(to, from, bytes, store);
  }
}

// Between `flat` and runs of this process's memory that count from the address `base`.
void copy_runs(i64 base, std::span<const Run> runs, char* flat, bool is_write);

class Agent {
 public:
  static void call(ProcessSlot& slot);  // Wakes its thread.

  Agent(Segment& segment, int slot) : segment_(segment), slot_index_(slot) {}
  // Both are called with the GIL. Once `remove` returns, the window's memory is left alone.
  void add(Window* window);
  void remove(Window* window);

  // For the length of a wait. It offers its service only once a peer has asked for that.
  class Serving {
   public:
    explicit Serving(Agent& agent) : agent_(agent), slot_(agent.slot()) {}
    ~Serving() { pause(); }

    void poll(i64 now) {
      const u32 calls = slot_.agent_calls.load();
      if (calls != agent_.calls_seen_.load(std::memory_order_relaxed)) serve(calls, now);
    }
    void pause() {
      if (has_served()) slot_.is_serving = false;
    }
    bool has_served() const { return served_at_ != INT64_MIN; }
    i64 served_at() const { return served_at_; }

   private:
    void serve(u32 calls, i64 now);

    Agent& agent_;
    ProcessSlot& slot_;
    i64 served_at_ = INT64_MIN;
  };

 private:
  ProcessSlot& slot() const { return segment_.slot(slot_index_); }
  void run();

  Segment& segment_;
  const int slot_index_;
  std::mutex lock_;
  std::vector<Window*> windows_;
  std::atomic<u32> calls_seen_ = 0;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;  // It runs while there are windows, each of which keeps the process.
};

}  // namespace rankmesh
