// An array, or a slice of one, as a stream of bytes in index order.
#pragma once

#include "arrays/array.hpp"

namespace rankmesh {

// Neighbouring axes are merged wherever the strides allow. What is left is a grid of "runs" of
// contiguous bytes; a contiguous array is a single run.
class View {
 public:
  explicit View(const Array& array) : View(array, -1, 0, 0) {}
  View(const Array& array, int axis, i64 start, i64 length);

  bool contiguous() const { return ndim_ == 0; }
  char* data() const { return data_; }
  bool operator==(const View& other) const;

  void read(i64 offset, i64 bytes, char* to, Store store = Store::cached) const {
    if (contiguous()) return copy_bytes(to, data_ + offset, bytes, store);
    walk<false>(offset, bytes, to, store);
  }
  void write(i64 offset, i64 bytes, const char* from, Store store = Store::cached) const {
    if (contiguous()) return copy_bytes(data_ + offset, from, bytes, store);
    walk<true>(offset, bytes, const_cast<char*>(from), store);
  }
  // Copies the same stretch of both streams.
  void write(i64 offset, i64 bytes, const View& from, Store store) const;

 private:
  template <bool writing>
  void walk(i64 offset, i64 bytes, char* flat, Store store) const;

  char* data_;
  i64 run_;
  int ndim_ = 0;
  i64 shape_[kMaxDims];  // Innermost first.
  i64 strides_[kMaxDims];
};

inline View::View(const Array& array, int cut_axis, i64 start, i64 length)
    : data_(array.data), run_(array.itemsize) {
  if (cut_axis >= 0) data_ += start * array.strides[cut_axis];
  for (int axis = array.ndim - 1; axis >= 0; --axis) {
    const i64 extent = axis == cut_axis ? length : array.shape[axis];
    const i64 stride = array.strides[axis];
    if (extent == 1) continue;
    if (extent == 0 || run_ == 0) {
      run_ = ndim_ = 0;
      return;
    }
    if (ndim_ == 0 && stride == run_) {
      run_ *= extent;
    } else if (ndim_ > 0 && stride == strides_[ndim_ - 1] * shape_[ndim_ - 1]) {
      shape_[ndim_ - 1] *= extent;
    } else {
      shape_[ndim_] = extent;
      strides_[ndim_++] = stride;
    }
  }
}

}  // namespace rankmesh
