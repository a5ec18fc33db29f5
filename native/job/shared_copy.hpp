// One copy between two processes, on which both work: it lives in shared memory.
//
// The array is cut into "blocks". The receiver claims them from the front and reads them. The
// sender, as far as it has time, claims them from the back and writes them. A receiver may give up
// at any moment, and its memory is then the program's again. So `close` makes sure that no write
// can land after it, and does not wait for a sender that has been suspended.
#pragma once

#include "job/peer_memory.hpp"

namespace rankmesh {

class alignas(kLine) SharedCopy {
 public:
  struct Range {
    i64 offset = 0, bytes = 0;
  };

  // The receiver's side. `open` is false while an earlier copy has not ended.
  bool open(u64 id, char* to, i64 bytes);
  Range claim_front();  // Empty if no block is left.
  bool is_complete() const;
  void close();

  // The sender's side. Returns the bytes written: 0 if no block is left, and -1 after a failure.
  i64 write_back(u64 id, const char* from, PeerMemory& memory, int receiver);

  // Grows while the receiver copies, even alone, so that the sender's wait does not time out.
  std::atomic<u64> fetches;

 private:
  struct Claims {
    u64 front : 21, back : 21;  // The blocks from `front` and before `back` are unclaimed.
    u64 is_writing : 1, is_open : 1;
    u64 copies : 20;  // Tells a sender that was slow to claim that this is another copy.
  };
  template <class Change>
  Claims update(Change change);

  std::atomic<Claims> claims_;
  std::atomic<u64> id_;
  std::atomic<i64> to_, bytes_;
  std::atomic<int> writer_;  // Its thread's id.
  // The kernel reads the write's target from here, so the receiver can empty it until then.
  sys::RemoteRange target_;
};

}  // namespace rankmesh
