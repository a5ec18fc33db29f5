// Strided arrays, their description on the wire, and memory for those that the engine makes.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kernels/kernels.hpp"

namespace rankmesh {

constexpr int kMaxDims = 64;
constexpr i64 kMaxDtypeText = 30 * kKiB;

struct FreeBlock {
  void operator()(char* block) const { std::free(block); }
};
using Block = std::unique_ptr<char, FreeBlock>;
Block allocate_block(i64 bytes);  // Null when memory has run out.

// An array's dtype and shape as 8-byte words: a head, the shape, and for an opaque dtype its item
// size and text. This is a reader over words that someone else owns.
class Description {
 public:
  struct Head {
    Dtype dtype;
    u8 array_kind;
    u16 ndim;
    u32 text_bytes;
  };
  static constexpr i64 kMaxWords = 2 + kMaxDims + kMaxDtypeText / 8;

  Description() = default;
  explicit Description(const i64* words) : words_(words) { std::memcpy(&head_, words, 8); }

  Dtype dtype() const { return head_.dtype; }
  u8 array_kind() const { return head_.array_kind; }
  int ndim() const { return head_.ndim; }
  std::span<const i64> shape() const { return {words_ + 1, head_.ndim}; }
  i64 itemsize() const { return opaque() ? words_[1 + ndim()] : kItemsize[int(dtype())]; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(words_ + 2 + ndim()), head_.text_bytes};
  }
  std::span<const i64> words() const {
    return {words_, size_t(1 + ndim() + (opaque() ? 1 + divide_up(head_.text_bytes, 8) : 0))};
  }
  // The size in bytes if the extent along `skipped_axis` were 1.
  i64 bytes(int skipped_axis = -1) const {
    i64 total = itemsize();
    for (int axis = 0; axis < ndim(); ++axis) total *= axis == skipped_axis ? 1 : shape()[axis];
    return total;
  }

 private:
  bool opaque() const { return dtype() == Dtype::opaque; }

  const i64* words_;
  Head head_;
};

// Memory that someone else owns. A dtype of `none` means that there is no array.
struct Array {
  Array() {}  // Leaves the extents uninitialised: this is on the path of every call.

  Array(const Array& other) { *this = other; }
  Array& operator=(const Array& other);  // Copies only the extents in use.

  char* data = nullptr;
  Dtype dtype = Dtype::none;
  u8 array_kind = 0;  // NumPy, PyTorch and so on. Only Python reads it.
  int ndim = 0;
  i64 itemsize = 0;
  std::string text;
  i64 shape[kMaxDims];
  i64 strides[kMaxDims];

  explicit operator bool() const { return dtype != Dtype::none; }
  i64 count() const {
    i64 total = 1;
    for (int axis = 0; axis < ndim; ++axis) total *= shape[axis];
    return total;
  }
  i64 bytes() const { return count() * itemsize; }
  // Whether a cut along the axis leaves each piece in one stretch of index order.
  bool is_outermost(int axis) const {
    return std::all_of(shape, shape + axis, [](i64 extent) { return extent == 1; });
  }

  i64 description_words() const {
    return 1 + ndim + (dtype == Dtype::opaque ? 1 + divide_up(text.size(), 8) : 0);
  }
  i64* describe(i64* words) const;  // Returns the end of what it wrote.
  bool fits(Description description) const;

  void take_spec(Description description);
  void lay_over(char* memory);  // In C order.
};

// Whether they have one dtype and one shape, apart from their lengths along `free_axis`.
inline bool same_spec(const Array& a, const Array& b, int free_axis = -1) {
  if (a.dtype != b.dtype || a.ndim != b.ndim || (a.dtype == Dtype::opaque && a.text != b.text)) {
    return false;
  }
  for (int axis = 0; axis < a.ndim; ++axis) {
    if (axis != free_axis && a.shape[axis] != b.shape[axis]) return false;
  }
  return true;
}
// Whether each axis steps over all that the finer ones reach, so that no two elements meet.
bool has_nested_strides(const Array& array);
// Whether their address ranges meet, which is cheap to tell and errs on the safe side.
bool may_overlap(const Array& a, const Array& b);

}  // namespace rankmesh
