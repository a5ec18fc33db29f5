#include "mpi/status.hpp"

#include "mpi/buffers.hpp"

namespace rankmesh::mpi {
namespace {

struct StatusFields {
  PyObject_HEAD i64 size_and_flag;  // Twice the bytes, plus one if the request was cancelled.
  int source, tag, error;
};
constexpr Py_ssize_t kFieldBytes = sizeof(i64) + 3 * sizeof(int);

PyTypeObject* status_type = nullptr;

StatusFields& fields_of(PyObject* status) { return *reinterpret_cast<StatusFields*>(status); }

PyObject* new_status(PyTypeObject* type, PyObject* arguments, PyObject* keywords) {
  static const char* names[] = {"status", nullptr};
  PyObject* other = Py_None;
  if ((keywords || PyTuple_GET_SIZE(arguments) > 0) &&
      !PyArg_ParseTupleAndKeywords(arguments, keywords, "|O:Status", const_cast<char**>(names),
                                   &other)) {
    return nullptr;
  }
  if (!is_status_or_none(other)) {
    return PyErr_Format(PyExc_TypeError, "expected MPI.Status, got %s", Py_TYPE(other)->tp_name);
  }
  PyObject* const made = type->tp_alloc(type, 0);
  if (!made) return nullptr;
  fill_status(made, kNothing);
  if (other != Py_None) {
    std::memcpy(&fields_of(made).size_and_flag, &fields_of(other).size_and_flag, kFieldBytes);
  }
  return made;
}

int export_fields(PyObject* self, Py_buffer* view, int flags) {
  return PyBuffer_FillInfo(view, self, &fields_of(self).size_and_flag, kFieldBytes, false, flags);
}

template <int StatusFields::* field>
PyObject* get_field(PyObject* self, auto*) {
  return PyLong_FromLong(fields_of(self).*field);
}

template <int StatusFields::* field>
int set_field(PyObject* self, PyObject* value, void*) {
  if (!value) return PyErr_SetString(PyExc_AttributeError, "a status keeps its fields"), -1;
  return PyArg_Parse(value, "i", &(fields_of(self).*field)) ? 0 : -1;
}

nb::object count_items(const Arguments& arguments) {
  if (!is_status(arguments.raw[0])) return {};
  i64 size = 1;
  if (arguments.at(0) != Py_None) {
    const Shared<Datatype>* const type = datatype_of(arguments.at(0));
    if (!type || (size = (*type)->size) == 0) return {};
  }
  const i64 bytes = fields_of(arguments.raw[0]).size_and_flag >> 1;
  return nb::int_(bytes % size == 0 ? bytes / size : kUndefined);
}

}  // namespace

bool is_status(PyObject* object) { return PyObject_TypeCheck(object, status_type); }

void fill_status(PyObject* status, Found found) {
  if (status == Py_None) return;
  if (found.tag > INT_MAX) {
    PyErr_Format(PyExc_OverflowError, "a status cannot hold the tag %lld", (long long)found.tag);
    throw nb::python_error();
  }
  StatusFields& fields = fields_of(status);
  fields.size_and_flag = 2 * found.bytes;
  fields.source = found.source;
  fields.tag = int(found.tag);
}

void clear_error(PyObject* status) {
  if (status != Py_None) fields_of(status).error = 0;
}

void bind_status(nb::module_& module) {
  using Fields = StatusFields;
  static PyGetSetDef properties[] = {
      {"source", get_field<&Fields::source>, set_field<&Fields::source>, nullptr, nullptr},
      {"tag", get_field<&Fields::tag>, set_field<&Fields::tag>, nullptr, nullptr},
      {"error", get_field<&Fields::error>, set_field<&Fields::error>, nullptr, nullptr},
      {}};
  static PyMethodDef methods[] = {
      {"Get_source", get_field<&Fields::source>, METH_NOARGS, "Get_source($self)\n--\n\n"},
      {"Get_tag", get_field<&Fields::tag>, METH_NOARGS, "Get_tag($self)\n--\n\n"},
      {"Get_error", get_field<&Fields::error>, METH_NOARGS, "Get_error($self)\n--\n\n"},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_status)},
                                {Py_bf_getbuffer, reinterpret_cast<void*>(export_fields)},
                                {Py_tp_doc, const_cast<char*>("MpiStatus(status=None)\n--\n\n")},
                                {Py_tp_getset, properties},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec{"rankmesh._native.MpiStatus", sizeof(Fields), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  const nb::object type = own(PyType_FromSpec(&spec));
  module.attr("MpiStatus") = type;
  status_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  define_handler("count", count_items);
}

}  // namespace rankmesh::mpi
