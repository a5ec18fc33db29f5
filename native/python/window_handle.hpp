// The object through which Python holds a window, and the calls on it that may have to wait.
//
// All are made with the GIL, which they release for a wait or a long copy. `call` is the name that
// the user knows, for errors and reports. The caller has checked ranks and bounds.
#pragma once

#include <nanobind/nanobind.h>

#include "python/interpreter.hpp"
#include "windows/window.hpp"

namespace rankmesh {

namespace nb = nanobind;

constexpr i64 kLongestWindowCopyWithGil = 64 * kKiB;

template <class Work>
void without_gil_if_long(i64 bytes, Work work) {
  if (bytes <= kLongestWindowCopyWithGil) return work();
  const ReleasedGil released;
  work();
}

// What an accumulate does with its operand. With neither field set it only reads.
struct Accumulation {
  Fold fold = nullptr;
  bool replaces = false;
};

class WindowHandle {
 public:
  // `wait_long(call, wait)` returns once the wait is ready, or raises why it never will be.
  WindowHandle(std::shared_ptr<Window> window, nb::object wait_long)
      : window_(std::move(window)),
        wait_long_(std::move(wait_long)),
        shared_holds_(window_->size()) {}
  WindowHandle(const WindowHandle&) = delete;
  ~WindowHandle() { window_->release(); }

  Window& window() const { return *window_; }
  const std::shared_ptr<Window>& shared_window() const { return window_; }
  bool has_rank(i64 rank) const { return u64(rank) < u64(window_->size()); }
  bool contains(int rank, i64 start, i64 bytes) const {
    return start >= 0 && bytes >= 0 && start <= window_->part(rank).bytes - bytes;
  }
  void require_usable(const char* call, int rank) {
    if (!window_->is_usable()) wait_in_python(call, {WindowWait::nothing, rank});
  }

  // Each is complete when it returns.
  void copy(const char* call, int rank, std::span<const Run> runs, char* flat, bool is_write);
  void copy(const char* call, int rank, Run run, char* flat, bool is_write);
  // Of `count` elements. `before`, if given, gets what was there, and must not overlap `operand`.
  void accumulate(const char* call, int rank, Run run, i64 count, Accumulation how,
                  const char* operand, char* before);
  static constexpr i64 kWidestSwap = 32;
  void compare_swap(const char* call, int rank, Run run, const char* expected, const char* desired,
                    char* before);

  void acquire(const char* call, WindowWait wait) {
    require_usable(call, wait.target);
    if (!try_acquire(wait)) wait_to_acquire(call, wait);
  }
  void release(const WindowWait& wait) {
    if (window_->team().process().forked()) return;
    if (!wait.is_shared || --shared_holds_[wait.target] == 0) window_->unlock(wait);
  }
  // A shared lock on every part. It holds none while it waits, so it is in nobody's way.
  void lock_all(const char* call);
  void unlock_all() { unlock_first(window_->size()); }

  // Takes the news from all of those ranks, or else from none. It is false only if it may not wait.
  bool take_news(const char* call, std::span<const int> ranks, WindowWait::Reason news,
                 bool may_wait);

  class Updating;

 private:
  bool try_acquire(const WindowWait& wait) {
    if (!wait.is_shared) return window_->try_lock(wait);
    if (!shared_holds_[wait.target] && !window_->try_lock(wait)) return false;
    ++shared_holds_[wait.target];
    return true;
  }
  void wait_to_acquire(const char* call, WindowWait wait);
  void unlock_first(int count);
  void block(const char* call, const WindowWait& wait);
  void wait_in_python(const char* call, const WindowWait& wait);
  void await_reply(const char* call, int rank);
  void give_back_request();
  bool copy_through_waiter(const char* call, int rank, Run run, char* flat, bool is_write);
  void copy_through_agent(const char* call, int rank, std::span<const Run> runs, char* flat,
                          bool is_write);

  const std::shared_ptr<Window> window_;
  const nb::object wait_long_;
  std::vector<int> shared_holds_;  // By target. Its lock has one bit for all of a rank's threads.
};

// Holds the lock that makes accumulates on that rank atomic.
class WindowHandle::Updating {
 public:
  Updating(WindowHandle& handle, const char* call, int rank)
      : window_(handle.window()), wait_{WindowWait::update, rank} {
    handle.acquire(call, wait_);
  }
  ~Updating() { window_.unlock(wait_); }

 private:
  Window& window_;
  const WindowWait wait_;
};

// A wait as Python sees it.
struct WindowWaitHandle {
  std::shared_ptr<Window> window;
  WindowWait wait;
};

void bind_window(nb::module_& module);
void bind_window_arrays(nb::module_& module);

}  // namespace rankmesh
