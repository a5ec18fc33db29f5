// The fields of an MPI.Status.
#pragma once

#include "calls/invocation.hpp"
#include "mpi/entry.hpp"

namespace rankmesh::mpi {

constexpr Found kNothing{kAnySource, kMpiAnyTag, 0}, kFromNobody{kProcNull, kMpiAnyTag, 0};

bool is_status(PyObject* object);
inline bool is_status_or_none(PyObject* object) { return object == Py_None || is_status(object); }
// Both do nothing to None.
void fill_status(PyObject* status, Found found);
void clear_error(PyObject* status);

}  // namespace rankmesh::mpi
