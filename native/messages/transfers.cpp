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
  for (int rank = 0; rank < team().size(); ++rank) {
    if (rank != team().rank() && !team().has_left(rank)) ranks.push_back(rank);
  }
  return ranks;
}

Failure Transfer::find_obstacle(int rank) const {
  if (team().broken()) return {Outcome::broken};
  if (rank != kAnyRank) return team().has_left(rank) ? Failure{Outcome::lost, rank} : Failure{};
  // A wildcard outlives ranks that finish, but not one that fails: the message may have been its.
  int left = 0, last = -1;
  for (int other = 0; other < team().size(); ++other) {
    if (other == team().rank() || !team().has_left(other)) continue;
    if (team().seat(other).state == SeatState::failed) return {Outcome::lost, other};
    ++left;
    last = other;
  }
  return left > 0 && left == team().size() - 1 ? Failure{Outcome::lost, last} : Failure{};
}

void Send::start() { team().process().mailbox().post(*this); }
void Send::abandon() { team().process().mailbox().abandon(*this); }

void Receive::start() { team().process().mailbox().post(*this); }
void Receive::abandon() { team().process().mailbox().abandon(*this, true); }
bool Receive::cancel() { return team().process().mailbox().abandon(*this, false); }

}  // namespace rankmesh
