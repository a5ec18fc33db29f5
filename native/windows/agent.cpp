#include "windows/agent.hpp"

#include "windows/window.hpp"

namespace rankmesh {

void copy_runs(i64 base, std::span<const Run> runs, char* flat, bool is_write) {
  for (const auto [start, bytes] : runs) {
    char* const place = reinterpret_cast<char*>(base + start);
    is_write ? copy_whole(place, flat, bytes) : copy_whole(flat, place, bytes);
    flat += bytes;
  }
}

void Agent::call(ProcessSlot& slot) {
  ++slot.agent_calls;
  sys::futex_wake(slot.agent_calls);
}

void Agent::add(Window* window) {
  std::lock_guard lock(lock_);
  windows_.reserve(windows_.size() + 1);
  if (windows_.empty()) {
    is_stopping_ = false;
    thread_ = sys::start_thread("rankmesh-window", "serve a window", [this] { run(); });
  }
  windows_.push_back(window);
}

void Agent::remove(Window* window) {
  std::unique_lock lock(lock_);
  if (!std::erase(windows_, window) || !windows_.empty()) return;
  lock.unlock();
  is_stopping_ = true;
  call(slot());
  thread_.join();
}

void Agent::run() {
  for (u32 seen = slot().agent_calls; !is_stopping_; seen = slot().agent_calls) {
    {
      std::lock_guard lock(lock_);
      for (Window* window : windows_) window->serve_requests();
    }
    sys::futex_wait(slot().agent_calls, seen, 3'600'000 * kMillisecond);
  }
}

void Agent::Serving::serve(u32 calls, i64 now) {
  const std::unique_lock lock(agent_.lock_, std::try_to_lock);
  if (!lock) return;
  agent_.calls_seen_.store(calls, std::memory_order_relaxed);
  if (agent_.windows_.empty()) return;
  for (Window* window : agent_.windows_) window->serve_requests();
  served_at_ = now;
  if (!slot_.is_serving) slot_.is_serving = true;
}

}  // namespace rankmesh
