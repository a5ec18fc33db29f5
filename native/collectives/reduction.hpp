// all_reduce, reduce, scan and reduce_scatter, each as the fold in rank order.
//
// "Whole": each step, every rank publishes a window of its array, and whoever wants the result
// folds all the windows. That is best for two ranks, and for small arrays.
// "Sliced": the array is cut into a "slice" per rank. Each step, a rank publishes a window of every
// slice, and folds everyone's window of its own. For reduce_scatter that is the result; otherwise
// it publishes the folded window in the next step, for the others to collect.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Reduction final : public Collective {
 public:
  using Collective::Collective;

 private:
  // Elements `first` and on of the view.
  struct Slice {
    View view;
    i64 first, count;
  };

  i64 prepare() override;
  i64 plan() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  Slice slice(int owner) const;
  i64 in_window(i64 step, i64 count) const {
    return std::clamp<i64>(count - step * window_, 0, window_);
  }
  int folded_ranks() const;
  bool safe_in_place() const;
  void pack(i64 step, const Slice& part, char* to) const;
  void fold_window(i64 step);
  void fold_in_blocks(char* to, i64 count, const char* next, i64 next_count) const;
  void collect(i64 step);

  Fold fold_ = nullptr;
  bool sliced_ = false, collects_ = false, publishes_ = false;
  i64 count_ = 0, longest_ = 0, window_ = 0, in_size_ = 0, out_size_ = 0;
  i64 published_step_ = -1;
  Store store_ = Store::cached;
};

}  // namespace rankmesh
