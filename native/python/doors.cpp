#include "python/doors.hpp"

#include <structmember.h>

namespace rankmesh {
namespace {

struct Door {
  PyObject_HEAD vectorcallfunc call;
  PyObject *method, *attributes;
  Entrance entrance;
  int positional, count;
  PyObject *names[kMostDoorArguments], *defaults[kMostDoorArguments];
};

// False if the call has an argument that only the method knows, or lacks one.
bool read_arguments(const Door& door, PyObject* const* given, Py_ssize_t count, PyObject* keywords,
                    PyObject** values) {
  if (count > door.positional) return false;
  for (int index = 0; index < door.count; ++index) {
    values[index] = index < count ? given[index] : door.defaults[index];
  }
  for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
    const auto* name =
        std::find(door.names + count, door.names + door.count, PyTuple_GET_ITEM(keywords, at));
    if (name == door.names + door.count) return false;
    values[name - door.names] = given[count + at];
  }
  return std::find(values, values + door.count, nullptr) == values + door.count;
}

PyObject* enter(PyObject* self, PyObject* const* arguments, size_t flagged_count,
                PyObject* keywords) {
  static PyObject* const attribute = PyUnicode_InternFromString("_shortcuts");
  static PyObject* const team_type = nb::type<TeamHandle>().ptr();
  const Door& door = *reinterpret_cast<Door*>(self);
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  PyObject* values[kMostDoorArguments];
  if (count > 0 && read_arguments(door, arguments + 1, count - 1, keywords, values)) {
    const nb::object team = nb::steal(PyObject_GetAttr(arguments[0], attribute));
    if (!team.is_valid()) return nullptr;
    if (team.type().is(team_type)) try {
        nb::object result = door.entrance(*nb::inst_ptr<TeamHandle>(team), arguments[0], values);
        if (!result.is(Py_NotImplemented)) return result.release().ptr();
      } catch (nb::python_error& error) {
        error.restore();
        return nullptr;
      } catch (const std::bad_alloc&) {
        return PyErr_NoMemory();
      } catch (const std::exception& error) {
        PyErr_SetString(PyExc_OSError, error.what());
        return nullptr;
      }
  }
  return PyObject_Vectorcall(door.method, arguments, flagged_count, keywords);
}

PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyTypeObject* door_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Door, call), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Door, attributes), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec{"rankmesh._native.Door", sizeof(Door), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                              Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                              Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          slots};
  static PyObject* const type = PyType_FromSpec(&spec);
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

// Doors belong to classes, and like them last as long as the process.
nb::object make_door(nb::callable method, Entrance entrance, int positional,
                     std::initializer_list<const char*> names, nb::dict defaults) {
  const nb::object made = nb::steal(PyType_GenericAlloc(door_type(), 0));
  if (!made.is_valid()) throw nb::python_error();
  Door& door = *reinterpret_cast<Door*>(made.ptr());
  door.call = enter;
  door.method = method.release().ptr();
  door.entrance = entrance;
  door.positional = positional;
  for (const char* name : names) {
    door.names[door.count] = PyUnicode_InternFromString(name);
    door.defaults[door.count++] = Py_XNewRef(PyDict_GetItemString(defaults.ptr(), name));
  }
  return made;
}

}  // namespace rankmesh
