// What a team has in addition if some of its members are remote.
//
// The members on each host share staging that has a "row" for every member: its header and input.
// The last of them to arrive at a step sends their rows to the first member of each other host, its
// "relay", which deposits them there. So a small collective runs the same code as on one host, and
// its check and its data cross the network together, once.
//
// That suits one step of small arrays. For anything larger the ranks only compare their records.
// The collective is then "deferred", and Python moves the data.
#pragma once

#include "collectives/staging.hpp"
#include "network/link.hpp"

namespace rankmesh {

class Span : public std::enable_shared_from_this<Span> {
 public:
  // Beyond these, reading every member's row costs more than a collective in Python does.
  static constexpr int kMostMembers = 256, kMostHosts = 16;
  static constexpr u64 kKeyBit = u64{1} << 63;  // No context's id has it.

  // `host_of` numbers the members' hosts from 0, in the order of their first members.
  Span(std::shared_ptr<Link> link, u64 key, std::vector<int> host_of, int rank,
       bool has_collectives, bool is_reproducible);
  void attach(const std::shared_ptr<Team>& team);

  const u64 key;  // Names the communicator on all hosts.
  const bool has_collectives;
  int blocking_calls = 0;  // Those that may yet be deferred. Under the GIL.

  Link& link() const { return *link_; }
  bool is_remote(int rank) const { return host_of_[rank] != own_host_; }
  int place_of(int rank) const { return places_[rank]; }  // Among the members on its host.
  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  const std::vector<int>& neighbors() const { return hosts_[own_host_]; }
  int relay() const { return neighbors()[0]; }

  i64 chunk() const;
  // Of the largest array in a collective that is not deferred. All members find the same.
  i64 most_bytes(const Call& call) const;
  bool folds_by_host(const Call& call) const;
  bool may_defer(const Call& call, const Array& out) const;  // As far as this rank can tell.

  // The header and the input have been written. With a `fold`, the host's inputs travel as one.
  struct HostFold {
    Fold fold;
    i64 count;
  };
  void arrive(Team& team, Staging::Extent extent, const HostFold* fold);
  void deposit(std::string_view rows);
  // In a long wait, tells the other hosts that this rank is not the one that is late.
  void announce_arrival(Team& team);

  // Python says when a remote member has let go, after so many collectives, or has failed.
  void note_departure(int rank, std::optional<i64> issued);
  bool has_left(int rank) const { return issued_by_[rank].load() != kPresent; }
  bool has_failed(int rank) const { return issued_by_[rank].load() == kFailed; }
  bool has_missed(int rank, i64 sequence) const { return issued_by_[rank].load() <= sequence; }

  // The rest tells Python of the team, which it may have let go.
  void note_change() { link_->tell({Link::kOwnSpan, std::to_string(key)}); }
  void note_closing(i64 broken, i64 issued);
  bool is_closed() const { return is_closed_; }
  i64 broken();
  i64 issued();
  void break_with(i64 reason);

 private:
  static constexpr i64 kPresent = INT64_MAX, kFailed = -1;

  struct RowHead {
    i64 rank;
    // With no header, it is an early part of a long input. With no input either, it only says that
    // its rank has arrived.
    Staging::Extent extent;
    i64 input_offset = 0;

    i64 bytes() const {
      return sizeof(RowHead) + round_up(extent.header_bytes, 8) + round_up(extent.input_bytes, 8);
    }
  };

  template <class Visit>
  bool visit_team(Visit visit);
  void send_rows(Team& team, std::span<const int> ranks, bool is_folded);
  void send_to_relays(Team& team, Packet packet, i64 bytes);

  const std::shared_ptr<Link> link_;
  const std::vector<int> host_of_;
  const int own_host_;
  const bool is_reproducible_;
  std::vector<int> places_;
  std::vector<std::vector<int>> hosts_;
  std::vector<std::atomic<i64>> issued_by_;
  std::weak_ptr<Team> team_;
  std::vector<const char*> sources_;
  std::vector<RowHead> heads_;
  u64 lingering_step_ = 0;
  i64 announce_at_ = 0;
  std::atomic<i64> last_broken_ = 0, last_issued_ = 0;
  std::atomic<bool> is_closed_ = false;
};

}  // namespace rankmesh
