// A collective in which each rank lists its own sends and receives, under MPI's loose rules.
//
// Each of those is an "end" of an edge, and the k-th send from one rank to another meets the k-th
// receive there. A rank's extension lists its ends, with their "balance": the sum of a hash of
// every send, less one of every receive. Only if the ranks' balances do not cancel are the lists
// compared. What a rank sends to others is its "pieces". A few short ones end the extension. Of
// long ones, each step publishes a "window" of every piece, so that all receivers are busy all the
// time.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

class Exchange final : public Collective, Extension {
 public:
  struct End {
    End(int peer, int k, bool is_send) : peer(peer), k(k), is_send(is_send) {}

    int peer, k;
    bool is_send;
    Array array;  // Empty only if it is a pickle. A receive of one takes any length.
    Block block;  // Where that pickle arrives.
  };

  // The sends come first. Neighbours among them that have one array are one piece.
  Exchange(std::shared_ptr<Team> team, std::vector<End> ends)
      : Collective(std::move(team)), ends(std::move(ends)) {}
  static int most_ends(Team& team);  // Of each sort, on one rank.

  struct Load {
    Dtype dtype = Dtype::none;
    i64 bytes = 0;
  };
  struct Discord {
    int sender, receiver;
    Load sent, due;
  };

  std::vector<End> ends;
  std::vector<Discord> discords;  // The first edges whose ends do not fit, if any.

 private:
  struct Head {
    u64 balance;
    i64 staged_bytes;
    u16 sends, receives;
    u32 short_bytes;
  };
  struct Listing {
    u16 peer, k;
    Dtype dtype;
    i64 bytes;
  };
  struct SendListing : Listing {
    i32 offset, window;  // In the buffer or the extension, where the peer finds each part.
  };
  class Lists;

  i64 prepare() override;
  const Extension* extension() const override { return this; }
  std::span<const i64> words() const override { return extension_; }
  void add_to_summary(Summary& summary) const override;
  void explain_extension() override { discords = find_discords(); }
  i64 count_steps() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  Lists lists_of(int rank) const;
  bool starts_piece(int index) const;
  i64 alignment_slack() const;
  i64 steps_for(i64 staged_bytes) const;
  std::vector<Discord> find_discords() const;

  // For each receive, where its data is.
  struct Origin {
    const char* in_extension;
    const Array* own;
    i64 offset, window;
  };
  std::span<i64> extension_;
  std::span<Origin> origins_;
  int sends_ = 0;
  // Room for both, which spares most calls an allocation.
  i64 few_words_[96];
  Origin few_origins_[8];
  std::vector<i64> many_words_;
  std::vector<Origin> many_origins_;
};

}  // namespace rankmesh
