// Frames carry messages from one process to another, in order: through a channel in shared memory,
// or through the link to other hosts.
#pragma once

#include "job/shared_copy.hpp"

namespace rankmesh {

// wire.hpp explains those of messages, and network/link.hpp the rest.
enum class FrameType : u8 {
  short_message,
  offer,
  accept,
  data,
  withdraw,
  help,
  credit,
  rows,
  control,
  last,
};

struct Frame {
  FrameType type;
  const char* body;
  i64 bytes;
};

// The other process, and the way to it: its slot, or the complement of that if it is remote.
enum class Route : int {};
constexpr Route route_to(int slot, bool is_remote) { return Route(is_remote ? ~slot : slot); }
constexpr bool is_remote(Route route) { return int(route) < 0; }
constexpr int slot_of(Route route) { return is_remote(route) ? ~int(route) : int(route); }

class FrameWriter {
 public:
  virtual ~FrameWriter() = default;

  virtual i64 capacity() const = 0;  // The bytes that may be on their way.
  // Room for a body of at most half the capacity, or null while the reader is too far behind.
  virtual char* reserve(i64 bytes) = 0;
  virtual void commit(FrameType type, i64 bytes) = 0;
  virtual void wake_reader() {}  // After the last commit of a run.
  // Whether so many bodies, of `bytes` in all and at most `largest` each, could be written now.
  virtual bool takes(i64 frames, i64 bytes, i64 largest) = 0;
  virtual bool is_reader_full() const = 0;        // Of messages that it has not asked for.
  virtual i64 part_bytes(i64 payload) const = 0;  // The best size for its `data` frames.
};

}  // namespace rankmesh
