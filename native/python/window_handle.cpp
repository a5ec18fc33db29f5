#include "python/window_handle.hpp"

#include "python/callbacks.hpp"
#include "python/handles.hpp"

namespace rankmesh {
namespace {

constexpr i64 kMostOffered = 16 * kKiB;  // The kernel copies once, where a request does twice.
constexpr int kSpinsBeforeBlocking = 64;

template <class Action>
struct AtExit {
  Action action;
  ~AtExit() { action(); }
};

}  // namespace

void WindowHandle::wait_in_python(const char* call, const WindowWait& wait) {
  call_python(wait_long_, nb::str(call), WindowWaitHandle{window_, wait});
}

void WindowHandle::block(const char* call, const WindowWait& wait) {
  for (int spins = window_->team().spins(kSpinsBeforeBlocking); spins >= 0; --spins, sys::relax()) {
    if (window_->is_ready(wait)) return;
  }
  note_thread();
  bool is_ready;
  {
    const ReleasedGil released;
    is_ready = window_->wait(wait, kFirstWait, true);
  }
  if (!is_ready) wait_in_python(call, wait);
}

// Python only waits, and the lock is taken here. So no signal can come between taking it and the
// caller's knowing so.
void WindowHandle::wait_to_acquire(const char* call, WindowWait wait) {
  wait.since = sys::now();
  const AtExit stop{[&] { window_->stop_waiting(wait); }};
  do {
    block(call, wait);
    require_usable(call, wait.target);
  } while (!try_acquire(wait));
}

void WindowHandle::lock_all(const char* call) {
  for (int first = 0;;) {
    acquire(call, {WindowWait::lock, first, true});
    int next = 0;
    while (next < window_->size() && try_acquire({WindowWait::lock, next, true})) ++next;
    release({WindowWait::lock, first, true});
    if (next == window_->size()) return;
    unlock_first(first = next);
  }
}

bool WindowHandle::take_news(const char* call, std::span<const int> ranks, WindowWait::Reason news,
                             bool may_wait) {
  for (const int rank : ranks) {
    require_usable(call, rank);
    const WindowWait wait{news, rank};
    if (!may_wait && !window_->is_ready(wait) && window_->find_lost(wait) < 0) return false;
    block(call, wait);
  }
  for (const int rank : ranks) window_->take_news(rank, news);
  return true;
}

void WindowHandle::unlock_first(int count) {
  for (int rank = 0; rank < count; ++rank) release({WindowWait::lock, rank, true});
}

void WindowHandle::copy(const char* call, int rank, Run run, char* flat, bool is_write) {
  const Window::Part& part = window_->part(rank);
  if (!part.is_mapped) return copy(call, rank, {&run, 1}, flat, is_write);
  require_usable(call, rank);
  char* const place = part.data + run.start;
  const Store store = window_->team().process().segment().store_for(run.bytes);
  without_gil_if_long(run.bytes, [&] {
    copy_whole(is_write ? place : flat, is_write ? flat : place, run.bytes, store);
  });
  is_write ? sys::full_fence() : sys::acquire_fence();
}

void WindowHandle::copy(const char* call, int rank, std::span<const Run> runs, char* flat,
                        bool is_write) {
  require_usable(call, rank);
  const Window::Part& part = window_->part(rank);
  i64 bytes = 0;
  for (const Run& run : runs) bytes += run.bytes;
  if (!bytes) return;
  if (!part.is_mapped && runs.size() == 1 && bytes <= kMostOffered &&
      copy_through_waiter(call, rank, runs[0], flat, is_write)) {
    return;
  }
  bool is_done = part.is_mapped;
  without_gil_if_long(bytes, [&] {
    if (is_done) return copy_runs(reinterpret_cast<i64>(part.data), runs, flat, is_write);
    is_done = window_->copy_through_kernel(rank, runs, flat, is_write);
  });
  if (!is_done) copy_through_agent(call, rank, runs, flat, is_write);
  sys::full_fence();
}

void WindowHandle::await_reply(const char* call, int rank) try {
  block(call, {WindowWait::reply, rank});
} catch (...) {
  Team& team = window_->team();
  if (team.has_left(rank)) {
    window_->request_of(team.rank()).state = AgentRequest::kIdle;
  } else {
    team.break_with(-1 - team.rank());  // It may yet be served, at a time when no lock covers it.
  }
  throw;
}

void WindowHandle::give_back_request() {
  window_->is_request_taken = false;
  window_->team().process().slot().wake();
}

bool WindowHandle::copy_through_waiter(const char* call, int rank, Run run, char* flat,
                                       bool is_write) {
  if (!window_->is_served(rank) || window_->is_request_taken.exchange(true)) return false;
  const AtExit give_back{[&] { give_back_request(); }};
  AgentRequest& request = window_->request_of(window_->team().rank());
  request.runs[0] = run;
  request.run_count = 1;
  request.is_write = is_write;
  if (is_write) copy_bytes(request.data, flat, run.bytes);
  if (!window_->offer_request(rank)) return false;
  await_reply(call, rank);
  if (!is_write) copy_bytes(flat, request.data, run.bytes);
  return true;
}

void WindowHandle::copy_through_agent(const char* call, int rank, std::span<const Run> runs,
                                      char* flat, bool is_write) {
  Team& team = window_->team();
  if (team.has_left(rank)) wait_in_python(call, {WindowWait::nothing, rank});
  while (window_->is_request_taken.exchange(true)) block(call, {WindowWait::request, rank});
  const AtExit give_back{[&] { give_back_request(); }};
  require_usable(call, rank);
  AgentRequest& request = window_->request_of(team.rank());
  for (i64 done = 0; !runs.empty();) {  // `done` bytes of the first run.
    i64 count = 0, bytes = 0;
    while (!runs.empty() && count < AgentRequest::kMostRuns && bytes < AgentRequest::kMostBytes) {
      const i64 piece = std::min(runs[0].bytes - done, AgentRequest::kMostBytes - bytes);
      request.runs[count++] = {runs[0].start + done, piece};
      bytes += piece;
      if ((done += piece) == runs[0].bytes) done = 0, runs = runs.subspan(1);
    }
    request.run_count = count;
    request.is_write = is_write;
    if (is_write) copy_bytes(request.data, flat, bytes);
    window_->send_request(rank);
    await_reply(call, rank);
    if (!is_write) copy_bytes(flat, request.data, bytes);
    flat += bytes;
  }
}

void WindowHandle::accumulate(const char* call, int rank, Run run, i64 count, Accumulation how,
                              const char* operand, char* before) {
  const Window::Part& part = window_->part(rank);
  const auto fold = [&](char* place) {
    const char* const sources[] = {place, operand};
    if (run.bytes > 8) return how.fold(place, sources, 2, 0, count);
    char value[8];
    how.fold(value, sources, 2, 0, count);
    copy_whole(place, value, run.bytes);
  };
  const Updating updating(*this, call, rank);
  if (part.is_mapped) {
    char* const place = part.data + run.start;
    return without_gil_if_long(run.bytes, [&] {
      if (before) copy_whole(before, place, run.bytes);
      if (how.replaces) copy_whole(place, operand, run.bytes);
      if (how.fold) fold(place);
    });
  }
  if (!how.fold) {
    if (before) copy(call, rank, run, before, false);
    if (how.replaces) copy(call, rank, run, const_cast<char*>(operand), true);
    return;
  }
  // In pieces that stay in the cache.
  constexpr i64 kPiece = 256 * kKiB;
  char small[kLine];
  const Block large = run.bytes > kLine ? allocate_block(std::min(run.bytes, kPiece)) : nullptr;
  char* const piece = run.bytes > kLine ? large.get() : small;
  if (!piece) throw std::bad_alloc();
  const i64 itemsize = count ? run.bytes / count : 1;
  for (i64 done = 0; done < run.bytes; done += kPiece) {
    const Run some{run.start + done, std::min(run.bytes - done, kPiece)};
    copy(call, rank, some, piece, false);
    if (before) copy_bytes(before + done, piece, some.bytes);
    const char* const sources[] = {piece, operand + done};
    how.fold(piece, sources, 2, 0, some.bytes / itemsize);
    copy(call, rank, some, piece, true);
  }
}

void WindowHandle::compare_swap(const char* call, int rank, Run run, const char* expected,
                                const char* desired, char* before) {
  char found[kWidestSwap];
  const Updating updating(*this, call, rank);
  copy(call, rank, run, found, false);
  if (std::memcmp(found, expected, run.bytes) == 0) {
    copy(call, rank, run, const_cast<char*>(desired), true);
  }
  std::memcpy(before, found, run.bytes);
}

}  // namespace rankmesh
