// Which algorithm serves a call. selection.cpp has the one table.
#pragma once

#include <vector>

#include "collectives/record.hpp"

namespace rankmesh {

class Span;
class Team;

// All ranks of a reduction choose alike, since they have the same record. In a collective that only
// moves data, each sender chooses for its own array.
class Selector {
 public:
  void open(Team& team);

  // `bytes` are those of the call's `x`.
  Algorithm choose(const Call& call, i64 bytes) const {
    if (span_) return choose_across_hosts(call, bytes);
    for (const Rule& rule : rules_[int(call.kind)]) {
      if (bytes <= rule.most_bytes && can_run(rule.algorithm, call, bytes)) return rule.algorithm;
    }
    return Algorithm::automatic;  // The ranks only compare their calls, as in a barrier.
  }
  static Algorithm choose_for_message(i64 bytes, Algorithm forced);

 private:
  struct Rule {
    i64 most_bytes;
    Algorithm algorithm;
  };

  bool can_run(Algorithm algorithm, const Call& call, i64 bytes) const {
    if (algorithm == Algorithm::shared_result) return can_share_result(call, bytes);
    // The result goes back in the buffer that brought its terms.
    return algorithm != Algorithm::pairwise || folded_dtype(call.x.dtype, call.op) == call.x.dtype;
  }
  bool can_share_result(const Call& call, i64 bytes) const;
  Algorithm choose_across_hosts(const Call& call, i64 bytes) const;

  const Span* span_ = nullptr;
  std::vector<Rule> rules_[32];  // Those for this team, by kind.
  i64 chunk_ = 0, common_chunk_ = 0;
  int size_ = 0;
};

}  // namespace rankmesh
