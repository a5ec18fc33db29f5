#include "job/pool.hpp"

namespace rankmesh {
namespace {

// Below this, a copy costs less than the extra round trip that ends a direct read.
constexpr i64 kLeastDirectBytes = 32 * kKiB;
// Moving to huge pages costs several copies, so it waits to see that an array is reused.
constexpr i64 kUsesWorthAMove = 3;

i64 padded(i64 bytes) { return round_up(std::max<i64>(bytes, 1), kLine); }

}  // namespace

// Any page that is read after the owner's death comes back, so the last use discards them again.
Pool::SharedMapping Pool::map(int slot) const {
  const ProcessSlot& owner = segment_.slot(slot);
  segment_.record_use(slot_, slot, &PeerRegions::pool, owner.pool_region());
  const auto unmap = [&segment = segment_, &owner](sys::Mapping* mapping) {
    delete mapping;
    if (owner.is_reclaimed) segment.discard(owner.pool_region());
  };
  return {new sys::Mapping(segment_.map(owner.pool_offset, owner.pool_bytes,
                                        "a rank's shared pool; lower the setting pool_bytes",
                                        kHugePage)),
          unmap};
}

void Pool::reshape(Gaps::iterator gap, i64 offset, i64 length) {
  auto sized = by_length_.extract({gap->second, gap->first});
  sized.value() = {length, offset};
  by_length_.insert(std::move(sized));
  auto placed = gaps_.extract(gap);
  placed.key() = offset;
  placed.mapped() = length;
  gaps_.insert(std::move(placed));
}

void Pool::erase(Gaps::iterator gap) {
  by_length_.erase({gap->second, gap->first});
  gaps_.erase(gap);
}

// Takes the smallest gap that is large enough.
char* Pool::allocate(i64 bytes) {
  bytes = padded(bytes);
  std::lock_guard lock(lock_);
  const auto best = by_length_.lower_bound({bytes, 0});
  if (best == by_length_.end()) return nullptr;
  if (!base_) {
    ProcessSlot& slot = segment_.slot(slot_);
    slot.pool_offset = round_up(segment_.allocate(bytes_ + 2 * kHugePage), kHugePage);
    slot.pool_bytes = bytes_;
    base_ = (mappings_[slot_] = map(slot_))->data();
  }
  const auto [length, offset] = *best;
  const auto gap = gaps_.find(offset);
  length > bytes ? reshape(gap, offset + bytes, length - bytes) : erase(gap);
  unused_ -= bytes;
  return base_ + offset;
}

void Pool::release(char* data, i64 bytes) {
  const i64 start = data - base_, end = start + padded(bytes);
  std::lock_guard lock(lock_);
  unused_ += end - start;
  const auto next = gaps_.lower_bound(start);
  const auto previous = next == gaps_.begin() ? gaps_.end() : std::prev(next);
  const bool joins_next = next != gaps_.end() && next->first == end;
  const i64 joined_end = joins_next ? end + next->second : end;
  if (previous != gaps_.end() && previous->first + previous->second == start) {
    if (joins_next) erase(next);
    reshape(previous, previous->first, joined_end - previous->first);
  } else if (joins_next) {
    reshape(next, start, joined_end - start);
  } else {
    gaps_.emplace(start, end - start);
    by_length_.emplace(end - start, start);
  }
}

i64 Pool::unused_bytes() {
  std::lock_guard lock(lock_);
  return unused_;
}

Source Pool::find(const View& view, i64 bytes) const {
  return bytes >= kLeastDirectBytes && zero_copy_ ? Source(offset_of(view)) : Source();
}

Source Pool::offer(const View& view, i64 bytes) {
  note_use(view, bytes);
  return find(view, bytes);
}

void Pool::note_use(const View& view, i64 bytes) {
  const i64 offset = bytes < kHugePage ? kOutside : offset_of(view);
  if (offset == kOutside) return;
  std::unique_lock lock(lock_);
  for (i64 at = round_up(offset, kHugePage); at + kHugePage <= offset + bytes; at += kHugePage) {
    if (++uses_[at] != kUsesWorthAMove) continue;
    lock.unlock();  // Other threads need it to read from any pool.
    sys::move_to_huge_page(base_ + at);
    lock.lock();
  }
}

i64 Pool::offset_of(const View& view) const {
  if (!view.contiguous()) return kOutside;
  const auto base = reinterpret_cast<std::uintptr_t>(base_.load());
  const u64 offset = reinterpret_cast<std::uintptr_t>(view.data()) - base;
  return base && offset < u64(bytes_) ? i64(offset) : kOutside;
}

Pool::SharedMapping Pool::mapping_of(int slot) {
  std::lock_guard lock(lock_);
  if (segment_.slot(slot).is_reclaimed) return map(slot);  // `forget` may have been called.
  SharedMapping& mapping = mappings_[slot];
  if (!mapping) mapping = map(slot);
  return mapping;
}

void Pool::forget(int slot) {
  std::lock_guard lock(lock_);
  mappings_.erase(slot);
}

}  // namespace rankmesh
