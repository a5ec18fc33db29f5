#include "job/segment.hpp"

#include <stdexcept>
#include <string>

namespace rankmesh {
namespace {

// Change the last byte with the layout of anything in shared memory.
constexpr u64 kMagic = 0x726b6d6573680009;
constexpr i64 kFileBytes = i64{1} << 62;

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
  control_->notes_allocated = allocate(kNotesBytes);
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

i64 Segment::allocate_note(i64 bytes) { return control_->notes_allocated.fetch_add(bytes); }

int Segment::add_slots(int count) {
  std::lock_guard lock(control_->registry_lock);
  const int first = slot_count();
  if (count > kMaxSlots - first) {
    throw std::length_error("a job can start at most " + std::to_string(kMaxSlots) +
                            " processes in all; this one has started " + std::to_string(first));
  }
  for (int index = first; index < first + count; ++index) {
    slot(index).liveness_lock.init();
    slot(index).rank = slot(index).newest = index;
  }
  control_->slot_count += count;
  control_->present += count;
  return first;
}

int Segment::add_replacement(int rank) {
  const int index = add_slots(1);
  slot(index).rank = rank;
  slot(index).place = slot(rank).place;
  slot(rank).newest = index;
  return index;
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

}  // namespace rankmesh
