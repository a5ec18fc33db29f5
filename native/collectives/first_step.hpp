// The first step of a collective, in which the ranks' records are compared.
//
// A few ranks each read all records. In a tree, the last rank to arrive does it for all, and leaves
// a "summary". If the records' hashes are equal, even that rank need read none of them.
#pragma once

#include "collectives/agreement.hpp"
#include "collectives/staging.hpp"
#include "network/span.hpp"

namespace rankmesh {

// What a rank needs to know of all the others' calls.
struct Summary {
  // The longest of the arrays that are sent through the buffers, and of those that are not.
  i64 longest_staged = 0, longest_direct = 0;
  bool agreed = false;
  bool is_uniform = false;  // The tree has found the records equal.
  bool any_direct = false, any_remote = false;
  bool has_result = false;  // In `Staging::shared_result`.
  // Checking what every rank is due would take one rank a time of n squared. So each checks its
  // own with `check_join`, and they arrive once more.
  bool leaves_joins = false;
};
static_assert(sizeof(Summary) <= Staging::kSummaryBytes);

// For a collective whose record does not say it all, and is followed by more in the header.
class Extension {
 public:
  virtual std::span<const i64> words() const = 0;
  virtual void add_to_summary(Summary& summary) const = 0;  // All records are loaded, and agree.

 protected:
  ~Extension() = default;
};

class FirstStep {
 public:
  FirstStep(Team& team, Staging& staging);
  void open();

  // Says where this rank has its own record, which it must not read back from a polled header.
  void resume(const i64* record) { own_ = record; }
  // The header has been written.
  void arrive(const i64* record, Algorithm algorithm, Staging::Extent extent,
              const Extension* extension = nullptr, const Span::HostFold* fold = nullptr) {
    own_ = record;
    has_all_ = false;
    staging_.expect_header(extent.header_bytes);
    if (span_) return span_->arrive(team_, extent, fold);
    staging_.uses_tree() ? arrive_in_tree(algorithm, extension) : staging_.arrive();
  }

  // The rest is for when all have arrived, and until this rank begins another step.
  Summary summary(const Extension* extension = nullptr) {
    if (!staging_.uses_tree()) return compare(extension, false);
    return read_as<Summary>(staging_.summary());
  }
  // Only those that have been loaded hold anything.
  Records records() const { return records_; }
  const Record& load(int rank) {
    return records_[rank] = Record(rank == rank_ ? own_ : staging_.header(rank), size_);
  }
  Records load_all();
  // Loads what this rank's result is made from, in a collective that only moves data.
  Records load_senders(const Call& call);
  const char* published_by(int rank) const {
    return records_[rank].has(Record::kPayload) ? records_[rank].payload() : staging_.input(rank);
  }

  std::vector<const char*> sources;  // Room for a fold's.

 private:
  void arrive_in_tree(Algorithm algorithm, const Extension* extension);
  Summary compare(const Extension* extension, bool may_leave_joins);
  void share_result(const Record& own);

  Team& team_;
  Span* const span_;
  Staging& staging_;
  const int rank_, size_;
  const bool is_oversubscribed_;
  bool has_all_ = false;
  const i64* own_ = nullptr;
  std::vector<Record> records_;
};

}  // namespace rankmesh
