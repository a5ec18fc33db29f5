// Reductions in which a rank folds one "slice" of the array straight into its `out`.
//
// In each round, it publishes a window of the slices that others fold, and folds everyone's window
// of its own.
#pragma once

#include "collectives/algorithms/reduction.hpp"

namespace rankmesh {

class SliceFold : public Reduction {
 public:
  using Reduction::Reduction;

  // Which of the windows that `sender` publishes is for `owner`. The next rank's comes first.
  static i64 window_index(int sender, int owner, int size) {
    return owner - sender - 1 + (owner <= sender) * size;
  }

 protected:
  // Elements `first` and on of the view.
  struct Slice {
    View view;
    i64 first, count;
  };
  struct Window {
    const char* data = nullptr;
    i64 bytes = 0;

    void copy(char* to, i64 offset, i64 most) const {
      if (offset < bytes) kernels.copy(to + offset, data + offset, std::min(most, bytes - offset));
    }
  };
  // Large windows go block by block, so that each line is handled while it is in the first-level
  // cache, and reading memory overlaps with writing it.
  static constexpr i64 kBlockBytes = kKiB, kBytesAhead = 2 * kKiB;

  virtual Slice slice(int owner) const = 0;
  virtual i64 start_in_array() const { return 0; }  // Of the view of this rank's slice.

  // Called last in `prepare`, whose result it gives. `are_distinct` if each rank has its own slice.
  i64 cut(bool are_distinct, i64 longest, i64 chunk);
  i64 rounds() const { return longest_ > window_ ? divide_up(longest_, window_) : 1; }
  i64 in_window(i64 round, i64 count) const {
    return std::clamp<i64>(count - round * window_, 0, window_);
  }
  i64 count_steps() override;
  void publish(i64 round, char* to) override;
  void consume(i64 round) override;
  void find_sources(const Slice& own, i64 position);
  Window publish_early(i64 round);

  int folded_ranks_ = size_;

 private:
  void pack(i64 round, const Slice& part, char* to) const;
  void fold_in_blocks(i64 round, char* to, i64 count);

  bool are_distinct_ = false;
  i64 longest_ = 0, published_round_ = -1;
};

// The slice is the whole array, which each rank that wants the result folds for itself. That takes
// one step a round, and on two ranks moves no more than any other way.
class OneShot final : public SliceFold {
 public:
  using SliceFold::SliceFold;

 private:
  Slice slice(int) const override { return {View(call.x), 0, call.x.count()}; }
  i64 prepare() override;
};

// The slices are the caller's pieces. It is the first half of a two-shot.
class ReduceScatter final : public SliceFold {
 public:
  using SliceFold::SliceFold;

 private:
  Slice slice(int owner) const override;
  i64 start_in_array() const override { return call.bound(rank_, size_) * row_; }
  i64 prepare() override;

  i64 row_ = 0;  // Elements for each index along the axis.
};

// An all_reduce on two ranks, whose buffers change hands. Each folds half of the array where it
// arrived, and hands it back. So a round is two steps, and only one buffer's lines cross between
// the cores.
class PairwiseReduction final : public SliceFold {
 public:
  using SliceFold::SliceFold;

 private:
  Slice slice(int owner) const override;
  i64 prepare() override;
  i64 count_steps() override;
  void publish(i64 step, char* to) override { SliceFold::publish(step / 2, to); }
  void consume(i64 step) override { step % 2 == 0 ? fold_own(step / 2) : take_other(step / 2); }
  void fold_own(i64 round);
  void take_other(i64 round);

  i64 half_ = 0;
};

}  // namespace rankmesh
