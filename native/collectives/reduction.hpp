// all_reduce, reduce, scan and reduce_scatter, each as the fold in rank order.
//
// Arrays pass a "window" at a time, and each window's "turn" is a step.
// "Whole": every rank publishes its window, and whoever wants the result folds them all. That is
// best for small arrays.
// "Sliced": the array is cut into a "slice" per rank. A rank publishes a window of every other
// slice, and folds everyone's window of its own. For reduce_scatter that is the result; otherwise
// it publishes the folded window in the next step, for the others to "collect". "Relay": sliced, on
// two ranks, whose zones change hands. A rank folds the window where it arrived and hands it back,
// so a turn is two steps, and only one zone's lines cross between the cores. "Swap": the same
// for arrays that are both read where they are, so that only folded windows change hands.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Reduction final : public Collective {
 public:
  using Collective::Collective;

  static bool is_worth_slicing(Team& team, Kind kind, i64 bytes);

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
  i64 plan() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  int cut();
  Slice slice(int owner) const;
  i64 in_window(i64 turn, i64 count) const {
    return std::clamp<i64>(count - turn * window_, 0, window_);
  }
  // Where in its input zone a sender puts the window for an owner: the next rank's comes first.
  i64 place(int sender, int owner) const {
    return sliced_ ? (owner - sender - 1 + (owner <= sender) * size_) * window_ * in_size_ : 0;
  }
  int folded_ranks() const;
  bool safe_in_place() const;
  void pack(i64 turn, const Slice& part, char* to) const;
  void find_sources(const Slice& own, i64 position);
  void fold_in_blocks(i64 turn, char* to, i64 count);
  void finish_relay(i64 turn);
  void swap_folded(i64 turn);
  Window publish_early(i64 turn);
  void collect(i64 turn);
  void share_whole();

  Fold fold_ = nullptr;
  bool sliced_ = false, collects_ = false, relays_ = false, swaps_ = false, publishes_ = false;
  i64 count_ = 0, longest_ = 0, window_ = 0, in_size_ = 0, out_size_ = 0;
  i64 published_turn_ = -1;
  Store store_ = Store::cached;
};

}  // namespace rankmesh
