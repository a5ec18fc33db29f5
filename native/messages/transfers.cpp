#include "messages/transfers.hpp"

#include "job/process.hpp"
#include "job/team.hpp"

namespace rankmesh {

Progress Transfer::advance(int spins) {
  return team().process().mailbox().advance_until(*this, spins);
}

std::vector<int> Transfer::awaited() {
  if (peer != kAnyRank) return {peer};
  std::vector<int> ranks;
  for (auto [rank, beyond] = team().peers(); rank < beyond; ++rank) {
    if (rank != team().rank() && !team().has_left(rank)) ranks.push_back(rank);
  }
  return ranks;
}

Failure Transfer::find_obstacle(int rank) const {
  if (team().broken()) return {Outcome::broken};
  if (rank != kAnyRank) return team().has_left(rank) ? Failure{Outcome::lost, rank} : Failure{};
  // A wildcard outlives ranks that finish, but not one that fails: the message may have been its.
  // A launcher is about to say which of the two a vanished rank did; without one, nobody will.
  const bool supervised = team().process().options().supervised;
  Failure last;
  // Under MPI's rules the rank itself remains a sender. Only the search for deadlocks can then end
  // a vain wait, and that works within one host.
  const auto [first, beyond] = team().peers();
  bool any_remain = subcontext & kLoose && first <= team().rank() && team().rank() < beyond &&
                    team().process().segment().is_on_one_host() && !team().span();
  for (int other = first; other < beyond; ++other) {
    if (other == team().rank()) continue;
    if (!team().has_left(other)) {
      any_remain = true;
      continue;
    }
    last = {Outcome::lost, other};
    const SlotState state = team().state_of(other);
    if (state == SlotState::failed || (state == SlotState::vanished && !supervised)) return last;
  }
  return any_remain ? Failure{} : last;
}

void Send::start() {
  Process& process = team().process();
  bytes = x.bytes();
  // Not under the mailbox's lock, since it may move pages.
  if (bytes >= kHugePage) process.pool().note_use(View(x), bytes);
  process.mailbox().post(*this);
}

void Send::abandon(i64) { team().process().mailbox().abandon(*this, true); }
bool Send::withdraw() { return team().process().mailbox().abandon(*this, false); }

void Receive::start() { team().process().mailbox().post(*this); }
void Receive::abandon(i64) { team().process().mailbox().abandon(*this, true); }
bool Receive::cancel() { return team().process().mailbox().abandon(*this, false); }
Address Receive::address() const { return {tag, team().context_id(), peer, subcontext}; }

std::optional<Address> Receive::find_other_tag() {
  return team().process().mailbox().find_other_tag(*this);
}

}  // namespace rankmesh
