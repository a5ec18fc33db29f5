// Makes one leaf of a tree's result.
#pragma once

#include "calls/invocation.hpp"
#include "python/numpy.hpp"

namespace rankmesh {

// It has the dtype and shape of `spec`, and the kind that `maker` would give its own result. `fill`
// writes its elements.
template <class Fill>
nb::object make_leaf(const Invocation& maker, Array& spec, Fill fill) {
  const int array_kind = maker.x.decides_kind() ? maker.x.array_kind : spec.array_kind;
  if (array_kind == kNumpy) {
    nb::object made = make_ndarray(dtype_of(spec), spec);
    fill(spec.data);
    return made;
  }
  // A number is made from its value, and anything else over a block of its own.
  alignas(16) char value[16];
  const bool is_float_or_int = spec.dtype == Dtype::float64 || spec.dtype == Dtype::int64;
  const bool is_number = spec.ndim == 0 && (array_kind == kNumber ? is_float_or_int
                                                                  : array_kind == kNumpyScalar &&
                                                                        has_builtin_dtype(spec));
  Block block = is_number ? Block() : allocate_block(spec.bytes());
  if (!block && !is_number) throw std::bad_alloc();
  spec.lay_over(block ? block.get() : value);
  fill(spec.data);
  Operand made;
  return maker.fresh_result(made, spec, block);
}

}  // namespace rankmesh
