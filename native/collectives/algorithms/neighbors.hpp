// A collective along the edges of a topology.
//
// Each rank has "ports" that it sends from and ports that it receives into, and an edge joins one
// of each. A rank's "extension", which follows its record, gives a digest of every port's dtype and
// shape, so all ranks find an edge that does not fit before any `out` is written. Its "stream" is
// its arrays, each followed by its description. A short stream ends the extension, and a long one
// is published a chunk per step.
#pragma once

#include "collectives/collective.hpp"

namespace rankmesh {

struct Edge {
  int sender, send_port, receiver, receive_port;
};

struct Topology {
  static constexpr int kMaxPorts = 1024;  // Of each sort, on one rank.

  explicit Topology(std::vector<Edge> all) : edges(all), by_receiver(std::move(all)) {
    std::ranges::stable_sort(by_receiver, {}, &Edge::receiver);
  }
  auto edges_into(int rank) const {
    return std::ranges::equal_range(by_receiver, rank, {}, &Edge::receiver);
  }

  std::vector<Edge> edges, by_receiver;
};

class NeighborExchange final : public Collective, Extension {
 public:
  NeighborExchange(std::shared_ptr<Team> team, std::shared_ptr<const Topology> topology)
      : Collective(std::move(team)), topology_(std::move(topology)) {}

  struct Received {
    Received() {}  // Not zeroed: an array is a kilobyte.
    Array out;     // If there was none, the exchange lays it over the block.
    Block block;
  };
  // The caller fills these in. No `out` overlaps an array that is sent.
  std::vector<Array> sends;  // One for each port, or one for all.
  std::vector<Received> receives;

  struct EdgeMismatch {
    Edge edge;
    std::vector<i64> sent, wanted;  // Descriptions; empty if too long to report.
  };
  std::vector<EdgeMismatch> mismatches() const;

 private:
  // Where an array lies in its sender's stream.
  struct Piece {
    u64 digest;
    i64 offset, bytes;
  };
  struct Incoming {
    Edge edge;
    i64 offset, bytes, description_offset;
    const char* in_extension;
  };
  class Ports;

  i64 prepare() override;
  const Extension* extension() const override { return this; }
  std::span<const i64> words() const override { return extension_; }
  void add_to_summary(Summary& summary) const override;
  void explain_extension() override;
  i64 count_steps() override;
  void publish(i64 step, char* to) override;
  void consume(i64 step) override;

  Ports ports_of(int rank) const;
  bool fits(const Edge& edge) const;
  const Array& sent_from(int port) const { return sends[sends.size() == 1 ? 0 : port]; }
  void write_stream(i64 begin, i64 end, char* to) const;
  void add_to_note(const Array& array);

  const std::shared_ptr<const Topology> topology_;
  std::vector<i64> extension_;
  std::vector<Incoming> incoming_;
  std::vector<Edge> mismatches_;
  i64 stream_bytes_ = 0, last_step_ = 0;
};

}  // namespace rankmesh
