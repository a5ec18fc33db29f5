#include "job/consensus.hpp"

#include "job/process.hpp"

namespace rankmesh {

i64 Consensus::region_bytes(int members) {
  return round_up((members + 1) * sizeof(Vote), kLargestPage);
}

Consensus::Consensus(std::shared_ptr<Team> team)
    : team_(std::move(team)),
      mapping_(team_->process().segment().map(
          team_->consensus_offset(), region_bytes(team_->size()), "a communicator's votes")) {
  team_->context().region_used = true;
  team_->add_user();
}

std::optional<u64> Consensus::in_round(u64 word) const {
  if (word >> kValueBits != round()) return std::nullopt;
  return word & ((u64{1} << kValueBits) - 1);
}

void Consensus::vote(u64 value, std::string_view site) {
  site.remove_prefix(site.size() - std::min(site.size(), sizeof(Vote::site)));
  own().site_bytes = u8(site.copy(own().site, site.size()));
  own().word = (round() + 1) << kValueBits | value;
}

std::string_view Consensus::site_of(int rank) const {
  return {vote_at(rank).site, vote_at(rank).site_bytes};
}

std::vector<int> Consensus::awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < team_->size(); ++rank) {
    if (is_awaited(rank)) ranks.push_back(rank);
  }
  return ranks;
}

void Consensus::propose(u64 value) {
  u64 last = decided();
  const bool is_open = u16((last >> kValueBits) + 1) == round();
  if (is_open) decided().compare_exchange_strong(last, round() << kValueBits | value);
  for (int rank = 0; rank < team_->size(); ++rank) team_->slot(rank).wake();
}

bool Consensus::is_ready() const {
  if (decision()) return true;
  for (int rank = 0; rank < team_->size(); ++rank) {
    if (is_awaited(rank)) return false;
  }
  return true;
}

void Consensus::wait(i64 timeout_ns, bool eager) {
  Process& process = team_->process();
  const Streams::Visit visit(process.streams());
  i64 now = sys::now();
  const i64 deadline = now + timeout_ns;
  const i64 idle_since = eager ? now : now - WaitPolicy::kLongestPoll;
  for (; now < deadline && !is_ready(); now = sys::now()) {
    process.advance(now - idle_since > WaitPolicy::kSpinTime);
    if (process.wait_policy().pause(now, now - idle_since, process.oversubscribed())) continue;
    if (!process.sleep(deadline - now, [&] { return !is_ready(); })) return;
  }
}

}  // namespace rankmesh
