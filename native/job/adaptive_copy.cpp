#include "job/adaptive_copy.hpp"

namespace rankmesh {
namespace {

constexpr i64 kLeastTimedBytes = 8 * kKiB;
constexpr u32 kCopiesPerTrial = 61;  // A prime, so that trials fall on every part of a message.
// Streaming also slows the reader, which then finds nothing in a cache.
constexpr float kLeastGain = 1.75f;

}  // namespace

void AdaptiveCopy::copy(const View& from, i64 offset, i64 bytes, char* to, bool from_memory) {
  if (bytes < kLeastTimedBytes || !from.contiguous()) return from.read(offset, bytes, to);
  constexpr auto kRelaxed = std::memory_order_relaxed;
  Costs& costs = costs_[from_memory];
  const u32 copies = costs.copies.load(kRelaxed);
  costs.copies.store(copies + 1, kRelaxed);
  const bool pays =
      costs.per_byte[0].load(kRelaxed) > kLeastGain * costs.per_byte[1].load(kRelaxed);
  const bool streams = pays != (copies % kCopiesPerTrial == kCopiesPerTrial - 1);

  const i64 start = sys::now();
  if (from_memory) {  // Two runs keep more reads in flight than one.
    const char* const source = from.data() + offset;
    const i64 half = bytes / 2 / kLine * kLine;
    CopyRun halves[] = {{to, source, half, Store(streams)},
                        {to + half, source + half, bytes - half, Store(streams)}};
    kernels.fused_copy(halves, 2);
  } else {
    from.read(offset, bytes, to, Store(streams));
  }
  const float took = float(sys::now() - start) / float(bytes);
  // A page fault or a preemption must not count for much, so costs fall faster than they rise.
  std::atomic<float>& cost = costs.per_byte[streams];
  const float before = cost.load(kRelaxed);
  cost.store(before == 0     ? took
             : took < before ? std::max(took, before / 2)
                             : std::min(took, before * 1.25f),
             kRelaxed);
}

}  // namespace rankmesh
