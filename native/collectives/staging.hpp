// The shared memory through which one team runs its collectives, and the steps that order them.
//
// Every collective is a series of "steps". In each, a rank fills its own "header" and "buffers",
// "arrives", waits until all ranks have, and reads whatever it needs. Each rank has two sets, used
// in turn: whoever has arrived at step n + 1 has finished reading step n, so once all have, step
// n's set is free for step n + 2. No step needs a closing barrier.
//
// A rank arrives by setting the "flag" in its header. A few ranks with a core each poll one
// another's flags, which is the shortest way. Any others go through a tree, and poll only the
// "release" that the last of them writes. Their flags then only tell who is late.
#pragma once

#include <mutex>

#include "collectives/arrival_tree.hpp"
#include "collectives/record.hpp"
#include "job/shared_copy.hpp"

namespace rankmesh {

class Team;

class Staging {
 public:
  // A header holds the flag and, in a collective's first step, the record. The odd size spreads
  // the flags over the cache's sets.
  static constexpr i64 kHeaderBytes = 48 * kKiB + 128;
  static_assert(8 * (1 + Record::kMaxWords) <= kHeaderBytes);

  // The size of a buffer: the most that a rank publishes in one step.
  static i64 choose_chunk(int size, i64 requested, bool oversubscribed);
  static i64 region_bytes(int size, i64 chunk) { return Layout(size, chunk).end; }
  static bool uses_tree(int size, bool oversubscribed) {
    return size > (oversubscribed ? 2 : ArrivalTree::kMostChildren);
  }

  explicit Staging(Team& team);
  void open();  // Maps the region, the first time. Any thread may call it.

  bool uses_tree() const { return uses_tree_; }
  i64 chunk() const { return chunk_; }
  // What to publish at most if some rank reads all of everyone's. What a process has touched
  // counts as its memory, and must stay small beside its arrays.
  i64 common_chunk() const { return common_chunk_; }

  i64* header(int rank) const { return reinterpret_cast<i64*>(header_start(rank) + 8); }
  // Two ranks exchange buffers instead, each writing where it has just read. Those lines are
  // already in its cache, which about halves the traffic between the cores. So a rank never reads
  // back its own input buffer, and the buffers change hands only after a step that used them.
  char* input(int rank) const { return input(rank, uses_ & 1); }
  char* next_input() const { return input(rank_, ~uses_ & 1); }
  char* scratch() const { return buffer(rank_, 2); }  // No other rank reads it.
  // A chunk for each rank, in one piece. It is written a step ahead of being read.
  char* results() const { return results_ + (step_ & 1) * results_bytes(size_, chunk_); }
  char* next_results() const { return results_ + (~step_ & 1) * results_bytes(size_, chunk_); }
  // Room for `bytes`, in turn from the results. Those are free in a collective that has none, from
  // its second step until before its last.
  char* spare(i64 index, i64 bytes) const {
    return results_ + index % (kSpareChunks * chunk_ / bytes) * bytes;
  }
  // What the last rank to arrive leaves for the others: a few words in the release's own cache
  // line, and then up to a chunk.
  static constexpr i64 kSummaryBytes = 24;
  char* summary() const { return reinterpret_cast<char*>(release_ + 1); }
  char* shared_result() const { return summary() + kSummaryBytes; }
  SharedCopy& shared_copy() const { return control_->shared_copy; }

  // For a team that spans hosts (network/span.hpp), which deposits rows ahead of its own steps.
  struct Extent {
    i32 header_bytes, input_bytes;
  };
  struct RowNotes {
    Extent extent;               // How much its rank has written.
    std::atomic<u64> announced;  // A step at which it has arrived, though its row has not.
  };
  struct Row {
    std::atomic<u64>& flag;
    char *header, *input;
    RowNotes& notes;
  };
  Row row(int rank, u64 step) const;
  std::atomic<u64>& host_arrivals() const { return control_->host_arrivals; }

  // The next header is taken to be as long as the last.
  void expect_header(i64 bytes) { header_bytes_ = std::min(8 + bytes, kMostBytesAhead); }
  void claim_next_header() const {
    char* const next = headers_ + (2 * rank_ + (~step_ & 1)) * kHeaderBytes;
    for (i64 at = 0; at < header_bytes_; at += kLine) sys::claim_line(next + at);
  }

