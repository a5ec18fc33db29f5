// Noticing a call that JAX is tracing, which rankmesh/comm/jit then records in place of running it.
#pragma once

#include "calls/method.hpp"
#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh {

// It looks again only when the number of modules has changed.
inline bool is_jax_imported() {
  static PyObject* const modules = Py_NewRef(PyImport_GetModuleDict());
  static Py_ssize_t counted = 0;
  static bool is_imported = false;
  if (is_imported || counted == PyDict_GET_SIZE(modules)) return is_imported;
  counted = PyDict_GET_SIZE(modules);
  const PyObject* const found = PyDict_GetItem(modules, interned<"jax">());
  return is_imported = found && found != Py_None;
}

// What the call gives if JAX is tracing it, and otherwise null.
[[gnu::noinline]] inline nb::object call_if_traced(const Arguments& arguments) {
  static PyObject* plain_type = nullptr;  // The last that proved not to be one of JAX's.
  const Method& method = arguments.method;
  const bool is_on_arrays = method.family == Family::arrays;
  if (method.declines || !(is_on_arrays || method.family == Family::messages)) return {};
  const nb::handle x = arguments[Role::x], array = x.is_none() ? arguments[Role::out] : x;
  const bool is_barrier = is_on_arrays && !method.has(Role::x);
  if (!is_barrier) {
    if (array.is_none() || is_ndarray(array) || array.type().is(plain_type)) return {};
    if (!callback<"belongs_to_jax">(array).is(Py_True)) {
      Py_XSETREF(plain_type, array.type().inc_ref().ptr());
      return {};
    }
  }
  const nb::object traced = callback<"traced_form">(nb::handle(method.body), array);
  if (traced.is_none()) return {};
  nb::object result = own(PyObject_Vectorcall(traced.ptr(), arguments.raw, arguments.flagged_count,
                                              arguments.keywords));
  return result.is(Py_NotImplemented) ? nb::object() : result;
}

}  // namespace rankmesh
