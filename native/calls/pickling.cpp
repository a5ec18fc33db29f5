#include "calls/pickling.hpp"

#include "calls/plain_pickle.hpp"
#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr int kMostInspected = 256, kPickleProtocol = 5;

// cloudpickle takes several microseconds to set up, and data alone does not need it.
bool is_data_alone(PyObject* object, int& budget) {
  if (--budget < 0) return false;
  if (object == Py_None || PyBool_Check(object) || PyLong_CheckExact(object) ||
      PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) || PyBytes_CheckExact(object)) {
    return true;
  }
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    PyObject** const items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object),
                       [&](PyObject* item) { return is_data_alone(item, budget); });
  }
  if (!PyDict_CheckExact(object)) return is_plain_numpy(object);
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
    if (!is_data_alone(key, budget) || !is_data_alone(value, budget)) return false;
  }
  return true;
}

bool is_standard(nb::handle pickler) {
  return !pickler || pickler.is_none() || attribute<"_is_standard">(pickler).is(Py_True);
}

}  // namespace

nb::object pickle_object(nb::handle object, i64 max_bytes, nb::handle pickler) {
  nb::object data = is_standard(pickler) ? write_plain_pickle(object) : nb::object();
  if (int budget = kMostInspected; !data.is_valid()) {
    data = pickler.is_none() && is_data_alone(object.ptr(), budget)
               ? callback<"dumps">(object, kPickleProtocol)
               : callback<"pickle_fully">(object, pickler);
  }
  const i64 bytes = PyBytes_GET_SIZE(data.ptr());
  if (bytes > max_bytes) raise_from_callback<"oversized_pickle">(bytes, max_bytes);
  return data;
}

nb::object unpickle(std::string_view data, nb::handle pickler) {
  // A program's own `loads` may keep what it is given.
  if (!is_standard(pickler))
    return call_method<"loads">(pickler, nb::bytes(data.data(), data.size()));
  if (nb::object plain = read_plain_pickle(data); plain.is_valid()) return plain;
  return callback<"loads">(
      own(PyMemoryView_FromMemory(const_cast<char*>(data.data()), data.size(), PyBUF_READ)));
}

}  // namespace rankmesh
