// Arrays that live in shared memory, so that peers can read them where they are.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "arrays/view.hpp"
#include "job/peer_memory.hpp"

namespace rankmesh {

class Pool {
 public:
  Pool(Segment& segment, int slot, i64 bytes, bool zero_copy)
      : segment_(segment), slot_(slot), bytes_(bytes), zero_copy_(zero_copy) {}

  char* allocate(i64 bytes);  // Null if no gap is large enough.
  void release(char* data, i64 bytes);
  i64 unused_bytes();

  // Where peers find the view, unless it is to be copied to them.
  Source find(const View& view, i64 bytes) const;
  Source offer(const View& view, i64 bytes);  // The same, and it counts as a use.
  // Of an array that a call reads or writes whole. Memory that is used often gets huge pages.
  void note_use(const View& view, i64 bytes);

  using SharedMapping = std::shared_ptr<sys::Mapping>;
  SharedMapping mapping_of(int slot);
  void forget(int slot);  // Of a process that has died.

 private:
  static constexpr i64 kOutside = -1;
  using Gaps = std::map<i64, i64>;  // Offset to length.

  i64 offset_of(const View& view) const;
  void reshape(Gaps::iterator gap, i64 offset, i64 length);
  void erase(Gaps::iterator gap);
  SharedMapping map(int slot) const;

  Segment& segment_;
  const int slot_;
  const i64 bytes_;
  const bool zero_copy_;
  std::atomic<char*> base_ = nullptr;
  std::mutex lock_;
  Gaps gaps_{{0, bytes_}};
  std::set<std::pair<i64, i64>> by_length_{{bytes_, 0}};  // The same gaps, as length and offset.
  i64 unused_ = bytes_;
  std::unordered_map<i64, i64> uses_;  // By the offset of a huge page.
  std::unordered_map<int, SharedMapping> mappings_;
};

}  // namespace rankmesh
