// Another library's tensor as one of the engine's arrays, through DLPack's C exchange table.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays/array.hpp"

namespace rankmesh {

// False unless its type offers the table, and it lies in host memory with a dtype that the kernels
// know. Whatever else the library means by the tensor, such as a lazy negation, goes unseen.
bool read_tensor(nanobind::handle tensor, Array& array);

// A tensor of that type, which takes over the block. Null if the type or the dtype does not allow
// it.
nanobind::object make_tensor(nanobind::handle type, const Array& array, Block& block);

}  // namespace rankmesh
