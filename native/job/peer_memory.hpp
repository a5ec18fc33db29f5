// Copying to and from another process's ordinary memory, through the kernel.
//
// Containers and security modules often deny this, so every caller has a way to do without.
#pragma once

#include <mutex>
#include <unordered_map>

#include "job/segment.hpp"

namespace rankmesh {

// Where peers may read an array: nowhere, at an offset in its owner's pool, or at its address
// there.
class Source {
 public:
  Source() = default;
  explicit Source(i64 word) : word_(word) {}
  static Source at_address(const char* data) {
    return Source(kRemote | reinterpret_cast<std::intptr_t>(data));
  }

  explicit operator bool() const { return word_ >= 0; }
  bool is_remote() const { return word_ >= kRemote; }
  i64 position() const { return word_ & ~kRemote; }
  i64 word() const { return word_; }

 private:
  static constexpr i64 kRemote = i64{1} << 62;
  i64 word_ = -1;
};

class PeerMemory {
 public:
  PeerMemory(Segment& segment, bool is_enabled) : segment_(segment), is_enabled_(is_enabled) {}

  void announce(int own_slot);  // Before any peer tries this process.
  bool is_enabled() const { return is_enabled_; }
  bool is_reachable(int slot);
  // Both are false if the system refuses, or if the peer or its array is gone.
  bool read(int slot, i64 address, char* to, i64 bytes);
  bool write(int slot, const sys::RemoteRange* to, const char* from, i64 bytes);

 private:
  Segment& segment_;
  const bool is_enabled_;
  u64 token_ = 0;
  std::mutex lock_;
  std::unordered_map<int, bool> is_reachable_;
};

}  // namespace rankmesh
