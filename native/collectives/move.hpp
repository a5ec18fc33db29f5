// broadcast, gather, all_gather, scatter and all_to_all.
//
// A sender publishes a "stream", a chunk per step, and each receiver copies out its own "piece". An
// uncut array is one piece that every receiver takes. A cut array's stream is its pieces, starting
// with piece -rank: at any moment two ranks then serve each other, which spreads the load, and lets
// an even all_to_all work in place. A rank's piece for itself is a gap in its stream, during which
// it copies that piece straight to `out`.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Move final : public Collective {
 public:
  using Collective::Collective;

 private:
  i64 prepare() override;
  i64 plan() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  i64 chunk_for(i64 stream_bytes) const;
  bool uses_spare(i64 step) const { return step > 0 && step < spare_until_; }
  int first_piece(int sender) const { return (size_ - sender) % size_; }
  View piece_for(int receiver) const;
  View destination(const Share& share) const;
  bool safe_in_place() const;
  void stream_ahead(i64 step, char* to, const char* from, i64 bytes) const;

  bool publishes_ = false, receives_ = false;
  i64 stream_bytes_ = 0, spare_until_ = 0;
  Store store_ = Store::cached;
};

}  // namespace rankmesh
