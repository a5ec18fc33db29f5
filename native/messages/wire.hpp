// The bodies of the frames that carry messages.
//
// A small message is one `short_message` frame. A large one is first an `offer`; once the receiver
// answers `accept`, `data` frames follow, and until the last of them the sender may `withdraw` it.
// So a message that the receiver has no room for never blocks the ones behind it. One of middling
// size is "eager" if the channel has room for all of it: its data then follows its offer at once,
// so it is never withdrawn, and a receiver that is full takes at most one channel's worth more.
#pragma once

#include "arrays/array.hpp"
#include "job/peer_memory.hpp"

namespace rankmesh {

constexpr i64 kLargestShort = 32 * kKiB;  // Of the payload of a `short_message` frame.
constexpr int kAnyRank = -1;
constexpr i64 kAnyTag = -1;
// Bits of a send's or a receive's subcontext, which `Subcontext` in contract.py explains.
constexpr u8 kCollective = 1, kLoose = 2, kSynchronous = 4;

// Starts a `short_message` frame and an `offer`. The array's description follows, then the payload
// or an Offer.
struct Envelope {
  u64 context_id;
  i64 tag;
  u16 source, dest;
  u8 subcontext;     // Keeps the user's messages apart from those of generic collectives.
  bool synchronous;  // Only a receive may accept it.
};

struct Offer {
  u64 id;
  Source source;  // Where the receiver may fetch the payload itself.
  bool eager;
};

// An `accept`, a `withdraw`, or `help`, which asks the sender to join the channel's SharedCopy.
struct Notice {
  u64 id;
  // Of an `accept`: what the receiver has copied itself. If that is all, it needs only an empty
  // `data` frame, as proof that the sender had not withdrawn the message meanwhile.
  i64 fetched = 0;
};

struct alignas(kLine) DataHead {
  u64 id;
};

}  // namespace rankmesh
