// broadcast, gather, all_gather, scatter and all_to_all.
//
// A sender publishes a "stream", a chunk per step, and each receiver copies out its own "piece". An
// uncut array is one piece that every receiver takes. A cut array's stream is its pieces, starting
// with piece -rank: at any moment two ranks then serve each other, which spreads the load, and lets
// an even all_to_all work in place. A rank's piece for itself is a gap in its stream, during which
// it copies that piece straight to `out`. Between two ranks a long stream has no gap: the two
// pieces are interleaved, so that reading memory overlaps with reading the other core's cache.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Move final : public Collective {
 public:
  using Collective::Collective;

 private:
  i64 prepare() override;
  i64 count_steps() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  i64 chunk_for(i64 stream_bytes) const;
  bool uses_spare(i64 step) const { return step > 0 && step < spare_until_; }
  int first_piece(int sender) const { return (size_ - sender) % size_; }
  View piece_for(int receiver) const;
  View destination(const Share& share) const;
  void stop_receiving();
  bool safe_in_place() const;
  bool interleaves(i64 stream_bytes) const {
    return size_ == 2 && call.kind == Kind::all_to_all && stream_bytes > chunk_for(stream_bytes);
  }
  bool can_fuse() const;
  bool fused_step(i64 step);

  bool publishes_ = false, receives_ = false, fuses_ = false;
  i64 stream_bytes_ = 0, spare_until_ = 0, published_step_ = -1;
  Store store_ = Store::cached;
};

}  // namespace rankmesh
