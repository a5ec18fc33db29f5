// Between NumPy's arrays and the engine's. Only this file's source sees NumPy's C interface.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays/array.hpp"

namespace rankmesh {

namespace nb = nanobind;

// Not at import: the launcher and many short programs never need NumPy. Until then, the tests below
// are false.
void load_numpy();
bool is_ndarray(nb::handle object);  // Exactly; a subclass may mean more than its memory.
bool is_any_ndarray(nb::handle object);
bool is_numpy_scalar(nb::handle object);
bool is_numpy_bool(nb::handle object);
bool is_plain_numpy(nb::handle object);  // An array or a scalar of numbers, and no subclass.

Dtype plain_dtype(nb::handle dtype);  // `opaque` unless the kernels know it.
nb::handle dtype_of(nb::handle ndarray);
nb::object dtype_of(const Array& array);
nb::object object_dtype();

// Each is false for what it does not take. That is an array of references, a scalar of a dtype that
// the kernels do not know, and for `read_plain_out` one that is not writable and C-contiguous.
bool read_ndarray(nb::handle object, Array& array);
bool read_numpy_scalar(nb::handle object, Array& array);
bool read_plain(nb::handle object, Array& array);  // Of a dtype that the kernels know.
bool read_plain_out(nb::handle object, Array& array);
void read_array(nb::handle ndarray, Array& array);  // Throws where `read_ndarray` is false.
// From a rankmesh.buffers.Buffer, which Python has checked, or from None.
void read_buffer(nb::handle buffer, Array& array);
struct Memory {
  char* data;
  i64 bytes;
  Dtype dtype;
  bool is_writable;
};
bool read_memory(nb::handle object, Memory& memory);  // Of an array of data in C or Fortran order.
bool is_writable_whole(nb::handle ndarray);           // And surely not a view of only some fields.

// A new array in the shape that `array` has, which then describes it.
nb::object make_ndarray(nb::handle dtype, Array& array);
nb::object make_numpy_scalar(const Array& array);
nb::object copy_as(nb::handle ndarray, nb::handle dtype);
void copy_into(nb::handle target, nb::handle source);
bool has_builtin_dtype(const Array& array);
// Takes over the block, unless it throws.
nb::object wrap_block(const Array& array, Block& block, nb::handle dtype);
nb::object wrap_view(const Array& array, nb::handle owner);
nb::object wrap_bytes(char* data, i64 bytes, nb::capsule owner);
nb::object wrap_bytes_as(nb::handle subclass, char* data, i64 bytes, nb::handle owner);

// As Python's rankmesh.buffers.ArraySpec takes it: dtype code, dtype text, array kind and shape.
nb::tuple spec_of(Description description);
nb::tuple spec_of(const Array& array);

}  // namespace rankmesh
