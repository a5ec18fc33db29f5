// The methods of the mpi4py adapter, entered with no Python frame.
//
// Each has a "handler", which takes the arguments that are plainly right and runs them on the
// core's plans. For any others it "declines", with nothing started, and the method's Python body
// runs. That body has the rules and words the errors. See rankmesh/MPI/entries.py.
#pragma once

#include <structmember.h>

#include "calls/method.hpp"
#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh::mpi {

// As in rankmesh/MPI/constants.py.
constexpr int kProcNull = -1, kAnySource = -2, kRoot = -3, kMpiAnyTag = -1, kUndefined = -32766;

// Gives null to decline. `raw[0]` is `self`, and `at(0)` the parameter after it.
using Handler = nb::object (*)(const Arguments&);
constexpr int kQuery = -1;  // The variant of a call that involves no other rank.
// Python then finds it by that name.
void define_handler(const char* name, Handler handler);
Handler find_handler(const char* name);
// Runs only the handler of such a method, on a tuple of all its arguments.
nb::object try_handler(nb::handle method, nb::handle arguments);

// A handler gives a request as its bare state, which is all that a persistent request needs. This
// makes an MPI.Request of that, and leaves any other result as it is.
nb::object as_handle(nb::object result);

template <Name name>
nb::handle from_adapter() {
  return from_module<"rankmesh.MPI.callbacks", name>();
}

template <Name name>
PyTypeObject* adapter_class() {
  return reinterpret_cast<PyTypeObject*>(from_adapter<name>().ptr());
}

// An attribute that its class has in `__slots__`, by the name of its descriptor. It may be null.
template <Name descriptor>
PyObject*& slot_of(PyObject* object) {
  const auto* member = reinterpret_cast<PyMemberDescrObject*>(from_adapter<descriptor>().ptr());
  return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member->d_member->offset);
}

// What a handle of that class refers to. Null for a null handle, or for anything else.
template <Name family>
PyObject* state_of(PyObject* handle) {
  if (!PyObject_TypeCheck(handle, adapter_class<family>())) return nullptr;
  PyObject* const state = slot_of<"STATE_SLOT">(handle);
  return state == Py_None ? nullptr : state;
}

// What the `describe` of a state that is `Described` has made, which is asked for once. It is null
// for as long as that gives None, and lasts as long as the state.
PyObject* ask_for_description(PyObject* state, nb::handle type);
template <class Native>
[[gnu::always_inline]] inline Native* description_of(PyObject* state) {
  if (!state) return nullptr;
  PyObject* known = slot_of<"DESCRIPTION_SLOT">(state);
  if (!known) [[unlikely]]
    known = ask_for_description(state, nb::type<Native>());
  return known ? nb::inst_ptr<Native>(known) : nullptr;
}

// Of an int or one of NumPy's, for which no code of the program's runs.
inline bool read_plain_integer(PyObject* object, i64& value) {
  return read_short_int(object, value) ||
         ((PyLong_CheckExact(object) || (is_numpy_scalar(object) && is_plain_numpy(object))) &&
          read_any_integer(object, value));
}

void bind_entries(nb::module_& module);
void bind_buffers(nb::module_& module);
void bind_comm(nb::module_& module);
void bind_requests(nb::module_& module);
void bind_status(nb::module_& module);
void bind_windows(nb::module_& module);
void define_collectives();
void define_completion();
void define_exchanges();
void define_messages(nb::module_& module);

}  // namespace rankmesh::mpi
