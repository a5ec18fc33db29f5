#include "job/pool.hpp"

namespace rankmesh {
namespace {

// Below this, a copy costs less than the extra round trip that ends a direct read.
constexpr i64 kLeastDirectBytes = 32 * kKiB;
// Moving to huge pages costs several copies, so it waits to see that an array is reused.
constexpr i64 kUsesWorthAMove = 3;

i64 padded(i64 bytes) { return round_up(std::max<i64>(bytes, 1), kLine); }

}  // namespace

char* Pool::allocate(i64 bytes) {
  bytes = padded(bytes);
  std::lock_guard lock(lock_);
  const auto gap = std::ranges::find_if(gaps_, [&](auto& each) { return each.second >= bytes; });
  if (gap == gaps_.end()) return nullptr;
  if (!base_) {
    Seat& seat = segment_.seat(seat_);
    seat.pool_offset = round_up(segment_.allocate(bytes_ + kHugePage), kHugePage);
    seat.pool_bytes = bytes_;
    base_ = (mappings_[seat_] = segment_.map(seat.pool_offset, bytes_)).data();
  }
  const auto [offset, length] = *gap;
  gaps_.erase(gap);
  if (length > bytes) gaps_[offset + bytes] = length - bytes;
  return base_ + offset;
}

void Pool::release(char* data, i64 bytes) {
  std::lock_guard lock(lock_);
  const auto join_next = [&](auto gap) {
    const auto next = std::next(gap);
    if (next == gaps_.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps_.erase(next);
  };
  const auto gap = gaps_.emplace(data - base_, padded(bytes)).first;
  join_next(gap);
  if (gap != gaps_.begin()) join_next(std::prev(gap));
}

i64 Pool::unused_bytes() {
  std::lock_guard lock(lock_);
  i64 total = 0;
  for (const auto& [offset, length] : gaps_) total += length;
  return total;
}

i64 Pool::offer(const View& view, i64 bytes) {
  if (bytes < kLeastDirectBytes) return kOutside;
  note_use(view, bytes);
  return zero_copy_ ? offset_of(view) : kOutside;
}

void Pool::note_use(const View& view, i64 bytes) {
  const i64 offset = bytes < kHugePage ? kOutside : offset_of(view);
  if (offset == kOutside) return;
  std::lock_guard lock(lock_);
  for (i64 at = round_up(offset, kHugePage); at + kHugePage <= offset + bytes; at += kHugePage) {
    if (++uses_[at] == kUsesWorthAMove) sys::move_to_huge_page(base_ + at);
  }
}

i64 Pool::offset_of(const View& view) const {
  if (!view.contiguous()) return kOutside;
  const auto base = reinterpret_cast<std::uintptr_t>(base_.load());
  const u64 offset = reinterpret_cast<std::uintptr_t>(view.data()) - base;
  return base && offset < u64(bytes_) ? i64(offset) : kOutside;
}

const char* Pool::locate(int seat, i64 offset) {
  std::lock_guard lock(lock_);
  sys::Mapping& mapping = mappings_[seat];
  if (!mapping.data()) {
    mapping = segment_.map(segment_.seat(seat).pool_offset, segment_.seat(seat).pool_bytes);
  }
  return mapping.data() + offset;
}

}  // namespace rankmesh
