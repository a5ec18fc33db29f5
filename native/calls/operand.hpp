// A call's `x` or `out`: read into an Array, and kept alive for as long as the call needs it.
//
// NumPy's arrays and scalars, Python's numbers and PyTorch's tensors are read here if they are
// plainly acceptable. Anything else goes to Python's `as_input` or `as_output`, which have the
// rules, and which convert it or raise.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "arrays/array.hpp"

namespace rankmesh {

namespace nb = nanobind;

// Those of rankmesh.buffers.array_kinds.ArrayKind that native code tells apart.
enum ArrayKind : u8 {
  kNumpy = 0,
  kNumpyScalar = 1,
  kNumber = 2,
  kTorch = 3,
  kJax = 4,
  kOther = 9,
  kCuda = 10,
  kTree = 11
};

struct Limits {
  i64 max_bytes;
  bool is_lazy;  // A CUDA tensor is left on its device.
};

class Operand {
 public:
  void read(nb::handle object, Limits limits, Array& array);
  void read_out(nb::handle object, Limits limits, Array& array);
  // Of an `x` that is not sent, and may only say what kind of array the result is to be.
  void classify(nb::handle object);
  void take_pickle(nb::object bytes, Array& array);
  // The caller has laid an array over a part of that object's memory, or of the holder's if any.
  void take_part(nb::object object, nb::object its_holder) {
    given = std::move(object);
    holder = std::move(its_holder);
    is_part_ = true;
  }
  // From now on it stands for a copy in that dtype, or in its own.
  void copy(Array& array, nb::handle dtype = {});
  // For a call that goes on while the program does.
  void outlive_call();

  // Whether a result is to be its kind of array, and not the sender's. A placeholder such as 0 or
  // [], or bytes that were sent, say nothing about the kind wanted.
  bool decides_kind() const;

  nb::object ndarray(const Array& array) const;
  nb::object buffer(const Array& array) const;  // A rankmesh Buffer, or None.
  // Brings a CUDA tensor up to date, once the engine has filled its stand-in.
  void write_back(nb::handle part = Py_Ellipsis) const;

  nb::object given;   // As the caller passed it.
  nb::object holder;  // Has the memory, where `given` does not.
  u8 array_kind = kNumpy;

 private:
  bool read_number(nb::handle object, Array& array);
  void take_buffer(nb::object buffer, Array& array);

  bool holds_buffer_ = false, is_read_ = false, is_part_ = false;
};

// Of anything with `__index__` but a bool. False if it is not that, or does not fit.
bool read_any_integer(PyObject* object, i64& value);
inline bool read_short_int(PyObject* object, i64& value) {
  if (!PyLong_CheckExact(object)) return false;
  const auto* const number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030c0000
  if (!PyUnstable_Long_IsCompact(number)) return false;
  value = PyUnstable_Long_CompactValue(number);
#else
  if (Py_SIZE(object) < -1 || Py_SIZE(object) > 1) return false;
  value = Py_SIZE(object) * i64(number->ob_digit[0]);
#endif
  return true;
}
inline bool read_integer(PyObject* object, i64& value) {
  return read_short_int(object, value) || read_any_integer(object, value);
}
// One length for each rank. The first is false unless they are all there, and plainly lengths.
bool read_plain_counts(nb::handle object, int size, std::vector<i64>& counts);
void read_counts(nb::handle object, int size, const char* argument, std::vector<i64>& counts);
// A tuple of `length` items.
nb::object read_items(nb::handle object, const char* argument, size_t length, const char* per);

}  // namespace rankmesh
