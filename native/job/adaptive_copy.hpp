// Copies into shared memory that another core is about to read, and that this one only writes.
//
// Between cores that share a cache, ordinary stores are quickest. Between chiplets or sockets each
// line must first be won back from its last reader, and streaming through memory is several times
// quicker. A virtual machine does not say which holds, and its cores move. So the copies are timed,
// and now and then one tries the other kind of store.
#pragma once

#include "arrays/view.hpp"

namespace rankmesh {

class AdaptiveCopy {
 public:
  // `from_memory` says that the source is too large for the cache.
  void copy(const View& from, i64 offset, i64 bytes, char* to, bool from_memory);

 private:
  // Threads may race on these, which at worst spoils one choice.
  struct Costs {
    std::atomic<float> per_byte[2] = {};  // By Store.
    std::atomic<u32> copies = 0;
  };
  Costs costs_[2];
};

}  // namespace rankmesh
