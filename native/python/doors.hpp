// A "door" stands in a class for one of a communicator's Python methods. It tries the shortcut with
// no Python frame at all, and leaves every other call to the method.
#pragma once

#include "python/handles.hpp"

namespace rankmesh {

constexpr int kMostDoorArguments = 4;

// Takes the communicator and the arguments, and may return NotImplemented.
using Entrance = nb::object (*)(TeamHandle&, nb::handle owner, PyObject* const* values);

// Of the arguments in `names`, the first so many may be passed by position.
nb::object make_door(nb::callable method, Entrance entrance, int positional,
                     std::initializer_list<const char*> names, nb::dict defaults);

}  // namespace rankmesh
