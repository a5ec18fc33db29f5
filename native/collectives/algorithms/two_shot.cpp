#include "collectives/algorithms/two_shot.hpp"

namespace rankmesh {

i64 TwoShot::prepare() {
  set_up(View(call.x));
  offer_input(size_ > 1, true);
  // Whole cache lines, so that no two ranks write to one.
  const i64 line = kLine / out_size_, most_lines = staging_.chunk() / kLine / size_;
  const i64 lines = std::max<i64>(divide_up(count_, line * size_), 1);
  rounds_ = divide_up(lines, most_lines);
  window_ = divide_up(lines, rounds_) * line;
  return publishes_ ? windows(0, 0, size_).count * in_size_ : 0;
}

i64 TwoShot::count_steps() {
  locate_sources(windows(0, rank_, rank_ + 1).count > 0 ? size_ : 0);
  return rounds_ + 1;
}

void TwoShot::publish(i64 round, char* to) {
  const View x(call.x);
  const auto pack = [&](int first_owner, int beyond, char* place) {
    const auto [first, count] = windows(round, first_owner, beyond);
    if (count > 0) x.read(first * in_size_, count * in_size_, place);
  };
  if (!x.contiguous()) pack(rank_, rank_ + 1, staging_.scratch());
  if (!publishes_) return;
  pack(0, rank_, to);
  pack(rank_ + 1, size_, to + (rank_ + 1) * window_ * in_size_);
}

void TwoShot::consume(i64 round) {
  if (const auto [first, count] = windows(round, rank_, rank_ + 1); count > 0) {
    const char** const sources = first_step_.sources.data();
    for (int rank = 0; rank < size_; ++rank) {
      sources[rank] = source_of(rank, first, rank_ * window_ * in_size_);
    }
    const View x(call.x);
    sources[rank_] = x.contiguous() ? x.data() + first * in_size_ : staging_.scratch();
    fold_(staging_.next_results() + rank_ * window_ * out_size_, sources, size_, 0, count);
  }
  if (round == 0 || !out) return;
  if (const auto [first, count] = windows(round - 1, 0, size_); count > 0) {
    View(out).write(first * out_size_, count * out_size_, staging_.results(), store_);
  }
}

}  // namespace rankmesh
