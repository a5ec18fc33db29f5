// Copying and folding at memory speed, with the best vector instructions that the CPU has.
#pragma once

#include <cstring>
#include <span>

#include "platform/system.hpp"

namespace rankmesh {

// `opaque` is any other fixed-size dtype, told apart by a text. `pickle` is an object's bytes.
enum class Dtype : u8 {
  none,
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  pickle,
  opaque,
};

constexpr i64 kItemsize[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16, 1, 0};

// `custom` is a Python function, which the engine agrees on but does not run.
enum class Op : u8 { none, sum, prod, min, max, mean, bit_and, bit_or, bit_xor, custom };

constexpr Dtype folded_dtype(Dtype dtype, Op op) {
  return op == Op::mean && dtype <= Dtype::uint64 ? Dtype::float64 : dtype;
}

// out[i] = ((s0[first + i] op s1[first + i]) op s2[first + i]) ... for i below `count`.
// `out` may be exactly one of the sources. Nothing needs to be aligned.
using Fold = void (*)(char* out, const char* const* sources, int source_count, i64 first,
                      i64 count);

// Whether a result is worth keeping in the cache, or would only push everything else out.
enum class Store : bool { cached, streamed };

struct CopyRun {
  char* to;
  const char* from;
  i64 bytes;
  Store store;
};

struct Kernels {
  const char* name;
  Fold (*find_fold)(Dtype, Op);  // Null where NumPy refuses the pair too.
  void (*copy)(char* to, const char* from, i64 bytes);
  void (*stream)(char* to, const char* from, i64 bytes);  // Past the cache; needs finish_stream.
  void (*finish_stream)();
  // Makes several copies a few lines at a time, so that one's wait for memory or for another core
  // overlaps with the others'. No run overtakes an earlier one, so it may write what that reads.
  void (*fused_copy)(CopyRun* runs, int count);
};

// Those that this CPU can run, best first.
std::span<const Kernels* const> usable_kernels();
extern const Kernels& kernels;

// On Intel's servers from Skylake to Cooper Lake, a core streams more slowly than it stores, as
// long as it asks for each line well before it writes there.
extern const bool streams_slowly;
constexpr i64 kClaimAhead = 1536;

[[gnu::always_inline]] inline void claim_ahead([[maybe_unused]] char* to,
                                               [[maybe_unused]] i64 bytes) {
#if defined(__x86_64__)
  for (i64 at = 0; at < bytes; at += kLine) asm("prefetchw (%0)" : : "r"(to + kClaimAhead + at));
#endif
}

inline void copy_bytes(char* to, const char* from, i64 bytes, Store store = Store::cached) {
  // Longer copies avoid memcpy: its `rep movsb` is 20 times slower at some relative offsets.
  if (bytes <= 1024) {
    std::memcpy(to, from, bytes);
  } else if (store == Store::cached) {
    kernels.copy(to, from, bytes);
  } else {
    kernels.stream(to, from, bytes);
    kernels.finish_stream();
  }
}

}  // namespace rankmesh
