// PyTorch's tensors in host memory. All of this does nothing until Python has met a tensor.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays/array.hpp"

namespace rankmesh {

namespace nb = nanobind;

void set_torch(nb::handle module);

// False unless it is a Tensor or a Parameter whose memory is all there is to it, as is usual.
bool read_torch_tensor(nb::handle object, Array& array);
// Warns or raises if PyTorch is recording what happens to a tensor that a call reads or writes.
void check_recording(nb::handle tensor, const Array& array, bool is_out);
// So that autograd refuses to use what it had saved of the old values.
void note_written(nb::handle tensor);
// Holds on to the memory even if the program gives the tensor other memory.
nb::object storage_of(nb::handle tensor);
// Takes over the block, or gives null.
nb::object make_torch_tensor(const Array& array, Block& block);

}  // namespace rankmesh
