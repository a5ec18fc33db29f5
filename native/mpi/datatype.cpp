#include "mpi/datatype.hpp"

#include "arrays/view.hpp"

namespace rankmesh::mpi {
namespace {

// Calls `copy(address, bytes)` for each run in order, until that gives false.
template <class Copy>
bool for_each_run(const Datatype& type, size_t axis, char* at, Copy& copy) {
  if (axis < type.dims.size()) {
    const auto [count, stride] = type.dims[axis];
    for (i64 index = 0; index < count; ++index) {
      if (!for_each_run(type, axis + 1, at + index * stride, copy)) return false;
    }
    return true;
  }
  if (type.runs.empty()) return copy(at, type.cell_size);
  for (const auto& [start, length] : type.runs) {
    if (!copy(at + start, length)) return false;
  }
  return true;
}

template <class Copy>
void for_each_run(const Region& region, Copy copy) {
  const Datatype& type = *region.type;
  for (i64 item = 0; item < region.count; ++item) {
    if (!for_each_run(type, 0, region.origin + item * type.extent + type.offset, copy)) return;
  }
}

}  // namespace

bool Region::view(Array& array) const {
  lay_over(origin + type->offset, array);
  if (type->is_dense || bytes() == 0) return true;
  if (!type->runs.empty() || type->dims.size() + 2 > kMaxDims) return false;
  int& ndim = array.ndim = 0;
  const auto add_axis = [&](i64 length, i64 stride) {
    if (length == 1) return;
    if (ndim > 0 && array.strides[ndim - 1] == length * stride) length *= array.shape[--ndim];
    array.shape[ndim] = length;
    array.strides[ndim++] = stride;
  };
  add_axis(count, type->extent);
  for (const auto& [length, stride] : type->dims) add_axis(length, stride);
  add_axis(type->cell_size / array.itemsize, array.itemsize);
  ndim = std::max(ndim, 1);
  return true;
}

void Region::pack(char* to) const {
  if (type->is_dense) return copy_bytes(to, origin + type->offset, bytes());
  if (Array array; view(array)) return View(array).read(0, bytes(), to);
  for_each_run(*this, [&](const char* run, i64 length) {
    copy_bytes(std::exchange(to, to + length), run, length);
    return true;
  });
}

void Region::unpack(const char* from, i64 left) const {
  left = std::min(left, bytes());
  if (left == 0) return;
  if (type->is_dense) return copy_bytes(origin + type->offset, from, left);
  if (Array array; view(array) && has_nested_strides(array)) {
    return View(array).write(0, left, from);
  }
  for_each_run(*this, [&](char* run, i64 length) {
    length = std::min(length, left);
    copy_bytes(run, std::exchange(from, from + length), length);
    return (left -= length) > 0;
  });
}

}  // namespace rankmesh::mpi
