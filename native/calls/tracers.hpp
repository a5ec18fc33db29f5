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

// Python is asked once about each of the last few types that were not JAX's.
inline bool belongs_to_jax(nb::handle array) {
  static PyObject* other_types[8];
  static size_t count = 0;
  if (array.is_none() || is_ndarray(array)) return false;
  if (std::ranges::find(other_types, array.type().ptr()) != std::end(other_types)) return false;
  if (callback<"belongs_to_jax">(array).is(Py_True)) return true;
  PyObject*& oldest = other_types[count++ % std::size(other_types)];
  Py_XSETREF(oldest, array.type().inc_ref().ptr());
  return false;
}

// Python is asked only if JAX's state is not the one under which it last traced nothing.
inline bool is_jax_tracing() {
  static PyObject *state = nullptr, *eager_value = nullptr;
  if (!state) state = callback<"trace_state">().release().ptr();
  const nb::object value = attribute<"value">(state);
  if (value.is(eager_value)) return false;
  if (callback<"is_tracing">().is(Py_True)) return true;
  Py_XSETREF(eager_value, value.inc_ref().ptr());
  return false;
}

// What the call gives if JAX is tracing it, and otherwise null.
[[gnu::noinline]] inline nb::object call_if_traced(const Arguments& arguments) {
  const Method& method = arguments.method;
  const bool is_on_arrays = method.family == Family::arrays;
  if (method.declines || !(is_on_arrays || method.family == Family::messages)) return {};
  const nb::handle x = arguments[Role::x], array = x.is_none() ? arguments[Role::out] : x;
  const bool is_barrier = is_on_arrays && !method.has(Role::x);
  if (!(is_barrier ? is_jax_tracing() : belongs_to_jax(array))) return {};
  const nb::object traced = callback<"traced_form">(nb::handle(method.body), array);
  if (traced.is_none()) return {};
  nb::object result = own(PyObject_Vectorcall(traced.ptr(), arguments.raw, arguments.flagged_count,
                                              arguments.keywords));
  return result.is(Py_NotImplemented) ? nb::object() : result;
}

}  // namespace rankmesh
