// What the algorithms for all_reduce, reduce, scan and reduce_scatter share.
//
// Each gives the fold in rank order, so all give the same bits. Arrays pass a "window" at a time,
// in "rounds". Sizes count elements unless they say bytes.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Reduction : public Collective {
 public:
  using Collective::Collective;

 protected:
  // Called first in `prepare`. `own` is the part of `x` that `out` may overwrite as it goes.
  void set_up(const View& own);
  // Whether peers read `x` in the pool. If they need it, and do not, it is to be published.
  void offer_input(bool is_needed, bool may_stay);
  // Finds the arrays of the first `ranks` that lie in a pool.
  void locate_sources(int ranks);
  // Where `rank` has element `position` of its `x`, given where it would have published it.
  const char* source_of(int rank, i64 position, i64 published_bytes) const {
    const char* const direct = queue_.shares[rank].direct;
    return direct ? direct + position * in_size_ : published_by(rank) + published_bytes;
  }

  Fold fold_ = nullptr;
  i64 count_ = 0, window_ = 0, in_size_ = 0, out_size_ = 0;
  bool is_in_place_ = false, publishes_ = false;
  Store store_ = Store::cached;
};

// Everyone publishes a small array, and the last rank to arrive folds for all (first_step.cpp).
// That spares the others reading every array, and with more ranks than cores, a second step.
class SharedResult final : public Reduction {
 public:
  using Reduction::Reduction;

  // Where a rank's `out` starts in the shared result.
  static i64 offset_for(const Call& call, int rank, int size);

 private:
  i64 prepare() override { return call.x.bytes(); }
  void publish(i64, char* to) override { View(call.x).read(0, call.x.bytes(), to); }
  void consume(i64) override;
};

}  // namespace rankmesh
