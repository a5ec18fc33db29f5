#include "messages/channel.hpp"

#include <algorithm>
#include <bit>

namespace rankmesh {
namespace {

constexpr i64 kRingBytesPerCell = kKiB;
constexpr char kPurpose[] = "the messages between two ranks";

// Any pair of processes may come to have a channel, so in a large job each is smaller.
i64 choose_ring(int processes) {
  const i64 share = i64(std::bit_floor(u64(8 * kMiB / std::max(processes, 1))));
  return std::clamp(share, Channel::kLeastRing, 512 * kKiB);
}

}  // namespace

i64 Channel::region_bytes(i64 ring_bytes) {
  return sizeof(Head) + ring_bytes / kRingBytesPerCell * sizeof(Cell) + ring_bytes;
}

// An offset of zero makes a new channel.
Channel::Channel(Segment& segment, i64 offset, i64 ring_bytes)
    : offset_(offset ? offset : segment.allocate(region_bytes(ring_bytes))),
      ring_bytes_(ring_bytes),
      cell_count_(ring_bytes / kRingBytesPerCell),
      mapping_(segment.map(offset_, region_bytes(ring_bytes), kPurpose)),
      head_(*reinterpret_cast<Head*>(mapping_.data())),
      cells_(reinterpret_cast<Cell*>(&head_ + 1)),
      ring_(reinterpret_cast<char*>(cells_ + cell_count_)) {}

void Channel::discard(const Segment& segment) {
  segment.discard(region());  // First, since no list may lead to it if this process dies now.
  mapping_ = {};
}

ChannelWriter::ChannelWriter(Segment& segment, int writer, int reader)
    : Channel(segment, 0, choose_ring(segment.present())), reader_(segment.slot(reader)) {
  segment.record_use(writer, reader, &PeerRegions::channel, region());
  head_.writer = writer;
  head_.ring_bytes = ring_bytes_;
  std::atomic<i64>& newest = reader_.newest_channel;
  i64 older = newest.load();
  do {
    head_.older_channel = older;
  } while (!newest.compare_exchange_weak(older, offset_));
}

bool ChannelWriter::has_room(i64 cells, i64 end) {
  const auto as_last_seen = [&] {
    return cells_done_ + cells - cells_read_ <= cell_count_ && end - bytes_read_ <= ring_bytes_;
  };
  if (as_last_seen()) return true;
  cells_read_ = head_.cells_read.load(std::memory_order_acquire);
  bytes_read_ = head_.bytes_read.load(std::memory_order_acquire);
  return as_last_seen();
}

char* ChannelWriter::reserve(i64 bytes) {
  return has_room(1, end_after(bytes)) ? body(bytes) : nullptr;
}

// Each body is padded to a line, and one may skip the ring's end.
bool ChannelWriter::takes(i64 frames, i64 bytes, i64 largest) {
  return has_room(frames, bytes_done_ + bytes + frames * kLine + largest);
}

bool ChannelWriter::claim_ahead(i64 bytes) {
  constexpr i64 kBytesPerCall = 16 * kLine;
  claimed_ = std::max(claimed_, bytes_done_);
  const i64 end = std::min(claimed_ + kBytesPerCall, bytes_done_ + bytes);
  if (claimed_ >= end || !has_room(0, end)) return false;
  for (; claimed_ < end; claimed_ += kLine) sys::claim_line(ring_ + (claimed_ & (ring_bytes_ - 1)));
  return true;
}

void ChannelWriter::commit(FrameType type, i64 bytes) {
  Cell& filled = cell();
  filled.type = u8(type);
  filled.bytes = u32(bytes);
  bytes_done_ = end_after(bytes);
  filled.sequence_flag.store(u32(++cells_done_), std::memory_order_release);
  const i64 like = bytes <= kLargestTiny ? bytes : 0;
  next_cell_.store(reinterpret_cast<char*>(&cell()), std::memory_order_relaxed);
  next_body_.store(tail(like), std::memory_order_relaxed);
  next_bytes_.store(tail_bytes(like), std::memory_order_relaxed);
}

void ChannelWriter::wake_reader() {
  sys::full_fence();
  if (head_.is_suspended.load() && head_.is_suspended.exchange(false)) {
    reader_.resumed_writers |= u64{1} << head_.writer % 64;
  }
  if (reader_.asleep.load()) reader_.wake();
}

bool ChannelReader::suspend() {
  head_.is_suspended = true;
  sys::full_fence();
  return !peek();
}

ChannelReader::ChannelReader(Segment& segment, i64 offset)
    : Channel(
          segment, offset,
          reinterpret_cast<Head*>(segment.map(offset, sizeof(Head), kPurpose).data())->ring_bytes) {
}

void ChannelReader::pop(const Frame& frame) {
  bytes_done_ = end_after(frame.bytes);
  head_.bytes_read.store(bytes_done_, std::memory_order_release);
  head_.cells_read.store(++cells_done_, std::memory_order_release);
}

}  // namespace rankmesh
