#include "job/streams.hpp"

#include "job/process.hpp"

namespace rankmesh {
namespace {

constexpr i64 kNap = 250 * kMicrosecond;
// A caller that makes this many calls during a nap advances its requests by itself.
constexpr u32 kCallsOfBusyCaller = 32;
constexpr i64 kNapBesideBusyCaller = kMillisecond;
constexpr i64 kStreamSpinTime = 30 * kMicrosecond;
constexpr i64 kLongSleep = 60'000 * kMillisecond;

}  // namespace

void Streams::adopt(Operation& operation) {
  if (operation.done() || operation.is_background()) return;
  ++adopted_;
  if (!operation.mark_background()) return withdraw();
  count_call();
  if (const int wanted = std::min(useful_threads(), process_.options().streams);
      started_ < wanted) {
    std::lock_guard lock(threads_lock_);
    if (const int index = started_; !stopping_ && index < wanted) {
      threads_.push_back(sys::start_thread(
          "rankmesh-stream", "advance requests; the setting streams bounds their number",
          [this, index] { run(index); }));
      ++started_;
    }
  }
  unpark();
  process_.slot().wake();
}

void Streams::stop() {
  std::lock_guard lock(threads_lock_);
  stopping_ = true;
  if (threads_.empty()) return;
  unpark();
  process_.slot().interrupt_sleep();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

// A team's collectives, like all the messages together, can keep only one thread busy.
int Streams::useful_threads() const {
  const int adopted = adopted_;
  return std::min({adopted, cpus_, process_.active_teams() + 1});
}

void Streams::run(int index) {
  u32 calls = calls_;
  while (!stopping_) try {
      const bool is_caller_busy = calls_ - calls >= kCallsOfBusyCaller;
      if (needed(index) && !is_caller_busy) drive(index);
      if (const u32 latest = calls_; latest != calls) {
        calls = latest;
        sys::futex_wait(gate_, gate_, is_caller_busy ? kNapBesideBusyCaller : kNap);
      } else if (needed(index)) {
        process_.sleep(kLongSleep, [&] { return needed(index) && calls_ == calls; });
      } else {
        park(index);
      }
    } catch (const std::exception&) {
      // Out of memory or of mappings. The owner meets the same error when it waits.
      sys::futex_wait(gate_, gate_, kNap);
    }
}

void Streams::drive(int index) {
  if (!process_.advance(true).moved) return;
  const i64 spin_time = process_.oversubscribed() ? 0 : kStreamSpinTime;
  for (i64 idle_since = sys::now(); needed(index);) {
    if (process_.advance(true).moved) {
      idle_since = sys::now();
    } else if (sys::now() - idle_since >= spin_time) {
      return;
    }
  }
}

void Streams::park(int index) {
  const u32 gate = gate_;
  parked_ = true;
  if (!stopping_ && !needed(index)) sys::futex_wait(gate_, gate, kLongSleep);
}

void Streams::unpark() {
  if (!parked_ || !parked_.exchange(false)) return;
  ++gate_;
  sys::futex_wake(gate_);
}

}  // namespace rankmesh
