// A committed MPI datatype, as rankmesh/MPI/datatypes/layout.py describes it: a "cell" of one or
// more runs of bytes, repeated along strided dimensions.
#pragma once

#include <vector>

#include "calls/operand.hpp"
#include "calls/shared.hpp"

namespace rankmesh::mpi {

struct Datatype {
  using Pair = std::pair<i64, i64>;

  Array element;       // The dtype that its data travels as, with no shape.
  nb::object state;    // A weak reference to Python's.
  Dtype value;         // What operations compute in. Of a pair, that of its value.
  u64 element_id = 0;  // Tells apart the predefined types that it may be made from.
  i64 size, extent;    // Of one item: its data, and the distance to the next.
  i64 offset;          // Of the first cell.
  i64 low, high;       // The bounds of one item's data.
  i64 cell_size;
  std::vector<Pair> dims;  // A count and a stride, from the outermost to the innermost.
  std::vector<Pair> runs;  // A start and a length. Empty if the cell is one run.
  bool is_dense;           // Any number of items make one run.
};

// So many items of a datatype, at a place in the program's memory.
struct Region {
  i64 bytes() const { return count * type->size; }
  Region items(i64 first, i64 length) const {
    return {type, origin + first * type->extent, length};
  }

  // False unless it is a strided array. That has as few axes as it can, and at least one.
  bool view(Array& array) const;
  void lay_over(char* packed, Array& array) const;  // Its data with no gaps, in one axis.
  void pack(char* to) const;
  void unpack(const char* from, i64 bytes) const;  // They may be too few to fill it.

  Shared<Datatype> type;
  char* origin = nullptr;
  i64 count = 0;
};

inline void Region::lay_over(char* packed, Array& array) const {
  const Array& element = type->element;
  array.data = packed;
  array.dtype = element.dtype;
  if (element.dtype == Dtype::opaque) array.text = element.text;
  array.ndim = 1;
  array.strides[0] = array.itemsize = element.itemsize;
  array.shape[0] = type->size == element.itemsize ? count : bytes() / element.itemsize;
}

}  // namespace rankmesh::mpi
