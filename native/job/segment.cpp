#include "job/segment.hpp"

#include <stdexcept>
#include <string>

namespace rankmesh {
namespace {

// Change the last byte with the layout of anything in shared memory.
constexpr u64 kMagic = 0x726b6d6573680006;
constexpr i64 kFileBytes = i64{1} << 62;
constexpr i64 kLargestPage = 64 * kKiB;

}  // namespace

bool ProcessSlot::check_gone() {
  auto running = SlotState::running;
  if (state.load() == running && !liveness_lock.held()) {
    state.compare_exchange_strong(running, SlotState::vanished);
  }
  return gone();
}

void ProcessSlot::interrupt_sleep() {
  futex_word.fetch_add(1);
  sys::futex_wake(futex_word);
}

Segment::Segment(int slots, int cores) : file_(kFileBytes) {
  control_->magic = kMagic;
  control_->cache_bytes = sys::last_level_cache_bytes();
  control_->streams = !streams_slowly;
  control_->cores = cores;
  control_->allocated = round_up(sizeof(Control), kLargestPage);
  control_->registry_lock.init();
  add_slots(slots);
}

Segment::Segment(int fd) : file_(sys::SharedFile::Adopt{}, fd) {
  if (control_->magic != kMagic) {
    throw std::runtime_error("the job was started by another version of rankmesh");
  }
}

i64 Segment::allocate(i64 bytes) {
  return control_->allocated.fetch_add(round_up(bytes, kLargestPage));
}

int Segment::add_slots(int count) {
  std::lock_guard lock(control_->registry_lock);
  const int first = slot_count();
  if (count > kMaxSlots - first) {
    throw std::length_error("a job can start at most " + std::to_string(kMaxSlots) +
                            " processes in all; this one has started " + std::to_string(first));
  }
  for (int index = first; index < first + count; ++index) slot(index).liveness_lock.init();
  control_->slot_count += count;
  control_->present += count;
  return first;
}

void Segment::mark_elsewhere(int index) {
  slot(index).state = SlotState::elsewhere;
  control_->spans_hosts = true;
  --control_->present;
}

void Segment::vacate(int index, SlotState state, i64 cause) {
  i64 none = 0;
  if (!slot(index).cause.compare_exchange_strong(none, cause)) return;
  slot(index).state = state;
  --control_->present;
  wake_all();
}

void Segment::wake_all() const {
  for (int index = 0; index < slot_count(); ++index) slot(index).wake();
}

u32& Segment::bucket(const Identity& identity) const {
  return control_->buckets[(identity[0] << 8 | identity[1]) % kBuckets];
}

// Each list changes by one last store, so a process killed under the lock at most leaks a context.
Context& Segment::open_context(const Identity& identity, int members, Tuning tuning,
                               i64 region_bytes) {
  std::lock_guard lock(control_->registry_lock);
  Context* contexts = control_->contexts;
  for (u32 index = bucket(identity); index != 0; index = contexts[index].next) {
    if (contexts[index].identity == identity) return contexts[index];
  }
  u32 index = control_->unused_context;
  if (index != 0) {
    control_->unused_context = contexts[index].next;
  } else if (control_->contexts_made + 1 < kMaxContexts) {
    index = ++control_->contexts_made;
  } else {
    throw std::length_error("a job can hold at most " + std::to_string(kMaxContexts - 1) +
                            " communicators at once; free those that are no longer needed");
  }
  Context& context = contexts[index];
  context.context_id = ++control_->context_ids_issued * kMaxContexts + index;
  context.broken = 0;
  context.region = allocate(region_bytes);
  context.region_used = false;
  context.tuning = tuning;
  context.is_single_copy_denied = false;
  context.identity = identity;
  for (int word = 0; word < RankSet::kWords; ++word) context.freed.word(word) = 0;
  context.holders = members;
  context.next = bucket(identity);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  bucket(identity) = index;
  return context;
}

void Segment::close_context(Context& context, int rank, i64 region_bytes) {
  context.freed.add(rank);
  std::unique_lock lock(control_->registry_lock);
  if (--context.holders > 0) return;
  const i64 region = context.region;
  const bool used = context.region_used;
  const u32 index = &context - control_->contexts;
  u32* link = &bucket(context.identity);
  while (*link != index) link = &control_->contexts[*link].next;
  *link = context.next;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  context.next = control_->unused_context;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  control_->unused_context = index;
  lock.unlock();
  if (used) file_.discard(region, region_bytes);
}

bool Segment::is_open(u64 context_id, int rank) const {
  if (context_id >> 63) return true;  // A Span's key: its communicator may be yet to come.
  const Context& context = control_->contexts[context_id % kMaxContexts];
  return !context.freed.has(rank) && context.context_id.load() == context_id;
}

}  // namespace rankmesh
