// A readers-writer lock in the shared file, which always shows the ranks that hold it.
//
// Each change of holder is one atomic step, so a rank that is killed has either taken it or not.
#pragma once

#include <vector>

#include "job/segment.hpp"

namespace rankmesh {

class alignas(128) RankLock {
 public:
  static constexpr int kNobody = -1;

  bool is_free(bool is_shared, int ranks) {
    return !writer_.load() && (is_shared || !has_readers(ranks));
  }
  // Both sides announce themselves first and look second, so at least one sees the other. If that
  // is so, this is false and the caller must `release`.
  bool confirm(bool is_shared, int ranks) {
    return is_shared ? !writer_.load() : !has_readers(ranks);
  }
  bool claim(int rank, bool is_shared) {
    u32 none = 0;
    return is_shared ? readers_.add(rank), true : writer_.compare_exchange_strong(none, rank + 1);
  }
  void release(int rank, bool is_shared) { is_shared ? readers_.remove(rank) : writer_.store(0); }

  // The last rank that left while it held the lock, whose hold has been taken away.
  int deserter() const { return int(deserter_.load()) - 1; }
  void take_from(int rank) {
    u32 held = deserter_ = rank + 1;
    writer_.compare_exchange_strong(held, 0);
    readers_.remove(rank);
  }

  // The ranks that keep one from taking it.
  std::vector<int> holders(bool is_shared, int ranks) {
    std::vector<int> found;
    const int writer = int(writer_.load()) - 1;
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank == writer || (!is_shared && readers_.has(rank))) found.push_back(rank);
    }
    return found;
  }

  // A rank that has waited long asks the others to let it go first.
  int starved() const { return int(starved_.load(std::memory_order_relaxed)) - 1; }
  bool replace_starved(int before, int after) {
    u32 expected = before + 1;
    return starved() == before && starved_.compare_exchange_strong(expected, after + 1);
  }

 private:
  bool has_readers(int ranks) {
    for (int word = 0; word * 64 < ranks; ++word) {
      if (readers_.word(word).load()) return true;
    }
    return false;
  }

  // One more than the rank, so that zeroed memory is free.
  std::atomic<u32> writer_, starved_, deserter_;
  RankSet readers_;

 public:
  alignas(kLine) RankSet sleepers;
};

}  // namespace rankmesh
