// broadcast, gather, all_gather, scatter and all_to_all.
//
// A sender's array is its "stream", of which each receiver takes its own "piece". An uncut array is
// one piece that every receiver takes. A sender chooses one of two ways for its stream.
//
// "Staged": it publishes a chunk per step. A cut array's stream starts with piece -rank: at any
// moment two ranks then serve each other, which spreads the load, and lets an even all_to_all work
// in place. A rank's piece for itself is a gap in its stream, during which it copies that piece
// straight to `out`.
//
// "Single copy": receivers read their pieces where they are, in the pool or through the kernel. If
// the kernel refuses any rank, the collective starts again, staged.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Move : public Collective {
 public:
  using Collective::Collective;

  // The receiver whose piece comes first in a staged stream.
  static int first_piece(int sender, int size) { return sender == 0 ? 0 : size - sender; }

 protected:
  i64 prepare() override;
  i64 count_steps() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  // Whether the pieces of a staged stream go side by side, and not one after another.
  virtual bool interleaves(i64 /*stream_bytes*/) const { return false; }
  virtual i64 longest_staged() const { return summary_.longest_staged; }

  i64 chunk_for(i64 stream_bytes) const;
  View piece_for(int receiver) const;
  View destination(const Share& share) const;
  void take(int sender, i64 step);

  bool receives_ = false;
  i64 stream_bytes_ = 0, data_steps_ = 0, published_step_ = -1;
  Store store_ = Store::cached;

 private:
  bool uses_spare(i64 step) const { return step > 0 && step < spare_until_; }
  void find_share(int sender, const Record& record);
  bool safe_in_place() const;
  void read_remote(int sender, const View& to, i64 offset, i64 bytes);

  bool publishes_ = false;
  int first_sender_ = 0, senders_ = 0;
  i64 spare_until_ = 0;
};

// A move between two ranks, which keeps both cores and the memory busy at once.
//
// In a long exchange, a step is one "fused" pass: the peer's window and this rank's own go to
// `out`, and the next window takes the place of the peer's. A single copy in one direction is made
// by both ranks together.
class PairwiseMove final : public Move {
 public:
  using Move::Move;

 private:
  i64 count_steps() override;
  void consume(i64 step) override;
  void release_arrays() override;
  bool interleaves(i64 stream_bytes) const override {
    return call.kind == Kind::all_to_all && stream_bytes > chunk_for(stream_bytes);
  }
  i64 longest_staged() const override;

  int sender() const { return call.kind == Kind::gather ? 1 - call.root : call.root; }
  bool can_fuse() const;
  bool fused_step(i64 step);
  void shared_step(i64 step);

  bool fuses_ = false, shares_copy_ = false, has_opened_copy_ = false;
  u64 copy_id_ = 0;
};

}  // namespace rankmesh
