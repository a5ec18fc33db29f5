// What an MPI.Request refers to. It is a Python object, and all zeros are a valid one.
#pragma once

#include "mpi/requests.hpp"

namespace rankmesh::mpi {

struct State {
  bool runs(const Shared<Invocation>& other) const { return invocation.is(other); }
  // The caller of these has a reference to the state.
  void list();
  void unlist();
  void end();            // Forgets what native code had of it.
  nb::object current();  // Its Activity, or null if it is inactive.

  PyObject_HEAD
      // While it is native it has an invocation, or else the core's request, or else is done.
      bool is_native;
  u8 traits;
  Shared<Invocation> invocation;
  PyObject *request, *activity, *put_back;
  PyObject *start, *method, *arguments;  // Of a persistent request: Python's way, and a handler's.
  PyObject* weak_references;
  State *next, *previous;
};

inline PyTypeObject* state_type = nullptr;

inline State& as_state(nb::handle object) { return *reinterpret_cast<State*>(object.ptr()); }

}  // namespace rankmesh::mpi
