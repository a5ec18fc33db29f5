#include "calls/pickling.hpp"

#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr int kMostInspected = 256;
constexpr int kPickleProtocol = 5;

// Whether it is surely made of data alone. cloudpickle then writes just what pickle does, but takes
// several microseconds to set up. It gives up when `budget` items have been looked at.
bool is_plain_data(PyObject* object, int& budget) {
  if (--budget < 0) return false;
  if (object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
      PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) || PyBytes_CheckExact(object)) {
    return true;
  }
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    PyObject** const items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object),
                       [&](PyObject* item) { return is_plain_data(item, budget); });
  }
  if (PyDict_CheckExact(object)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
      if (!is_plain_data(key, budget) || !is_plain_data(value, budget)) return false;
    }
    return true;
  }
  return is_plain_numpy(object);
}

}  // namespace

nb::object pickle_object(nb::handle object, i64 max_bytes, nb::handle pickler) {
  int budget = kMostInspected;
  nb::object data = pickler.is_none() && is_plain_data(object.ptr(), budget)
                        ? callback<"dumps">(object, kPickleProtocol)
                        : callback<"pickle_fully">(object, pickler);
  const i64 bytes = PyBytes_GET_SIZE(data.ptr());
  if (bytes > max_bytes) raise_from_callback<"oversized_pickle">(bytes, max_bytes);
  return data;
}

nb::object unpickle(nb::handle data, nb::handle pickler) {
  const bool is_own = pickler.is_valid() && !pickler.is_none();
  return is_own ? call_method<"loads">(pickler, data) : callback<"loads">(data);
}

}  // namespace rankmesh
