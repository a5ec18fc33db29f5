// A one-way queue of frames between two processes, with one writer and one reader.
//
// Each frame takes a "cell", whose sequence flag says that it is ready. A small body sits in the
// cell; a larger one in a ring of bytes, at a position that both ends work out alike. Because a
// channel has a single writer, a process that dies in mid-frame holds up nobody else's messages.
#pragma once

#include <algorithm>
#include <optional>

#include "messages/frame.hpp"

namespace rankmesh {

class Channel {
 public:
  static constexpr i64 kLeastRing = 64 * kKiB;
  static constexpr i64 kLargestTiny = 8 * kLine;  // Its lines are best moved all at once.

  SharedCopy& shared_copy() const { return head_.shared_copy; }
  sys::Run region() const { return {offset_, round_up(region_bytes(ring_bytes_), kLargestPage)}; }
  // Its other end has died. Afterwards only `claim_next` may be called.
  void discard(const Segment& segment);

 protected:
  struct Head {
    i64 older_channel;
    i64 ring_bytes;
    int writer;
    std::atomic<bool> is_suspended;  // The reader has stopped polling it.
    SharedCopy shared_copy;
    alignas(128) std::atomic<i64> cells_read, bytes_read;
  };
  struct alignas(128) Cell {
    std::atomic<u32> sequence_flag;
    u32 type : 8, bytes : 24;
    char body[120];
  };

  Channel(Segment& segment, i64 offset, i64 ring_bytes);
  static i64 region_bytes(i64 ring_bytes);

  Cell& cell() const { return cells_[cells_done_ & (cell_count_ - 1)]; }
  // The position of a body in the ring, which skips the ring's end rather than wrap around it.
  i64 place(i64 bytes) const {
    const i64 left = ring_bytes_ - (bytes_done_ & (ring_bytes_ - 1));
    return bytes <= left ? bytes_done_ : bytes_done_ + left;
  }
  char* body(i64 bytes) const {
    return bytes <= i64(sizeof(Cell::body)) ? cell().body
                                            : ring_ + (place(bytes) & (ring_bytes_ - 1));
  }
  i64 end_after(i64 bytes) const {
    return bytes <= i64(sizeof(Cell::body)) ? bytes_done_ : place(bytes) + round_up(bytes, kLine);
  }

  // What the next body has outside the cell's first line.
  char* tail(i64 bytes) const {
    return bytes <= i64(sizeof(Cell::body)) ? reinterpret_cast<char*>(&cell()) + kLine
                                            : body(bytes);
  }
  static i64 tail_bytes(i64 bytes) {
    return bytes <= i64(sizeof(Cell::body)) ? bytes + i64(offsetof(Cell, body)) - kLine : bytes;
  }

  const i64 offset_, ring_bytes_, cell_count_;
  sys::Mapping mapping_;
  Head& head_;
  Cell* const cells_;
  char* const ring_;
  i64 cells_done_ = 0, bytes_done_ = 0;
};

class ChannelWriter final : public Channel, public FrameWriter {
 public:
  ChannelWriter(Segment& segment, int writer, int reader);

  i64 capacity() const override { return ring_bytes_; }
  char* reserve(i64 bytes) override;
  void commit(FrameType type, i64 bytes) override;
  void wake_reader() override;
  bool takes(i64 frames, i64 bytes, i64 largest) override;
  bool is_reader_full() const override { return reader_.mailbox_full.load(); }
  // Several frames per message and per ring keep both ends copying at once.
  i64 part_bytes(i64 payload) const override {
    return std::max(16 * kKiB, round_up(payload / 16, kLine));
  }
  // Most of a write's time goes on winning its lines back from the reader's cache. So a writer
  // that is waiting anyway claims the ring's next `bytes`, a few lines a call. False once it has.
  bool claim_ahead(i64 bytes);
  // For a tiny message, the best moment is just before: it claims the next cell, and as much of the
  // ring as the last frame took. Any thread may call it.
  void claim_next() const {
    sys::claim_line(next_cell_.load(std::memory_order_relaxed));
    char* const next = next_body_.load(std::memory_order_relaxed);
    for (i64 at = 0; at < next_bytes_.load(std::memory_order_relaxed); at += kLine)
      sys::claim_line(next + at);
  }

 private:
  bool has_room(i64 cells, i64 end);

  ProcessSlot& reader_;
  i64 cells_read_ = 0, bytes_read_ = 0;  // As last seen; the reader's line is fetched rarely.
  i64 claimed_ = 0;
  std::atomic<char*> next_cell_ = nullptr, next_body_ = nullptr;
  std::atomic<i64> next_bytes_ = 0;
};

class ChannelReader : public Channel {
 public:
  ChannelReader(Segment& segment, i64 offset);

  int writer() const { return head_.writer; }
  i64 older_channel() const { return head_.older_channel; }
  void set_older_channel(i64 offset) { head_.older_channel = offset; }
  i64 capacity() const { return cell_count_; }

  std::optional<Frame> peek() const {
    const Cell& next = cell();
    if (next.sequence_flag.load(std::memory_order_acquire) != u32(cells_done_ + 1))
      return std::nullopt;
    // Otherwise each line would be asked for only once the one before has been read.
    sys::fetch_ahead(tail(next.bytes), std::min(tail_bytes(next.bytes), kLargestTiny));
    return Frame{FrameType(next.type), body(next.bytes), next.bytes};
  }
  void pop(const Frame& frame);

  // A reader with many channels polls only those in use. The next frame in a suspended one sets the
  // writer's bit in `ProcessSlot::resumed_writers`. False if there is a frame already.
  bool suspend();
  int empty_passes = 0;
};

}  // namespace rankmesh
