// Transposing a square whose rows are a cache line long, in vector registers.
#pragma once

#include <cstring>
#include <utility>

#include "platform/system.hpp"

namespace rankmesh {

template <class T>
class Transposer {
 public:
  static constexpr i64 kSide = kLine / sizeof(T);

  // Each row is read whole and written whole, since strides that are powers of two would otherwise
  // push it out of the cache half done.
  static void move(char* to, i64 to_stride, const char* from, i64 from_stride) {
    Vector square[kSide][kBlocks];
    for (int band = 0; band < kBlocks; ++band) {
      for (int block = 0; block < kBlocks; ++block) {
        Vector rows[kLanes];
        for (int row = 0; row < kLanes; ++row) {
          std::memcpy(&rows[row], from + (band * kLanes + row) * from_stride + block * kBytes,
                      kBytes);
        }
        transpose(rows);
        for (int row = 0; row < kLanes; ++row) square[block * kLanes + row][band] = rows[row];
      }
    }
    for (int row = 0; row < kSide; ++row) std::memcpy(to + row * to_stride, square[row], kLine);
  }

 private:
  static constexpr int kBytes = 16, kLanes = kBytes / sizeof(T), kBlocks = kLine / kBytes;
  typedef T Vector __attribute__((vector_size(kBytes)));

  template <int first, size_t... lane>
  static Vector interleave(Vector a, Vector b, std::index_sequence<lane...>) {
    return Vector{(lane % 2 ? b : a)[first + lane / 2]...};
  }

  // Each round of perfect shuffles moves one bit of the row's number into the column's.
  [[gnu::always_inline]] static void transpose(Vector (&rows)[kLanes]) {
    constexpr auto kAll = std::make_index_sequence<kLanes>();
    for (int done = 1; done < kLanes; done *= 2) {
      Vector next[kLanes];
      for (int row = 0; row < kLanes / 2; ++row) {
        next[2 * row] = interleave<0>(rows[row], rows[row + kLanes / 2], kAll);
        next[2 * row + 1] = interleave<kLanes / 2>(rows[row], rows[row + kLanes / 2], kAll);
      }
      for (int row = 0; row < kLanes; ++row) rows[row] = next[row];
    }
  }
};

}  // namespace rankmesh
