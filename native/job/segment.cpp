#include "job/segment.hpp"

#include <stdexcept>
#include <string>

namespace rankmesh {
namespace {

// Change the last byte with the layout of anything in shared memory.
constexpr u64 kMagic = 0x726b6d6573680004;
constexpr i64 kFileBytes = i64{1} << 62;
constexpr i64 kLargestPage = 64 * kKiB;

}  // namespace

bool Seat::check_gone() {
  auto running = SeatState::running;
  if (state.load() == running && !lifeline.held()) {
    state.compare_exchange_strong(running, SeatState::vanished);
  }
  return gone();
}

void Seat::ring() {
  bell.fetch_add(1);
  sys::futex_wake(bell);
}

Segment::Segment(int seats, int cores) : file_(kFileBytes) {
  control_->magic = kMagic;
  control_->cache_bytes = sys::last_level_cache_bytes();
  control_->streams = !streams_slowly;
  control_->cores = cores;
  control_->allocated = round_up(sizeof(Control), kLargestPage);
  control_->registry_lock.init();
  add_seats(seats);
}

Segment::Segment(int fd) : file_(sys::SharedFile::Adopt{}, fd) {
  if (control_->magic != kMagic) {
    throw std::runtime_error("the job was started by another version of rankmesh");
  }
}

i64 Segment::allocate(i64 bytes) {
  return control_->allocated.fetch_add(round_up(bytes, kLargestPage));
}

int Segment::add_seats(int count) {
  std::lock_guard lock(control_->registry_lock);
  const int first = seat_count();
  if (count > kMaxSeats - first) {
    throw std::length_error("a job can start at most " + std::to_string(kMaxSeats) +
                            " processes in all; this one has started " + std::to_string(first));
  }
  for (int index = first; index < first + count; ++index) seat(index).lifeline.init();
  control_->seat_count += count;
  control_->present += count;
  return first;
}

void Segment::mark_elsewhere(int index) {
  seat(index).state = SeatState::elsewhere;
  control_->spans_hosts = true;
  --control_->present;
}

void Segment::vacate(int index, SeatState state, i64 cause) {
  i64 none = 0;
  if (!seat(index).cause.compare_exchange_strong(none, cause)) return;
  seat(index).state = state;
  --control_->present;
  wake_all();
}

void Segment::wake_all() const {
  for (int index = 0; index < seat_count(); ++index) seat(index).wake();
}

u32& Segment::bucket(const Identity& identity) const {
  return control_->buckets[(identity[0] << 8 | identity[1]) % kBuckets];
}

// Each list changes by one last store, so a process killed under the lock at most leaks an entry.
Entry& Segment::open_entry(const Identity& identity, int members, i64 chunk_bytes,
                           i64 region_bytes) {
  std::lock_guard lock(control_->registry_lock);
  Entry* entries = control_->entries;
  for (u32 index = bucket(identity); index != 0; index = entries[index].next) {
    if (entries[index].identity == identity) return entries[index];
  }
  u32 index = control_->unused_entry;
  if (index != 0) {
    control_->unused_entry = entries[index].next;
  } else if (control_->entries_made + 1 < kMaxEntries) {
    index = ++control_->entries_made;
  } else {
    throw std::length_error("a job can hold at most " + std::to_string(kMaxEntries - 1) +
                            " communicators at once; free those that are no longer needed");
  }
  Entry& entry = entries[index];
  entry.context = ++control_->contexts_made * kMaxEntries + index;
  entry.broken = 0;
  entry.region = allocate(region_bytes);
  entry.region_used = false;
  entry.chunk_bytes = chunk_bytes;
  entry.crowded = crowded();
  entry.identity = identity;
  for (int word = 0; word < RankSet::kWords; ++word) entry.freed.word(word) = 0;
  entry.holders = members;
  entry.next = bucket(identity);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  bucket(identity) = index;
  return entry;
}

void Segment::close_entry(Entry& entry, int rank, i64 region_bytes) {
  entry.freed.add(rank);
  std::unique_lock lock(control_->registry_lock);
  if (--entry.holders > 0) return;
  const i64 region = entry.region;
  const bool used = entry.region_used;
  const u32 index = &entry - control_->entries;
  u32* link = &bucket(entry.identity);
  while (*link != index) link = &control_->entries[*link].next;
  *link = entry.next;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  entry.next = control_->unused_entry;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  control_->unused_entry = index;
  lock.unlock();
  if (used) file_.discard(region, region_bytes);
}

bool Segment::is_open(u64 context, int rank) const {
  const Entry& entry = control_->entries[context % kMaxEntries];
  return !entry.freed.has(rank) && entry.context.load() == context;
}

}  // namespace rankmesh