  u64 step() const { return step_; }
  void begin_step() {
    ++step_;
    uses_ += std::exchange(buffers_used_, !swaps_);
  }
  void note_buffers_used() { buffers_used_ = true; }  // Of two ranks, both do or neither.

  // In a tree, the last rank calls `when_last(whether all hashes are equal)` before any goes on.
  // All ranks may arrive more than once in a step.
  template <class WhenLast>
  void arrive(u64 hash, WhenLast when_last) {
    ++arrivals_;
    first_missing_ = 0;
    if (const auto is_uniform = uses_tree_ ? tree_.arrive(hash) : std::nullopt) {
      when_last(*is_uniform);
      release_->store(arrivals_, std::memory_order_release);
      wake_all();
    }
    // Last, so that a rank that is lost or suspended within the tree counts as late.
    flag_of(rank_).store(arrivals_, std::memory_order_release);
  }
  void arrive() {
    arrive(0, [](bool) {});
  }
  bool has_arrived(int rank) const {
    return flag_of(rank).load(std::memory_order_acquire) >= arrivals_;
  }
  bool all_arrived(int spins) {
    if (uses_tree_) return await(*release_, spins);
    return is_relay_ && spins > 0 ? relay_until_all_arrive(spins) : await_flags(spins);
  }
  bool await_flags(int spins) {
    for (; first_missing_ < size_; ++first_missing_) {
      if (first_missing_ == rank_) continue;
      if (!await(flag_of(first_missing_), spins)) return false;
      // Otherwise each line would be asked for only once the one before has been read.
      sys::fetch_ahead(header_start(first_missing_) + kLine, kMostBytesAhead - kLine);
    }
    return true;
  }
  // Each rank calls this on seeing a step complete. The last to arrive is among them, and so
  // nobody needs a fence between setting its flag and polling.
  void wake_sleepers() {
    if (!uses_tree_) wake_all();
  }

  // Any rank may veto the next step, which all see once they have arrived at it.
  void veto_next_step() { control_->vetoes[~step_ & 1] = step_ + 1; }
  bool is_vetoed() const { return control_->vetoes[step_ & 1] == step_; }

 private:
  static constexpr int kOwnBuffers = 3, kSpareChunks = 6;
  static constexpr i64 kMostBytesAhead = 5 * kLine;

  struct Control {
    std::atomic<u64> vetoes[2], host_arrivals;
    SharedCopy shared_copy;
  };
  // Offsets in the region, which starts with the Control.
  struct Layout {
    Layout(int size, i64 chunk);
    i64 nodes, notes, release, headers, buffers, results, end;
  };

  static i64 results_bytes(int size, i64 chunk) { return std::max(size, kSpareChunks / 2) * chunk; }
  bool await(const std::atomic<u64>& word, int& spins) const {
    while (word.load(std::memory_order_acquire) < arrivals_) {
      if (spins-- <= 0) return false;
      sys::relax();
    }
    return true;
  }
  bool relay_until_all_arrive(int spins);
  void wake_all();
  char* header_start(int rank) const { return headers_ + (2 * rank + (step_ & 1)) * kHeaderBytes; }
  std::atomic<u64>& flag_of(int rank) const {
    return *reinterpret_cast<std::atomic<u64>*>(header_start(rank));
  }
  char* input(int rank, int set) const {
    return swaps_ ? buffer(rank ^ set, 0) : buffer(rank, set);
  }
  char* buffer(int rank, int index) const {
    return buffers_ + (kOwnBuffers * rank + index) * chunk_;
  }

  Team& team_;
  const int rank_, size_;
  const i64 chunk_, common_chunk_;
  const bool uses_tree_, swaps_, is_relay_;
  bool buffers_used_ = false;
  int first_missing_ = 0;
  i64 header_bytes_ = kLine;
  u64 step_ = 0, arrivals_ = 0, uses_ = 0;
  char *headers_ = nullptr, *buffers_ = nullptr, *results_ = nullptr;
  std::atomic<u64>* release_ = nullptr;
  Control* control_ = nullptr;
  RowNotes* notes_ = nullptr;
  std::mutex opening_;
  ArrivalTree tree_;
  sys::Mapping mapping_;
};

}  // namespace rankmesh
