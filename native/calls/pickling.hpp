// Objects as bytes and back. `pickler` is None, or an object with `dumps` and `loads`.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays/array.hpp"

namespace rankmesh {

namespace nb = nanobind;

nb::object pickle_object(nb::handle object, i64 max_bytes, nb::handle pickler);  // Gives bytes.
nb::object unpickle(std::string_view data, nb::handle pickler);

}  // namespace rankmesh
