// The one description of a collective call, and the binary record in which ranks exchange it.
#pragma once

#include <utility>
#include <vector>

#include "arrays/array.hpp"
#include "job/peer_memory.hpp"

namespace rankmesh {

// Reductions come last, which is how `is_reduction` knows them.
enum class Kind : u8 {
  barrier,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  all_reduce,
  reduce,
  scan,
  exclusive_scan,
  reduce_scatter,
};

constexpr bool is_reduction(Kind kind) { return kind >= Kind::all_reduce; }
constexpr bool is_scan(Kind kind) { return kind == Kind::scan || kind == Kind::exclusive_scan; }
constexpr bool is_from_root(Kind kind) { return kind == Kind::broadcast || kind == Kind::scatter; }
constexpr bool is_joined(Kind kind) {
  return kind == Kind::all_gather || kind == Kind::gather || kind == Kind::all_to_all;
}
constexpr bool is_cut(Kind kind) {
  return kind == Kind::scatter || kind == Kind::all_to_all || kind == Kind::reduce_scatter;
}

// Where piece `index` of `parts` starts, as np.array_split cuts.
constexpr i64 split_point(i64 length, int parts, int index) {
  if (index == 0 || index == parts) return index == 0 ? 0 : length;  // Dividing is slow.
  return index * (length / parts) + std::min<i64>(index, length % parts);
}

struct Call {
  Kind kind = Kind::barrier;
  u8 purpose = 0;  // Tells apart public calls that share a kind. Only Python reads it.
  Op op = Op::none;
  i64 op_name = 0;  // A digest of a custom operation's name.
  int root = 0;
  int axis = 0;               // Along which `x` is cut.
  int join_axis = 0;          // Along which what arrives is joined.
  bool refused = false;       // This rank's arguments were bad; it only tells the others so.
  bool wants_counts = false;  // Also lets `out` be longer than the result.
  std::vector<i64> bounds;    // Of the pieces, one more than the ranks; empty for an even cut.
  std::vector<i64> expected;  // The length due from each rank, if the caller knows.
  std::string note;           // Sent to the others only if the calls differ.
  Array x;

  i64 bound(int index, int size) const {
    return bounds.empty() ? split_point(x.shape[axis], size, index) : bounds[index];
  }
};

// A head, a description of `x` (or of `out`, on a rank that only receives), then whichever of these
// the flags name: out's length, its Source, the bounds, the expected lengths, the
// operation's name, and a payload small enough to share the record's cache lines.
class Record {
 public:
  enum Flag : u8 {
    kRefused = 1,
    kLooseOut = 2,
    kOutLength = 4,
    kDirect = 8,
    kBounds = 16,
    kExpected = 32,
    kOpName = 64,
    kPayload = 128,
  };
  struct Head {
    Kind kind;
    u8 purpose;
    Op op;
    u8 flags;
    u16 root;
    i8 axis, join_axis;
  };
  static constexpr i64 kMaxWords = 1 + Description::kMaxWords + 3 + 2 * kMaxMembers + 1;

  static i64 most_words(const Call& call, const Array& out);
  // Returns the end of what it wrote.
  static i64* write(i64* words, const Call& call, const Array& out, Source source);
  static void announce_payload(i64* words) {
    reinterpret_cast<u8*>(words)[offsetof(Head, flags)] |= kPayload;
  }

  static bool has_payload(const i64* words) {
    return reinterpret_cast<const u8*>(words)[offsetof(Head, flags)] & kPayload;
  }

  Record() = default;
  Record(const i64* words, int size) : array(words + 1), words_(words), size_(size) {
    std::memcpy(&head, words, sizeof head);
    const i64* next = array.words().data() + array.words().size();
    const auto take = [&](Flag flag, int count) {
      return has(flag) ? std::exchange(next, next + count) : nullptr;
    };
    out_length = take(kOutLength, 1);
    source_word = take(kDirect, 1);
    bounds = take(kBounds, size + 1);
    expected = take(kExpected, size);
    op_name = take(kOpName, 1);
    end_ = next;
  }

  bool has(Flag flag) const { return head.flags & flag; }
  int size() const { return size_; }  // Of the communicator.
  Source source() const { return source_word ? Source(*source_word) : Source(); }
  bool has_array() const { return array.dtype() != Dtype::none; }
  std::span<const i64> words() const { return {words_, end_}; }
  const char* payload() const { return reinterpret_cast<const char*>(end_); }
  i64 bound(int index) const {
    return bounds ? bounds[index] : split_point(array.shape()[head.axis], size_, index);
  }
  i64 piece_length(int index) const { return bound(index + 1) - bound(index); }

  Head head;
  Description array;
  const i64 *out_length, *source_word, *bounds, *expected, *op_name;  // Null when absent.

 private:
  const i64 *words_, *end_;
  int size_;
};

}  // namespace rankmesh
