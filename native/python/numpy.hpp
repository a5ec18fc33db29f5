// Between NumPy's arrays and the engine's. Only this file's source sees NumPy's C interface.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays/array.hpp"

namespace rankmesh {

namespace nb = nanobind;

void import_numpy();

bool is_ndarray(nb::handle object);   // Exactly; a subclass may mean more than its memory.
Dtype plain_dtype(nb::handle dtype);  // `opaque` unless the kernels know it.

// False unless it is an ndarray of a plain dtype; for `out`, also writable and C-contiguous.
bool read_plain(nb::handle object, Array& array);
bool read_plain_out(nb::handle object, Array& array);
// From a rankmesh.buffers.Buffer, which Python has checked, or from None.
void read_buffer(nb::handle buffer, Array& array);

// A new array of `like`'s dtype in the shape that `array` has; `array` then lies over it.
// Null if memory has run out.
nb::object make_like(nb::handle like, Array& array);
// Takes over the block. `dtype` may be null if `has_builtin_dtype`.
nb::object wrap_block(const Array& array, Block block, nb::handle dtype);
bool has_builtin_dtype(const Array& array);
nb::object wrap_view(const Array& array, nb::handle owner);  // Of a dtype that the kernels know.
nb::object wrap_bytes(char* data, i64 bytes, nb::capsule owner);

// As Python's rankmesh.buffers.Form takes it: dtype code, dtype text, flavor and shape.
nb::tuple form_of(Description description);
nb::tuple form_of(const Array& array);

}  // namespace rankmesh
