#include "collectives/algorithms/reduction.hpp"

#include "job/process.hpp"

namespace rankmesh {

void Reduction::set_up(const View& own) {
  const Array& x = call.x;
  fold_ = kernels.find_fold(x.dtype, call.op);
  in_size_ = x.itemsize;
  out_size_ = kItemsize[int(folded_dtype(x.dtype, call.op))];
  count_ = x.count();
  is_in_place_ = may_overlap(x, out);
  if (is_in_place_ && !(in_size_ == out_size_ && own == View(out)) && !detach_input()) {
    throw std::bad_alloc();
  }
  if (out && !is_in_place_) store_ = choose_store(out.bytes());
}

void Reduction::offer_input(bool is_needed, bool may_stay) {
  if (is_needed && may_stay && !team().span() && call.x.is_outermost(call.axis)) {
    source_ = team().process().pool().offer(View(call.x), count_ * in_size_);
  }
  publishes_ = is_needed && !source_;
}

void Reduction::locate_sources(int ranks) {
  if (ranks > 0) first_step_.load_all();
  for (int rank = 0; rank < ranks; ++rank) queue_.shares[rank].direct = locate_in_pool(rank);
}

i64 SharedResult::offset_for(const Call& call, int rank, int size) {
  const Array& x = call.x;
  if (is_scan(call.kind)) return (rank - (call.kind == Kind::exclusive_scan)) * x.bytes();
  if (call.kind != Kind::reduce_scatter || x.count() == 0) return 0;
  return call.bound(rank, size) * (x.count() / x.shape[call.axis]) *
         kItemsize[int(folded_dtype(x.dtype, call.op))];
}

void SharedResult::consume(i64) {
  if (!out || out.bytes() == 0) return;
  View(out).write(0, out.bytes(), staging_.shared_result() + offset_for(call, rank_, size_));
}

}  // namespace rankmesh
