#include "calls/operand.hpp"

#include <nanobind/stl/vector.h>

#include "messages/wire.hpp"
#include "python/callbacks.hpp"
#include "python/numpy.hpp"
#include "python/torch.hpp"

namespace rankmesh {
namespace {

bool is_list_or_tuple(nb::handle object, size_t length) {
  return (PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr())) &&
         size_t(PySequence_Fast_GET_SIZE(object.ptr())) == length;
}

bool is_exact_number(PyObject* object) {
  return PyFloat_CheckExact(object) || PyLong_CheckExact(object) || PyBool_Check(object) ||
         PyComplex_CheckExact(object);
}

}  // namespace

bool read_plain_counts(nb::handle object, int size, std::vector<i64>& counts) {
  counts.resize(size);
  if (is_list_or_tuple(object, size)) {
    for (int rank = 0; rank < size; ++rank) {
      // An item's `__index__` may change the list.
      const nb::object item = own(PySequence_GetItem(object.ptr(), rank));
      if (!read_integer(item.ptr(), counts[rank])) return false;
    }
  } else {
    Array array;
    if (!(read_ndarray(object, array) || read_torch_tensor(object, array)) || array.ndim != 1 ||
        array.shape[0] != size || (array.dtype != Dtype::int64 && array.dtype != Dtype::int32)) {
      return false;
    }
    for (int rank = 0; rank < size; ++rank) {
      const char* const item = array.data + rank * array.strides[0];
      counts[rank] = array.dtype == Dtype::int64 ? read_as<i64>(item) : read_as<i32>(item);
    }
  }
  return std::ranges::all_of(counts, [&](i64 n) { return 0 <= n && n <= INT64_MAX / size; });
}

// Floats are read where they are, since they never change.
bool Operand::read_number(nb::handle object, Array& array) {
  static char truths[] = {0, 1};
  PyObject* const number = object.ptr();
  if (PyFloat_CheckExact(number)) {
    array.dtype = Dtype::float64;
    array.data = reinterpret_cast<char*>(&reinterpret_cast<PyFloatObject*>(number)->ob_fval);
  } else if (i64 value; PyLong_CheckExact(number) && read_integer(number, value)) {
    holder = own(PyBytes_FromStringAndSize(reinterpret_cast<char*>(&value), sizeof value));
    array.dtype = Dtype::int64;
    array.data = PyBytes_AS_STRING(holder.ptr());
  } else if (PyBool_Check(number)) {
    array.dtype = Dtype::boolean;
    array.data = &truths[number == Py_True];
  } else if (PyComplex_CheckExact(number)) {
    array.dtype = Dtype::complex128;
    array.data = reinterpret_cast<char*>(&reinterpret_cast<PyComplexObject*>(number)->cval);
  } else {
    return false;
  }
  array.itemsize = kItemsize[int(array.dtype)];
  array.ndim = 0;
  return true;
}

void Operand::take_buffer(nb::object buffer, Array& array) {
  read_buffer(holder = std::move(buffer), array);
  array_kind = array.array_kind;
  holds_buffer_ = true;
}

void Operand::read(nb::handle object, Limits limits, Array& array) {
  given = nb::borrow(object);
  is_read_ = true;
  const int found = read_ndarray(object, array)        ? kNumpy
                    : read_number(object, array)       ? kNumber
                    : read_torch_tensor(object, array) ? kTorch
                    : read_numpy_scalar(object, array) ? kNumpyScalar
                                                       : -1;
  if (found >= 0 && array.bytes() <= limits.max_bytes) {
    array.array_kind = array_kind = u8(found);
  } else {
    take_buffer(callback<"as_input">(object, limits.max_bytes, nb::str("x"), limits.is_lazy),
                array);
  }
  if (array_kind == kTorch || array_kind == kCuda) check_recording(object, array, false);
}

