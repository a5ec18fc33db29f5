#include "windows/window.hpp"

#include <cerrno>
#include <system_error>

namespace rankmesh {
namespace {

// Until then a lock goes to whoever is running, which spares ranks that share cores a switch.
constexpr i64 kStarvedAfter = kMillisecond;
// Giving way for longer could deadlock: the starved rank may wait for a holder that needs this one.
constexpr i64 kLongestGivingWay = 50 * kMillisecond;
constexpr i64 kLongestOffer = 5 * kMicrosecond;  // A few times what the kernel would have taken.
constexpr u32 kCopiesPerWaking = 32;

}  // namespace

Window::Layout::Layout(std::vector<i64> part_sizes, std::vector<i64> own_addresses, i64 alignment)
    : sizes(std::move(part_sizes)), addresses(std::move(own_addresses)) {
  requests = bytes = round_up(sizeof(Header) + sizes.size() * sizeof(Target), kLargestPage);
  if (!addresses.empty()) {
    bytes += sizes.size() * sizeof(AgentRequest);
    return;
  }
  for (const i64 size : sizes) {
    offsets.push_back(round_up(bytes, alignment));
    bytes = offsets.back() + size;
  }
}

Window::Region::Region(Team& team, const Identity& identity, i64 bytes)
    : team(team),
      context(team.process().segment().open_context({identity,
                                                     team.size(),
                                                     team.rank(),
                                                     {},
                                                     round_up(bytes, kLargestPage),
                                                     {&team.context()}},
                                                    team.process().holdings())) {
  context.region_used = true;
}

Window::Region::~Region() {
  Process& process = team.process();
  if (!process.forked()) process.segment().close_context(context, team.rank(), process.holdings());
}

Window::Window(std::shared_ptr<Team> team, const Identity& identity, Layout layout)
    : team_(std::move(team)),
      layout_(std::move(layout)),
      region_(*team_, identity, layout_.bytes),
      mapping_(process_.segment().map(region_.context.region, layout_.bytes, "a window")) {
  const bool is_own = !layout_.addresses.empty();
  for (int rank = 0; rank < size_; ++rank) {
    const i64 address = is_own ? layout_.addresses[rank] : 0;
    char* const data =
        is_own ? reinterpret_cast<char*>(address) : mapping_.data() + layout_.offsets[rank];
    parts_.push_back({data, address, layout_.sizes[rank], !is_own || rank == rank_});
  }
  // Even where the kernel serves now, since a process can lose that right at any time.
  if (is_own && size_ > 1 && parts_[rank_].bytes > 0) process_.agent().add(this);
  team_->add_user();
}

Window::~Window() {
  if (process_.forked()) return;
  release();
  // A rank that has finished may have exited without closing the context.
  Context& context = region_.context;
  context.freed.add(rank_);
  if (has_all(context.freed))
    process_.segment().file().discard(context.region, context.region_bytes);
}

void Window::release() {
  if (process_.forked() || is_released_.exchange(true)) return;
  process_.agent().remove(this);
  header().released.add(rank_);
  if (has_all(header().released)) {
    for (int rank = 0; rank < size_; ++rank) discard_if_unused(rank);
  }
  team_->drop_user();
}

void Window::drop_view(int rank) {
  if (process_.forked()) return;
  --target(rank).views;
  if (has_all(header().released)) discard_if_unused(rank);
}

bool Window::has_all(const RankSet& ranks) const {
  for (int rank = 0; rank < size_; ++rank) {
    // A rank that has said goodbye may still be running its exit handlers.
    if (!ranks.has(rank) && !(team_->slot(rank).gone() && !team_->slot(rank).liveness_lock.held()))
      return false;
  }
  return true;
}

void Window::discard_if_unused(int rank) {
  if (layout_.offsets.empty() || target(rank).views > 0 || !parts_[rank].bytes) return;
  process_.segment().file().discard(region_.context.region + layout_.offsets[rank],
                                    parts_[rank].bytes);
}

bool Window::is_recent(const WindowWait& wait) {
  return !wait.since || sys::now() - wait.since < kLongestGivingWay;
}

void Window::stop_waiting(const WindowWait& wait) {
  RankLock& lock = lock_of(wait);
  if (lock.replace_starved(rank_, RankLock::kNobody)) wake_sleepers(lock);
}

void Window::accept_loss(const WindowWait& wait, int holder) {
  RankLock& lock = lock_of(wait);
  known_deserters_[wait.target] = holder + 1;
  lock.take_from(holder);
  wake_sleepers(lock);
}

bool Window::copy_through_kernel(int rank, std::span<const Run> runs, char* flat, bool is_write) {
  Part& part = parts_[rank];
  // Once a rank has left, its memory may be in other use, and its id another process's.
  if (part.is_kernel_denied || team_->has_left(rank)) return false;
  const int error = process_.peer_memory().is_reachable(team_->slot_index(rank))
                        ? sys::copy_runs(team_->slot(rank).pid, part.address, runs, flat, is_write)
                        : EPERM;
  if (error == EFAULT && !team_->has_left(rank)) {
    throw std::system_error(error, std::generic_category(),
                            "cannot reach the window's memory on rank " + std::to_string(rank));
  }
  part.is_kernel_denied = error != 0;
  return error == 0;
}

AgentRequest& Window::request_of(int origin) const {
  return reinterpret_cast<AgentRequest*>(mapping_.data() + layout_.requests)[origin];
}

void Window::post_request(int rank) {
  request_of(rank_).state = rank + 1;
  target(rank).askers.add(rank_);
}

void Window::send_request(int rank) {
  post_request(rank);
  Agent::call(team_->slot(rank));
}

bool Window::is_served(int rank) {
  ProcessSlot& slot = team_->slot(rank);
  if (process_.oversubscribed()) return false;
  if (slot.is_serving) return true;
  if (++parts_[rank].unserved_copies % kCopiesPerWaking == 0) {
    ++slot.agent_calls;
    slot.wake();
  }
  return false;
}

bool Window::offer_request(int rank) {
  post_request(rank);
  ++team_->slot(rank).agent_calls;
  std::atomic<int>& state = request_of(rank_).state;
  const i64 deadline = sys::now() + kLongestOffer;
  while (state == rank + 1 && sys::now() < deadline) sys::relax();
  int offered = rank + 1;
  if (state != offered || !state.compare_exchange_strong(offered, AgentRequest::kIdle)) return true;
  team_->slot(rank).is_serving = false;
  return false;
}

void Window::serve_requests() {
  target(rank_).askers.drain(size_, [&](int origin) {
    AgentRequest& request = request_of(origin);
    sys::fetch_ahead(request.data, 1);
    int offered = rank_ + 1;
    if (!request.state.compare_exchange_strong(offered, AgentRequest::kClaimed)) return;
    copy_runs(parts_[rank_].address, {request.runs, size_t(request.run_count)}, request.data,
              request.is_write);
    request.state = AgentRequest::kIdle;
    team_->slot(origin).wake();
  });
}

bool Window::is_ready(const WindowWait& wait) {
  switch (wait.reason) {
    case WindowWait::request:
      return !is_request_taken;
    case WindowWait::reply:
      return request_of(rank_).state == AgentRequest::kIdle;
    case WindowWait::post:
    case WindowWait::completion:
      return news_for(rank_, wait.reason).has(wait.target);
    case WindowWait::nothing:
      return false;
    default:
      return lock_of(wait).is_free(wait.is_shared, size_) && !gives_way(lock_of(wait), wait) &&
             !is_deserted(wait);
  }
}

std::vector<int> Window::awaited(const WindowWait& wait) {
  if (wait.reason <= WindowWait::update) return lock_of(wait).holders(wait.is_shared, size_);
  if (is_ready(wait)) return {};
  return {wait.reason == WindowWait::request ? rank_ : wait.target};
}

int Window::find_lost(const WindowWait& wait) {
  for (const int rank : awaited(wait)) {
    if (!team_->has_left(rank)) continue;
    // It may have done its part just before it left.
    if (const std::vector<int> now = awaited(wait); std::ranges::count(now, rank)) return rank;
  }
  return wait.reason == WindowWait::lock && is_deserted(wait) ? lock_of(wait).deserter() : -1;
}

bool Window::wait(const WindowWait& wait, i64 timeout_ns, bool eager) {
  RankLock* const lock = wait.reason <= WindowWait::update ? &lock_of(wait) : nullptr;
  const Streams::Visit visit(process_.streams());
  i64 now = sys::now();
  const i64 deadline = now + timeout_ns;
  const i64 idle_since = eager ? now : now - WaitPolicy::kLongestPoll;
  for (; !is_ready(wait); now = sys::now()) {
    if (now >= deadline || !is_usable()) return false;
    process_.advance(now - idle_since > WaitPolicy::kSpinTime);
    if (lock && now - wait.since > kStarvedAfter) lock->replace_starved(RankLock::kNobody, rank_);
    if (process_.wait_policy().pause(now, now - idle_since, process_.oversubscribed())) continue;
    if (find_lost(wait) >= 0) return false;
    i64 longest = deadline - now;
    if (lock) {
      const int starved = lock->starved();
      if (starved != RankLock::kNobody && team_->has_left(starved)) {
        lock->replace_starved(starved, RankLock::kNobody);
      }
      if (now - wait.since <= kStarvedAfter) longest = std::min(longest, kStarvedAfter);
    }
    // Any sooner, a release could take this rank off the list before it can be woken.
    const auto must_sleep = [&] {
      if (lock) lock->sleepers.add(rank_);
      return !is_ready(wait);
    };
    if (!process_.sleep(longest, must_sleep)) return is_ready(wait);
  }
  return true;
}

}  // namespace rankmesh
