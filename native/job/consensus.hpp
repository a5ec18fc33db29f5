// How the living members of a team come to one decision, whoever dies meanwhile.
//
// It goes in numbered "rounds". Each member posts a "vote", and waits until every other has voted
// or left. Any of them may then propose a "decision", and the first to be stored stands. That is
// one atomic step, so there is no leader to lose, and a death leaves nothing half done. No member
// votes in a round before it has read the last one's decision, so one word serves for each.
//
// It uses no staging, and so works on a broken team.
#pragma once

#include <optional>
#include <string_view>

#include "job/team.hpp"

namespace rankmesh {

class Consensus {
 public:
  static constexpr int kValueBits = 48;
  static i64 region_bytes(int members);

  explicit Consensus(std::shared_ptr<Team> team);
  Consensus(const Consensus&) = delete;
  ~Consensus() { team_->drop_user(); }

  u64 round() const { return own().word >> kValueBits; }  // Of this member's last vote.
  void vote(u64 value, std::string_view site);            // In the next round.
  std::optional<u64> vote_of(int rank) const { return in_round(vote_at(rank).word); }
  std::string_view site_of(int rank) const;
  bool has_left(int rank) const { return team_->has_left(rank); }
  std::vector<int> awaited() const;

  std::optional<u64> decision() const { return in_round(decided()); }
  void propose(u64 value);

  // Advances the process until no member is awaited, the time is up, or a signal comes.
  void wait(i64 timeout_ns, bool eager);

 private:
  struct alignas(kLine) Vote {
    std::atomic<u64> word;  // The round, which wraps around, and then the value.
    u8 site_bytes;
    char site[247];
  };

  std::atomic<u64>& decided() const { return vote_at(-1).word; }
  Vote& vote_at(int rank) const { return reinterpret_cast<Vote*>(mapping_.data())[rank + 1]; }
  Vote& own() const { return vote_at(team_->rank()); }
  std::optional<u64> in_round(u64 word) const;
  bool is_awaited(int rank) const { return !vote_of(rank) && !has_left(rank); }
  bool is_ready() const;

  const std::shared_ptr<Team> team_;
  const sys::Mapping mapping_;
};

}  // namespace rankmesh
