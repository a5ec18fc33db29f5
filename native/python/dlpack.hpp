// Another library's tensor as one of the engine's arrays, through DLPack's C exchange table.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays/array.hpp"

namespace rankmesh {

// False unless its type offers the table, and it lies in host memory with a dtype that the kernels
// know. Whatever else the library means by the tensor, such as a lazy negation, goes unseen.
bool read_tensor(nanobind::handle tensor, Array& array);

}  // namespace rankmesh
