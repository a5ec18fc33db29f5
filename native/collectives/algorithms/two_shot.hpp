// all_reduce and reduce of large arrays: each rank folds a share, and all collect the shares.
//
// A round takes one stretch of the array, with a window in it for each rank. Each rank publishes
// the stretch, and folds everyone's copy of its own window into the results. In the next step,
// those that want the result "collect" the folded stretch. So however many ranks there are, the
// copies in and out are a chunk long, and each rank folds as much as it would on two ranks.
#pragma once

#include "collectives/algorithms/reduction.hpp"

namespace rankmesh {

class TwoShot final : public Reduction {
 public:
  using Reduction::Reduction;

 private:
  struct Range {
    i64 first, count;
  };

  i64 prepare() override;
  i64 count_steps() override;
  void publish(i64 round, char* to) override;
  void consume(i64 round) override;

  // The windows from `first_owner` and before `beyond`, in a round.
  Range windows(i64 round, int first_owner, int beyond) const {
    const i64 first = std::min((round * size_ + first_owner) * window_, count_);
    return {first, std::min((beyond - first_owner) * window_, count_ - first)};
  }

  i64 rounds_ = 0;
};

}  // namespace rankmesh
