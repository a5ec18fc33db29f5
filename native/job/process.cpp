#include "job/process.hpp"

#include <future>

#include "job/team.hpp"

namespace rankmesh {
namespace {

constexpr i64 kInspectionGap = 2 * kMillisecond;
// An inspection visits every pending transfer, and must stay a small share of the time.
constexpr i64 kInspectionGapPerTransfer = 4 * kMicrosecond;
// Nothing wakes a rank when a peer is killed, so a sleeper looks around this often.
constexpr i64 kLongestSleep = 50 * kMillisecond;
constexpr i64 kContendedSleep = 200 * kMicrosecond;
constexpr i64 kSleepAmongJobs = 5 * kMillisecond;
// Nor does anything wake it when a packet comes, if its link must be polled.
constexpr i64 kShortestNap = 50 * kMicrosecond, kLongestNap = 2 * kMillisecond;
constexpr i64 kNapWhileLinkIsBusy = 200 * kMicrosecond;
constexpr int kSpinsPerPass = 16;

// A process is in several jobs if it connects more than once.
struct Jobs {
  const int fork_depth = sys::fork_depth;
  std::mutex lock;
  std::vector<Process*> all;

  static Jobs& instance() {
    static Jobs* jobs = new Jobs;  // Daemon threads outlive static destructors.
    if (jobs->fork_depth != sys::fork_depth) jobs = new Jobs;
    return *jobs;
  }
};

}  // namespace

std::shared_ptr<Process> Process::join(int fd, int slot, Options options) {
  // A forked child has none of the threads, and maybe locks that they held: it leaves all alone.
  std::shared_ptr<Process> process(new Process(fd, slot, options), [](Process* process) {
    if (!process->forked()) delete process;
  });
  if (!process->claim_slot()) return nullptr;
  Jobs& jobs = Jobs::instance();
  std::lock_guard lock(jobs.lock);
  jobs.all.push_back(process.get());
  return process;
}

bool Process::claim_slot() {
  i32 nobody = 0;
  if (slot_index_ < 0 || slot_index_ >= segment_.slot_count() || slot().gone() ||
      !slot().pid.compare_exchange_strong(nobody, sys::process_id())) {
    return false;
  }
  slot().holdings = segment_.allocate(kHoldingsRegionBytes);
  holdings_ = segment_.map(slot().holdings, sizeof(Holdings), "a rank's list of communicators");
  // The kernel releases the liveness lock when its thread ends, so it gets a thread of its own.
  auto held = std::make_shared<std::promise<void>>();
  liveness_thread_ =
      sys::start_thread("rankmesh-alive", "show that this rank is alive", [this, held] {
        std::lock_guard lock(slot().liveness_lock);
        held->set_value();
        while (!closed_) sys::futex_wait(closed_, 0, 3'600'000 * kMillisecond);
      });
  held->get_future().wait();
  slot().last_call = sys::coarse_now();
  peer_memory_.announce(slot_index_);
  auto empty = SlotState::empty;
  return slot().state.compare_exchange_strong(empty, SlotState::running);
}

// No array of its pool is left by now.
Process::~Process() {
  close();
  if (holdings_.data()) slot().has_closed = false;
}

void Process::close() {
  if (forked() || closed_.exchange(1)) return;
  {
    Jobs& jobs = Jobs::instance();
    std::lock_guard lock(jobs.lock);
    std::erase(jobs.all, this);
  }
  streams_.stop();
  if (liveness_thread_.joinable()) slot().has_closed = true;
  sys::futex_wake(closed_);
  if (liveness_thread_.joinable()) liveness_thread_.join();
}

void Process::connect(std::shared_ptr<Link> link) {
  if (shared_link_) throw std::logic_error("the process has a link already");
  shared_link_ = std::move(link);
  link_ = shared_link_.get();
}

void Process::activate(const std::shared_ptr<Team>& team) {
  std::lock_guard lock(active_lock_);
  if (std::exchange(team->collectives().listed, true)) return;
  active_.push_back(team);
  active_count_ = int(active_.size());
}

template <class Visit>
void Process::for_each_active(Visit visit) {
  // Backwards, so that another thread's removals can only cause a repeat, never a miss.
  for (int index = active_count_.load() - 1; index >= 0; --index) {
    std::shared_ptr<Team> team;
    {
      std::lock_guard lock(active_lock_);
      if (index >= int(active_.size())) continue;
      team = active_[index].lock();
      if (!team || team->collectives().empty()) {
        if (team) team->collectives().listed = false;
        active_.erase(active_.begin() + index);
        active_count_ = int(active_.size());
        continue;
      }
    }
    visit(*team);
  }
}

Progress Process::advance(bool idle) {
  Progress progress = mailbox_.advance(idle);
  const int spins = idle ? 0 : kSpinsPerPass;
  for_each_active(
      [&](Team& team) { progress |= team.collectives().advance(team.span() ? 0 : spins); });
  if (progress.moved) ++busy_passes_;
  return progress;
}

Progress Process::poll_link() {
  const Progress progress = mailbox_.advance(false);
  if (progress.moved) ++busy_passes_;
  return progress;
}

bool Process::inspect() {
  const i64 now = sys::now();
  if (now < next_inspection_.load()) return false;
  next_inspection_ = now + kInspectionGap;
  next_inspection_ += mailbox_.inspect() * kInspectionGapPerTransfer;
  for_each_active([](Team& team) { team.collectives().inspect(); });
  if (awaits_exits_) release_dead();
  if (segment_.reclaimed() != reclaimed_seen_) disconnect_reclaimed();
  return true;
}

void Process::fail_revoked() {
  for_each_active([](Team& team) { team.collectives().fail_if_revoked(); });
  mailbox_.fail_revoked();
}

void Process::release_dead() {
  bool is_any_exiting = false;
  for (int index = 0; index < segment_.slot_count(); ++index) {
    const ProcessSlot& other = segment_.slot(index);
    if (other.state == SlotState::finished) continue;
    segment_.reclaim(index);
    is_any_exiting |= other.gone() && !other.is_reclaimed;
  }
  awaits_exits_ = is_any_exiting && !options_.supervised;
  disconnect_reclaimed();
}

void Process::disconnect_reclaimed() {
  const std::unique_lock lock(disconnecting_, std::try_to_lock);
  if (!lock) return;
  reclaimed_seen_ = segment_.reclaimed();
  is_disconnected_.resize(segment_.slot_count());
  for (size_t index = 0; index < is_disconnected_.size(); ++index) {
    if (is_disconnected_[index] || !segment_.slot(index).is_reclaimed) continue;
    mailbox_.disconnect(index);
    pool_.forget(index);
    is_disconnected_[index] = true;
  }
}

// True if there are any. Their peers cannot wake a sleep on this job's futex.
bool Process::advance_other_jobs() {
  Jobs& jobs = Jobs::instance();
  std::lock_guard lock(jobs.lock);
  for (Process* other : jobs.all) {
    if (other == this) continue;
    other->advance(true);
    other->inspect();
  }
  return jobs.all.size() > 1;
}

bool Process::sleep(i64 timeout_ns, const std::function<bool()>& wanted) {
  if (advance_other_jobs()) timeout_ns = std::min(timeout_ns, kSleepAmongJobs);
  if (Link* const link = this->link(); link && link->is_polled) {
    timeout_ns = std::min(timeout_ns, link->is_busy() ? kNapWhileLinkIsBusy : kLongestNap);
  }
  // Ask to be woken first and look for news second; a peer publishes first and looks second.
  const u32 futex_word = slot().futex_word.load();
  slot().asleep = 1;
  for_each_active([](Team& team) { team.context().sleepers.add(team.rank()); });
  sys::full_fence();
  const Progress progress = advance(true);
  if (progress.moved) return true;
  if (!progress.contended) ++calm_passes_;
  const bool inspected = inspect();
  if (!wanted()) return true;
  const i64 limit = progress.contended ? kContendedSleep
                    : inspected        ? kLongestSleep
                                       : std::max<i64>(next_inspection_ - sys::now(), 0);
  return sys::futex_wait(slot().futex_word, futex_word, std::min(timeout_ns, limit));
}

bool Process::wait_any(std::span<Operation* const> operations, i64 timeout_ns, bool eager,
                       i64 nudges) {
  const auto nudged = [&] { return nudges_.load() > nudges; };
  const auto any_done = [&] {
    return std::ranges::any_of(operations, &Operation::done) || nudged();
  };
  const auto watch = [&] {
    return std::ranges::all_of(operations, &Operation::mark_watched) && !nudged();
  };
  const auto longest_sleep = [&](i64 idle) {  // A short wait should not be made much longer.
    return link() && link()->is_polled ? std::max(idle / 8, kShortestNap) : timeout_ns;
  };
  // Gloo's packets are moved by threads, which need the core more than polling does.
  const bool needs_threads =
      link() && !link()->is_polled &&
      std::ranges::all_of(operations, [](Operation* each) { return each->team().span(); });
  const Streams::Visit visit(streams_);
  Agent::Serving serving(agent_);
  i64 now = sys::now();
  const i64 deadline = now + timeout_ns;
  i64 idle_since = eager ? now : now - WaitPolicy::kLongestPoll;
  i64 passes = busy_passes();
  while (!any_done()) {
    advance(timeout_ns == 0 || now - idle_since > WaitPolicy::kSpinTime);
    if (any_done()) break;
    now = sys::now();
    serving.poll(now);
    if (now >= deadline) {
      // Serving keeps it from sleeping, and must not keep it from the look that comes before that.
      if (serving.has_served()) sleep(0, [] { return false; });
      if (eager && now - idle_since >= WaitPolicy::kLongestPoll)
        wait_policy_.note_wait(now - idle_since);
      inspect();
      return any_done();
    }
    if (const i64 latest = busy_passes(); latest != passes) {
      if (std::exchange(eager, true)) wait_policy_.note_wait(now - idle_since);
      passes = latest;
      idle_since = now;
    } else if (!needs_threads &&
               wait_policy_.pause(now, now - std::max(idle_since, serving.served_at()),
                                  oversubscribed())) {
      continue;
    } else if (serving.pause();
               sleep(std::min(deadline - now, longest_sleep(now - idle_since)), watch)) {
      now = sys::now();
    } else {
      return any_done();
    }
  }
  if (eager) wait_policy_.note_wait(now - idle_since);
  return true;
}

}  // namespace rankmesh
