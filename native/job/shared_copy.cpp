#include "job/shared_copy.hpp"

#include <algorithm>

namespace rankmesh {
namespace {

// Each block costs a system call, and one side may finish a block after the other.
SharedCopy::Range block_at(i64 index, i64 total) {
  const i64 bytes =
      round_up(std::max(std::clamp(total / 8, 32 * kKiB, kMiB), total >> 20), 4 * kKiB);
  return {index * bytes, std::min(bytes, total - index * bytes)};
}

}  // namespace

// Returns the claims as they were before.
template <class Change>
SharedCopy::Claims SharedCopy::update(Change change) {
  for (Claims before = claims_.load();;) {
    Claims after = before;
    change(after);
    if (claims_.compare_exchange_weak(before, after)) return before;
  }
}

bool SharedCopy::open(u64 id, char* to, i64 bytes) {
  const Claims before = claims_.load();
  if (before.is_open || before.is_writing || !sys::can_watch_threads()) return false;
  id_ = id;
  to_ = reinterpret_cast<std::intptr_t>(to);
  bytes_ = bytes;
  claims_ = {0, u64(divide_up(bytes, block_at(0, bytes).bytes)), false, true, before.copies + 1u};
  return true;
}

SharedCopy::Range SharedCopy::claim_front() {
  const Claims before = update([](Claims& claims) { claims.front += claims.front < claims.back; });
  return before.front < before.back ? block_at(before.front, bytes_) : Range{};
}

bool SharedCopy::is_complete() const {
  const Claims claims = claims_.load();
  return claims.front == claims.back && !claims.is_writing;
}

// A thread is never suspended within a system call. So a writer that is not running has either
// written already, or will find its target empty.
void SharedCopy::close() {
  if (!update([](Claims& claims) { claims.is_open = false; }).is_writing) return;
  target_.bytes = 0;
  while (claims_.load().is_writing && sys::is_thread_running(writer_)) sys::yield();
}

i64 SharedCopy::write_back(u64 id, const char* from, PeerMemory& memory, int receiver) {
  Claims before = claims_.load(), after;
  Range block;
  do {
    if (!before.is_open || before.front == before.back || id_ != id) return 0;
    block = block_at(before.back - 1, bytes_);
    target_.address = to_ + block.offset;
    target_.bytes = block.bytes;
    writer_ = sys::thread_id();
    after = before;
    --after.back;
    after.is_writing = true;
  } while (!claims_.compare_exchange_weak(before, after));
  const bool has_written = memory.write(receiver, &target_, from + block.offset, block.bytes);
  update([&](Claims& claims) {
    claims.is_writing = false;
    claims.back += !has_written;
  });
  return has_written ? block.bytes : -1;
}

}  // namespace rankmesh
