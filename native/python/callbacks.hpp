// Calling Python: the functions of rankmesh.comm.callbacks, and methods by name.
#pragma once

#include <algorithm>

#include "python/interpreter.hpp"

namespace rankmesh {

// Takes a new reference from Python's C interface.
inline nb::object own(void* result) {
  if (!result) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(result));
}

template <size_t kLength>
struct Name {
  constexpr Name(const char (&letters)[kLength]) { std::copy_n(letters, kLength, text); }
  char text[kLength];
};

template <Name name>
PyObject* interned() {
  static PyObject* const text = PyUnicode_InternFromString(name.text);
  return text;
}

template <Name name>
nb::object attribute(nb::handle object) {
  return own(PyObject_GetAttr(object.ptr(), interned<name>()));
}

template <class Value>
nb::object to_python(const Value& value) {
  if constexpr (std::is_base_of_v<nb::handle, Value>) {
    return value.is_valid() ? nb::borrow(value) : nb::none();
  } else {
    return nb::cast(value);
  }
}

// A null handle among the values is passed as None.
template <class... Values>
nb::object call_python(nb::handle function, const Values&... values) {
  const nb::object objects[] = {nb::object(), to_python(values)...};
  PyObject* arguments[std::size(objects)];
  std::ranges::transform(objects, arguments, [](nb::handle each) { return each.ptr(); });
  return own(guard_shutdown([&] {
    return PyObject_Vectorcall(function.ptr(), arguments + 1,
                               sizeof...(values) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr);
  }));
}

template <Name name, class... Values>
nb::object call_method(nb::handle object, const Values&... values) {
  return call_python(attribute<name>(object), values...);
}

[[gnu::noinline]] inline PyObject* look_up(const char* module, const char* name) {
  return nb::object(nb::module_::import_(module).attr(name)).release().ptr();
}

// Under the GIL, but not a guarded static: the import lets other threads in.
template <Name module, Name name>
nb::handle from_module() {
  static PyObject* found = nullptr;
  if (!found) [[unlikely]]
    found = look_up(module.text, name.text);
  return found;
}

template <Name name>
nb::handle from_callbacks() {
  return from_module<"rankmesh.comm.callbacks", name>();
}

template <Name name, class... Values>
nb::object callback(const Values&... values) {
  return call_python(from_callbacks<name>(), values...);
}

// An instance of a NamedTuple, without the Python frame of its constructor.
inline nb::object make_record(nb::handle type, std::initializer_list<nb::handle> fields) {
  auto* const tuple_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  nb::object made = own(tuple_type->tp_alloc(tuple_type, fields.size()));
  Py_ssize_t index = 0;
  for (nb::handle field : fields) PyTuple_SET_ITEM(made.ptr(), index++, field.inc_ref().ptr());
  return made;
}

// For a callback that only words an error.
template <Name name, class... Values>
[[noreturn]] void raise_from_callback(const Values&... values) {
  const nb::object error = callback<name>(values...);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace rankmesh