void Operand::read_out(nb::handle object, Limits limits, Array& array) {
  given = nb::borrow(object);
  is_read_ = true;
  const int found = read_ndarray(object, array) && is_writable_whole(object) ? kNumpy
                    : read_torch_tensor(object, array)                       ? kTorch
                                                                             : -1;
  if (found >= 0 && array.bytes() <= limits.max_bytes && has_nested_strides(array)) {
    array.array_kind = array_kind = u8(found);
    if (found == kTorch) note_written(object);
  } else {
    take_buffer(callback<"as_output">(object, limits.max_bytes, nb::str("out"), limits.is_lazy),
                array);
  }
  if (array_kind == kTorch || array_kind == kCuda) check_recording(object, array, true);
}

void Operand::classify(nb::handle object) {
  if (object.is_none()) return;
  given = nb::borrow(object);
  Array array;
  array_kind = is_ndarray(object)                 ? u8(kNumpy)
               : is_exact_number(object.ptr())    ? u8(kNumber)
               : is_numpy_scalar(object)          ? u8(kNumpyScalar)
               : read_torch_tensor(object, array) ? u8(kTorch)
                                                  : nb::cast<u8>(callback<"array_kind_of">(object));
}

void Operand::take_pickle(nb::object bytes, Array& array) {
  holder = std::move(bytes);
  array.dtype = Dtype::pickle;
  array.itemsize = array.ndim = 1;
  array.shape[0] = PyBytes_GET_SIZE(holder.ptr());
  array.lay_over(PyBytes_AS_STRING(holder.ptr()));
}

void Operand::copy(Array& array, nb::handle dtype) {
  const nb::object original = ndarray(array);
  holder = copy_as(original, dtype.is_valid() ? dtype : dtype_of(original));
  holds_buffer_ = false;
  read_ndarray(holder, array);
}

void Operand::outlive_call() {
  if (array_kind == kTorch && is_read_ && !holder.is_valid()) holder = storage_of(given);
}

bool Operand::decides_kind() const {
  if (!given.is_valid()) return false;
  if (array_kind == kOther) return PyObject_HasAttr(given.ptr(), interned<"__array_namespace__">());
  return array_kind == kNumpy || array_kind == kTorch || array_kind == kJax || array_kind == kCuda;
}

nb::object Operand::ndarray(const Array& array) const {
  if (holds_buffer_) return holder[0];
  const nb::object& owner = holder.is_valid() ? holder : given;
  return is_ndarray(owner) && !is_part_ ? owner : wrap_view(array, owner);
}

nb::object Operand::buffer(const Array& array) const {
  if (!array) return nb::none();
  if (holds_buffer_) return holder;
  const nb::bytes text(array.text.data(), array.text.size());
  return make_record(from_callbacks<"Buffer">(), {ndarray(array), nb::cast(array.dtype), text,
                                                  nb::int_(array_kind), nb::none()});
}

void Operand::write_back(nb::handle part) const {
  if (holds_buffer_ && array_kind == kCuda) call_method<"write_back">(holder, part);
}

bool read_any_integer(PyObject* object, i64& value) {
  nb::object index;
  if (!PyLong_CheckExact(object)) {
    if (!PyIndex_Check(object) || PyBool_Check(object) || is_numpy_bool(object)) return false;
    index = nb::steal(object = PyNumber_Index(object));
    if (!object && !PyErr_ExceptionMatches(PyExc_TypeError)) throw nb::python_error();
    if (!object) return PyErr_Clear(), false;
  }
  int overflow;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return !overflow;
}

void read_counts(nb::handle object, int size, const char* argument, std::vector<i64>& counts) {
  if (read_plain_counts(object, size, counts)) return;
  counts = nb::cast<std::vector<i64>>(callback<"counts_of">(object, size, nb::str(argument)));
}

nb::object read_items(nb::handle object, const char* argument, size_t length, const char* per) {
  const nb::object items =
      is_list_or_tuple(object, length)
          ? nb::borrow(object)
          : callback<"listed">(object, nb::str(argument), length, nb::str(per));
  return own(PySequence_Tuple(items.ptr()));  // Nobody can change that while it is read.
}

}  // namespace rankmesh
