// The kernels that only move bytes. Like formats.hpp, this is part of vector.cpp.
#pragma once

#include "kernels/formats.hpp"
#include "kernels/kernels.hpp"

namespace rankmesh {
namespace {

#if defined(__x86_64__)

constexpr i64 kStitch = 8 * kVectorBytes;

[[gnu::always_inline]] inline void fetch_ahead(const char* stitch) {
  for (i64 i = 0; i < kStitch; i += kLine) __builtin_prefetch(stitch + kKiB + i);
}

// Loads come first, since one stalls behind a recent store to the same place in any other page.
template <i64 kBytes, Store store>
[[gnu::always_inline]] inline void move_lines(char* to, const char* from) {
  Vector<long long> parts[kBytes / kVectorBytes];
#pragma GCC unroll 8
  for (i64 i = 0; i < kBytes / kVectorBytes; ++i) {
    __builtin_memcpy(&parts[i], from + i * kVectorBytes, kVectorBytes);
    asm volatile("" : "+x"(parts[i]));  // Also keeps the compiler from making this a memcpy.
  }
#pragma GCC unroll 8
  for (i64 i = 0; i < kBytes / kVectorBytes; ++i) {
    auto* const place = reinterpret_cast<Vector<long long>*>(to) + i;
    if constexpr (store == Store::cached) {
      __builtin_memcpy(place, &parts[i], kVectorBytes);
    } else {
#if defined(__AVX2__)
      _mm256_stream_si256(reinterpret_cast<__m256i*>(place), parts[i]);
#else
      _mm_stream_si128(reinterpret_cast<__m128i*>(place), parts[i]);
#endif
    }
  }
}

void copy(char* to, const char* from, i64 bytes) {
  i64 done = -reinterpret_cast<std::uintptr_t>(to) % kLine;
  if (done > bytes) done = bytes;
  if (done > 0) __builtin_memcpy(to, from, done);
  // Lines past the end may be a peer's, unless this is one block of a longer run.
  const i64 look_ahead_until = !streams_slowly ? 0 : bytes <= kKiB ? bytes : bytes - kClaimAhead;
  for (; done + kStitch <= bytes; done += kStitch) {
    if (done + kStitch <= look_ahead_until) {
      fetch_ahead(from + done);
      claim_ahead(to + done, kStitch);
    }
    move_lines<kStitch, Store::cached>(to + done, from + done);
  }
  if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
}

// The ends go in stores of 16 bytes, the alignment of NumPy's arrays, so that consecutive calls can
// share a cache line.
void stream(char* to, const char* from, i64 bytes) {
  i64 done = -reinterpret_cast<std::uintptr_t>(to) % 16;
  if (done > bytes) done = bytes;
  if (done > 0) __builtin_memcpy(to, from, done);
  const auto stream_quarter = [&] {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    done += 16;
  };
  while (done + 16 <= bytes && reinterpret_cast<std::uintptr_t>(to + done) % kLine)
    stream_quarter();
  for (; done + kStitch <= bytes; done += kStitch) {
    fetch_ahead(from + done);
    move_lines<kStitch, Store::streamed>(to + done, from + done);
  }
  for (; done + kLine <= bytes; done += kLine) {
    move_lines<kLine, Store::streamed>(to + done, from + done);
  }
  while (done + 16 <= bytes) stream_quarter();
  if (done < bytes) __builtin_memcpy(to + done, from + done, bytes - done);
}

void finish_stream() { _mm_sfence(); }

void advance(CopyRun& run, i64 bytes) {
  if (bytes > run.bytes) bytes = run.bytes;
  (run.store == Store::streamed ? stream : copy)(run.to, run.from, bytes);
  run = {run.to + bytes, run.from + bytes, run.bytes - bytes, run.store};
}

void fused_copy(CopyRun* runs, int count) {
  // Large arrays start at the same place in a page, so each run gets a head start on the next.
  constexpr i64 kStagger = kKiB;
  i64 common = INT64_MAX;
  for (int index = 0; index < count; ++index) {
    CopyRun& run = runs[index];
    const i64 lead = -reinterpret_cast<std::uintptr_t>(run.to) % kLine;
    advance(run, lead + (count - 1 - index) * kStagger);
    if (run.bytes < common) common = run.bytes / kStitch * kStitch;
  }
  for (i64 at = 0; at < common; at += kStitch) {
    for (int index = 0; index < count; ++index) {
      const CopyRun& run = runs[index];
      fetch_ahead(run.from + at);
      if (streams_slowly && run.store == Store::cached) claim_ahead(run.to + at, kStitch);
      run.store == Store::streamed
          ? move_lines<kStitch, Store::streamed>(run.to + at, run.from + at)
          : move_lines<kStitch, Store::cached>(run.to + at, run.from + at);
    }
  }
  for (int index = 0; index < count; ++index) {
    const auto [to, from, bytes, store] = runs[index];
    CopyRun rest{to + common, from + common, bytes - common, store};
    advance(rest, rest.bytes);
  }
  finish_stream();
}

#else

// Arm cores notice a long run of stores and bypass the cache by themselves.
void copy(char* to, const char* from, i64 bytes) { __builtin_memcpy(to, from, bytes); }
constexpr auto stream = copy;
void finish_stream() {}
void fused_copy(CopyRun* runs, int count) {
  for (int i = 0; i < count; ++i) copy(runs[i].to, runs[i].from, runs[i].bytes);
}

#endif

}  // namespace
}  // namespace rankmesh
