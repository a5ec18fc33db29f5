#include "collectives/queue.hpp"

#include "collectives/collective.hpp"
#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {
namespace {

// Bounds one turn, so that a long transfer leaves room for messages, signals and timeouts.
constexpr int kStepsPerPass = 32;

}  // namespace

void CollectiveQueue::open() try {
  if (is_open_) return;
  if (team_.span() && !team_.span()->has_collectives) throw std::logic_error("it has no staging");
  staging.open();
  shares.resize(team_.size());
  first_step.open();
  selector.open(team_);
  is_open_ = true;
} catch (const std::exception&) {
  // Otherwise the peers would take this rank's next call for the one that it has missed.
  team_.break_with(-1 - team_.rank());
  throw;
}

i64 CollectiveQueue::push(Collective& collective) {
  std::lock_guard lock(links_);
  if (tail_) {
    tail_->next = &collective;
  } else {
    head_.store(&collective, std::memory_order_release);
  }
  tail_ = &collective;
  return issued_++;
}

void CollectiveQueue::finish_head(Failure failure) {
  Collective* finished = head_.load(std::memory_order_relaxed);
  {
    std::lock_guard lock(links_);
    head_.store(finished->next, std::memory_order_release);
    if (!finished->next) tail_ = nullptr;
  }
  finished->release_arrays();
  finished->complete(failure);
}

void CollectiveQueue::fail_all(Failure failure) {
  while (!empty()) finish_head(failure);
}

Progress CollectiveQueue::advance(int spins) {
  std::unique_lock lock(driver_, std::try_to_lock);
  if (!lock) return {.contended = true};
  Progress progress;
  for (int steps = 0; steps < kStepsPerPass && !empty(); ++steps) {
    Collective& head = *head_.load(std::memory_order_relaxed);
    const Collective::Advance step = head.try_step(spins);
    if (step == Collective::Advance::stalled) break;
    progress.moved = true;
    if (step == Collective::Advance::finished) finish_head(head.verdict());
  }
  return progress;
}

void CollectiveQueue::inspect() {
  std::unique_lock lock(driver_, std::try_to_lock);
  if (!lock || empty() || !head_.load()->waiting()) return;
  // Both are read before the flags: a rank that set its flag and then left has done its part.
  bool doomed = team_.broken();
  Span* const span = team_.span();
  if (span) span->announce_arrival(team_);
  // A remote rank's row may still be on its way when it has left.
  const auto is_lost = [&](int rank) {
    return team_.is_remote(rank) ? span->has_missed(rank, head_.load()->sequence())
                                 : team_.has_left(rank);
  };
  for (int rank = 0; rank < team_.size() && !doomed; ++rank) {
    if (!staging.has_arrived(rank) && is_lost(rank) && !staging.has_arrived(rank)) {
      team_.break_with(-1 - rank);
      doomed = true;
    }
  }
  if (span && !doomed && team_.has_left(span->relay()) && !staging.all_arrived(0)) {
    team_.break_with(-1 - span->relay());  // It had arrived, but nobody brings the missing rows.
    doomed = true;
  }
  if (doomed && !staging.all_arrived(0)) fail_all({Outcome::broken});
}

std::vector<int> CollectiveQueue::awaited() {
  std::lock_guard lock(driver_);
  std::vector<int> ranks;
  for (int rank = 0; !empty() && rank < team_.size(); ++rank) {
    if (rank == team_.rank() || staging.has_arrived(rank)) continue;
    const u64 step = staging.step();
    if (!team_.is_remote(rank) || staging.row(rank, step).notes.announced != step) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void CollectiveQueue::fail_if_revoked() {
  std::lock_guard lock(driver_);
  if (!empty() && team_.context().revoked) fail_all({Outcome::broken});
}

void CollectiveQueue::abandon(Collective& collective, i64 reason) {
  std::lock_guard lock(driver_);
  if (collective.done()) return;
  team_.break_with(reason ? reason : -1 - team_.rank());
  fail_all({Outcome::broken});
}

}  // namespace rankmesh
