// all_reduce, reduce, scan and reduce_scatter, each as the fold in rank order.
//
// Arrays pass a "window" at a time, and each window's "round" is a step.
// "One-shot": every rank publishes its window, and whoever wants the result folds them all. That is
// best for small arrays.
// "Two-shot": the array is cut into a "slice" per rank. A rank publishes a window of every other
// slice, and folds everyone's window of its own. For reduce_scatter that is the result; otherwise
// it publishes the folded window in the next step, for the others to "collect".
// "Pairwise": two-shot on two ranks, whose buffers change hands. A rank folds the window where it
// arrived and hands it back, so a round is two steps, and only one buffer's lines cross between the
// cores. If both arrays are read where they are, only folded windows change hands.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Reduction final : public Collective {
 public:
  using Collective::Collective;

  static bool prefers_two_shot(Team& team, Kind kind, i64 bytes);

 private:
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

  i64 prepare() override;
  i64 count_steps() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  int cut();
  Slice slice(int owner) const;
  i64 in_window(i64 round, i64 count) const {
    return std::clamp<i64>(count - round * window_, 0, window_);
  }
  // Where in its input staging buffer a sender puts the window for an owner: the next rank's comes
  // first.
  i64 place(int sender, int owner) const {
    return two_shot_ ? (owner - sender - 1 + (owner <= sender) * size_) * window_ * in_size_ : 0;
  }
  int folded_ranks() const;
  bool safe_in_place() const;
  void pack(i64 round, const Slice& part, char* to) const;
  void find_sources(const Slice& own, i64 position);
  void fold_in_blocks(i64 round, char* to, i64 count);
  void finish_pairwise(i64 round);
  void exchange_folded(i64 round);
  Window publish_early(i64 round);
  void collect(i64 round);
  void fold_and_share();

  Fold fold_ = nullptr;
  bool two_shot_ = false, collects_ = false, pairwise_ = false, pairwise_direct_ = false,
       publishes_ = false;
  i64 count_ = 0, longest_ = 0, window_ = 0, in_size_ = 0, out_size_ = 0;
  i64 published_round_ = -1;
  Store store_ = Store::cached;
};

}  // namespace rankmesh
