#include "calls/pickling.hpp"

#include <marshal.h>

#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr int kMostInspected = 256;
constexpr i64 kLongestMarshalled = kMiB;  // marshal counts in 32 bits.
constexpr int kPickleProtocol = 5, kMarshalVersion = 4;
constexpr char kPickleStart = '\x80';  // No marshalled object starts with it.

// Follows what is marshalled in place of a front end's pickler, since another rank's may have any
// format. marshal ignores it.
constexpr std::string_view kMarshalled("\0\xffmarsh\0", 8);

// Most objects that programs send are small and made of data alone. cloudpickle takes several
// microseconds to set up, and pickle one, so each goes to the quickest that rebuilds it exactly.
struct Inspection {
  bool is_plain_data(PyObject* object);

  int budget = kMostInspected;  // Of items to look at.
  bool has_numpy = false;
};

bool Inspection::is_plain_data(PyObject* object) {
  if (--budget < 0) return false;
  if (object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
      PyFloat_CheckExact(object)) {
    return true;
  }
  if (PyUnicode_CheckExact(object)) return PyUnicode_GET_LENGTH(object) <= kLongestMarshalled;
  if (PyBytes_CheckExact(object)) return PyBytes_GET_SIZE(object) <= kLongestMarshalled;
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    PyObject** const items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object),
                       [&](PyObject* item) { return is_plain_data(item); });
  }
  if (PyDict_CheckExact(object)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
      if (!is_plain_data(key) || !is_plain_data(value)) return false;
    }
    return true;
  }
  has_numpy = true;
  return is_plain_numpy(object);
}

nb::object with_suffix(nb::object bytes, std::string_view suffix) {
  const Py_ssize_t length = PyBytes_GET_SIZE(bytes.ptr());
  nb::object longer = own(PyBytes_FromStringAndSize(nullptr, length + suffix.size()));
  std::ranges::copy(
      suffix, std::copy_n(PyBytes_AS_STRING(bytes.ptr()), length, PyBytes_AS_STRING(longer.ptr())));
  return longer;
}

}  // namespace

nb::object pickle_object(nb::handle object, i64 max_bytes, nb::handle pickler) {
  Inspection inspection;
  nb::object data;
  const bool is_own = pickler.is_none();
  if (!(is_own || attribute<"_is_standard">(pickler).is(Py_True)) ||
      !inspection.is_plain_data(object.ptr()) || (inspection.has_numpy && !is_own)) {
    data = callback<"pickle_fully">(object, pickler);
  } else if (inspection.has_numpy) {
    data = callback<"dumps">(object, kPickleProtocol);
  } else {
    data = own(PyMarshal_WriteObjectToString(object.ptr(), kMarshalVersion));
    if (!is_own) data = with_suffix(std::move(data), kMarshalled);
  }
  const i64 bytes = PyBytes_GET_SIZE(data.ptr());
  if (bytes > max_bytes) raise_from_callback<"oversized_pickle">(bytes, max_bytes);
  return data;
}

nb::object unpickle(std::string_view data, nb::handle pickler) {
  // A program's own `loads` may keep what it is given.
  if (pickler && !pickler.is_none() && !data.ends_with(kMarshalled)) {
    return call_method<"loads">(pickler, nb::bytes(data.data(), data.size()));
  }
  if (!data.starts_with(kPickleStart)) {
    return own(PyMarshal_ReadObjectFromString(data.data(), data.size()));
  }
  return callback<"loads">(
      own(PyMemoryView_FromMemory(const_cast<char*>(data.data()), data.size(), PyBUF_READ)));
}

}  // namespace rankmesh
