#include "arrays/array.hpp"

namespace rankmesh {
namespace {

struct Extent {
  std::uintptr_t low, high;
};

Extent extent_of(const Array& array) {
  const auto start = reinterpret_cast<std::uintptr_t>(array.data);
  Extent extent{start, start + array.itemsize};
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (array.shape[axis] == 0) return {0, 0};
    const i64 reach = (array.shape[axis] - 1) * array.strides[axis];
    (reach < 0 ? extent.low : extent.high) += reach;
  }
  return extent;
}

}  // namespace

Block allocate_block(i64 bytes) {
  Block block(static_cast<char*>(std::malloc(std::max<i64>(bytes, 1))));
  if (block && bytes >= 4 * kMiB) sys::advise_huge_pages(block.get(), bytes);
  return block;
}

Array& Array::operator=(const Array& other) {
  data = other.data;
  dtype = other.dtype;
  array_kind = other.array_kind;
  ndim = other.ndim;
  itemsize = other.itemsize;
  if (!text.empty() || !other.text.empty()) text = other.text;
  for (int axis = 0; axis < ndim; ++axis) {
    shape[axis] = other.shape[axis];
    strides[axis] = other.strides[axis];
  }
  return *this;
}

i64* Array::describe(i64* words) const {
  const Description::Head head{dtype, array_kind, u16(ndim), u32(text.size())};
  std::memcpy(words++, &head, 8);
  for (int axis = 0; axis < ndim; ++axis) *words++ = shape[axis];
  if (dtype != Dtype::opaque) return words;
  *words++ = itemsize;
  i64* end = std::fill_n(words, divide_up(text.size(), 8), 0);
  std::memcpy(words, text.data(), text.size());
  return end;
}

bool Array::fits(Description description) const {
  return dtype == description.dtype() && (dtype != Dtype::opaque || text == description.text()) &&
         std::ranges::equal(std::span(shape, ndim), description.shape());
}

void Array::take_spec(Description description) {
  dtype = description.dtype();
  array_kind = description.array_kind();
  ndim = description.ndim();
  itemsize = description.itemsize();
  if (dtype == Dtype::opaque) text = description.text();
  for (int axis = 0; axis < ndim; ++axis) shape[axis] = description.shape()[axis];
}

void Array::lay_over(char* memory) {
  data = memory;
  i64 stride = itemsize;
  for (int axis = ndim - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
}

bool has_nested_strides(const Array& array) {
  for (int axis = 0; axis < array.ndim; ++axis) {
    if (array.shape[axis] <= 1) continue;
    const i64 stride = std::abs(array.strides[axis]);
    i64 reach = array.itemsize;
    for (int other = 0; other < array.ndim; ++other) {
      const i64 step = std::abs(array.strides[other]);
      if (other != axis && step <= stride) reach += std::max<i64>(array.shape[other] - 1, 0) * step;
    }
    if (stride < reach) return array.count() == 0;
  }
  return true;
}

bool may_overlap(const Array& a, const Array& b) {
  if (!a || !b) return false;
  const Extent first = extent_of(a), second = extent_of(b);
  return first.low < second.high && second.low < first.high;
}

}  // namespace rankmesh
