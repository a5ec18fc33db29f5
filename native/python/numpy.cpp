#include "python/numpy.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <vector>

#include "python/callbacks.hpp"

namespace rankmesh {
namespace {

static_assert(NPY_MAXDIMS <= kMaxDims && sizeof(npy_intp) == sizeof(i64));

constexpr int kNotBuiltin = -1;
// By Dtype.
constexpr int kTypeNumbers[] = {kNotBuiltin, NPY_BOOL,    NPY_INT8,    NPY_INT16,   NPY_INT32,
                                NPY_INT64,   NPY_UINT8,   NPY_UINT16,  NPY_UINT32,  NPY_UINT64,
                                NPY_HALF,    kNotBuiltin, NPY_FLOAT32, NPY_FLOAT64, NPY_CFLOAT,
                                NPY_CDOUBLE, kNotBuiltin, kNotBuiltin};

constexpr auto kByTypeNumber = [] {
  std::array<Dtype, NPY_NTYPES_LEGACY> table;
  table.fill(Dtype::opaque);
  for (size_t code = 0; code < std::size(kTypeNumbers); ++code) {
    if (kTypeNumbers[code] != kNotBuiltin) table[kTypeNumbers[code]] = Dtype(code);
  }
  table[NPY_LONGLONG] = Dtype::int64;
  table[NPY_ULONGLONG] = Dtype::uint64;
  return table;
}();

PyArrayObject* as_array(nb::handle object) {
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

Dtype classify(PyArray_Descr* dtype) {
  if (!PyArray_ISNBO(dtype->byteorder)) return Dtype::opaque;
  if (unsigned(dtype->type_num) < kByTypeNumber.size()) return kByTypeNumber[dtype->type_num];
  return std::strcmp(dtype->typeobj->tp_name, "ml_dtypes.bfloat16") == 0 ? Dtype::bfloat16
                                                                         : Dtype::opaque;
}

void read_layout(PyArrayObject* source, Array& array) {
  array.data = PyArray_BYTES(source);
  array.itemsize = PyArray_ITEMSIZE(source);
  array.ndim = PyArray_NDIM(source);
  for (int axis = 0; axis < array.ndim; ++axis) {
    array.shape[axis] = PyArray_DIM(source, axis);
    array.strides[axis] = PyArray_STRIDE(source, axis);
  }
}

PyArray_Descr* as_descriptor(nb::handle dtype) {
  return reinterpret_cast<PyArray_Descr*>(dtype.ptr());
}

nb::object builtin_dtype(int type_number) {
  load_numpy();
  return own(PyArray_DescrFromType(type_number));
}

// The unusual dtype that was last described or rebuilt, since a loop keeps using the same one.
struct KnownDtype {
  // A program may rename the fields of a dtype, which gives it another tuple of names.
  bool is(PyArray_Descr* other) const {
    return dtype.is(reinterpret_cast<PyObject*>(other)) && names.is(PyDataType_NAMES(other));
  }
  void set(nb::handle other, std::string_view its_text) {
    const KnownDtype before = std::move(*this);
    *this = {nb::borrow(other), nb::borrow(PyDataType_NAMES(as_descriptor(other))),
             std::string(its_text)};
  }

  nb::object dtype, names;
  std::string text;
};
KnownDtype& last_read = *new KnownDtype;
KnownDtype& last_rebuilt = *new KnownDtype;

[[gnu::noinline]] void describe_unusual(nb::handle dtype, std::string& text) {
  text = last_read.text;
  if (last_read.is(as_descriptor(dtype))) return;
  const auto encoded = nb::cast<nb::bytes>(callback<"encode_dtype">(dtype)[1]);
  last_read.set(dtype, text.assign(encoded.c_str(), encoded.size()));
}

nb::object new_array(nb::handle dtype, int ndim, const i64* shape, char* data,
                     const i64* strides = nullptr) {
  load_numpy();
  return own(PyArray_NewFromDescr(&PyArray_Type, as_descriptor(dtype.inc_ref()), ndim, shape,
                                  strides, data, data ? NPY_ARRAY_WRITEABLE : 0, nullptr));
}

nb::object owned_by(nb::object array, nb::object owner) {
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) != 0) throw nb::python_error();
  return array;
}

}  // namespace

void load_numpy() {
  if (!PyArray_API && _import_array() < 0) throw nb::python_error();
}

bool is_ndarray(nb::handle object) { return PyArray_API && PyArray_CheckExact(object.ptr()); }

bool is_any_ndarray(nb::handle object) { return PyArray_API && PyArray_Check(object.ptr()); }

bool is_numpy_scalar(nb::handle object) {
  return PyArray_API && PyArray_IsScalar(object.ptr(), Generic);
}

bool is_numpy_bool(nb::handle object) {
  return PyArray_API && Py_IS_TYPE(object.ptr(), &PyBoolArrType_Type);
}

bool is_plain_numpy(nb::handle object) {
  if (is_ndarray(object)) {
    PyArray_Descr* const dtype = PyArray_DESCR(as_array(object));
    return PyDataType_ISNUMBER(dtype) && !PyDataType_METADATA(dtype);
  }
  const bool is_own_type = !(Py_TYPE(object.ptr())->tp_flags & Py_TPFLAGS_HEAPTYPE);
  return PyArray_API && is_own_type &&
         (PyArray_IsScalar(object.ptr(), Number) || is_numpy_bool(object));
}

Dtype plain_dtype(nb::handle dtype) {
  load_numpy();
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  return classify(as_descriptor(dtype));
}

nb::handle dtype_of(nb::handle ndarray) {
  return reinterpret_cast<PyObject*>(PyArray_DESCR(as_array(ndarray)));
}

nb::object dtype_of(const Array& array) {
  if (has_builtin_dtype(array)) return builtin_dtype(kTypeNumbers[int(array.dtype)]);
  if (array.dtype == Dtype::pickle) return builtin_dtype(NPY_UINT8);
  load_numpy();
  const KnownDtype& known = last_rebuilt;
  if (array.dtype == Dtype::opaque && known.text == array.text &&
      known.is(as_descriptor(known.dtype))) {
    return known.dtype;
  }
  nb::object dtype =
      callback<"decode_dtype">(array.dtype, nb::bytes(array.text.data(), array.text.size()));
  if (array.dtype == Dtype::opaque) last_rebuilt.set(dtype, array.text);
  return dtype;
}

nb::object object_dtype() { return builtin_dtype(NPY_OBJECT); }

bool read_ndarray(nb::handle object, Array& array) {
  if (!is_ndarray(object)) return false;
  PyArray_Descr* const dtype = PyArray_DESCR(as_array(object));
  array.dtype = classify(dtype);
  if (array.dtype != Dtype::opaque) {
    if (!array.text.empty()) array.text.clear();
  } else {
    if (PyDataType_REFCHK(dtype)) return false;
    describe_unusual(dtype_of(object), array.text);
  }
  read_layout(as_array(object), array);
  return true;
}

void read_array(nb::handle ndarray, Array& array) {
  if (!read_ndarray(ndarray, array)) throw nb::type_error("expected a NumPy array of data");
}

bool read_numpy_scalar(nb::handle object, Array& array) {
  if (!is_numpy_scalar(object)) return false;
  const nb::object dtype = own(PyArray_DescrFromScalar(object.ptr()));
  array.dtype = classify(as_descriptor(dtype));
  if (!has_builtin_dtype(array)) return false;
  // Each of these scalars keeps its value right behind the object's head.
  static_assert(offsetof(PyCDoubleScalarObject, obval) == sizeof(PyObject));
  array.data = reinterpret_cast<char*>(object.ptr() + 1);
  array.itemsize = kItemsize[int(array.dtype)];
  array.ndim = 0;
  return true;
}

bool read_plain(nb::handle object, Array& array) {
  load_numpy();
  return read_ndarray(object, array) && array.dtype != Dtype::opaque;
}

bool read_plain_out(nb::handle object, Array& array) {
  return read_plain(object, array) &&
         PyArray_CHKFLAGS(as_array(object), NPY_ARRAY_WRITEABLE | NPY_ARRAY_C_CONTIGUOUS);
}

void read_buffer(nb::handle buffer, Array& array) {
  if (buffer.is_none()) return;
  load_numpy();
  const nb::object source = buffer[0];
  if (!PyArray_Check(source.ptr())) throw nb::type_error("expected a NumPy array");
  read_layout(as_array(source), array);
  array.dtype = nb::cast<Dtype>(buffer[1]);
  const auto text = nb::cast<nb::bytes>(buffer[2]);
  if (i64(text.size()) > kMaxDtypeText) throw nb::value_error("the dtype's text is too long");
  array.text.assign(text.c_str(), text.size());
  array.array_kind = nb::cast<u8>(buffer[3]);
}

bool read_memory(nb::handle object, Memory& memory) {
  if (!is_ndarray(object)) return false;
  PyArrayObject* const array = as_array(object);
  memory = {PyArray_BYTES(array), PyArray_ITEMSIZE(array), classify(PyArray_DESCR(array)),
            bool(PyArray_ISWRITEABLE(array))};
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) memory.bytes *= PyArray_DIM(array, axis);
  return PyArray_ISONESEGMENT(array) && !PyDataType_REFCHK(PyArray_DESCR(array));
}

bool is_writable_whole(nb::handle ndarray) {
  PyArrayObject* const array = as_array(ndarray);
  if (!PyArray_ISWRITEABLE(array)) return false;
  if (!PyDataType_HASFIELDS(PyArray_DESCR(array))) return true;
  PyObject* const base = PyArray_BASE(array);
  return !base || (is_ndarray(base) && dtype_of(base).is(dtype_of(ndarray)) &&
                   !PyArray_BASE(as_array(base)));
}

nb::object make_ndarray(nb::handle dtype, Array& array) {
  nb::object made = new_array(dtype, array.ndim, array.shape, nullptr);
  read_ndarray(made, array);
  return made;
}

nb::object make_numpy_scalar(const Array& array) {
  const nb::object dtype = dtype_of(array);
  return own(PyArray_Scalar(array.data, as_descriptor(dtype), nullptr));
}

nb::object copy_as(nb::handle ndarray, nb::handle dtype) {
  return own(PyArray_CastToType(as_array(ndarray), as_descriptor(dtype.inc_ref()), false));
}

void copy_into(nb::handle target, nb::handle source) {
  if (PyArray_CopyInto(as_array(target), as_array(source)) != 0) throw nb::python_error();
}

bool has_builtin_dtype(const Array& array) { return kTypeNumbers[int(array.dtype)] != kNotBuiltin; }

nb::object wrap_block(const Array& array, Block& block, nb::handle dtype) {
  nb::object made = new_array(dtype, array.ndim, array.shape, block.get());
  nb::object owner = own(PyCapsule_New(block.get(), nullptr, [](PyObject* capsule) {
    std::free(PyCapsule_GetPointer(capsule, nullptr));
  }));
  static_cast<void>(block.release());
  return owned_by(made, std::move(owner));
}

nb::object wrap_view(const Array& array, nb::handle owner) {
  return owned_by(new_array(dtype_of(array), array.ndim, array.shape, array.data, array.strides),
                  nb::borrow(owner));
}

nb::object wrap_bytes(char* data, i64 bytes, nb::capsule owner) {
  return owned_by(new_array(builtin_dtype(NPY_UINT8), 1, &bytes, data), std::move(owner));
}

nb::object wrap_bytes_as(nb::handle subclass, char* data, i64 bytes, nb::handle owner) {
  PyArray_Descr* const dtype = as_descriptor(builtin_dtype(NPY_UINT8).release());
  return owned_by(own(PyArray_NewFromDescr(reinterpret_cast<PyTypeObject*>(subclass.ptr()), dtype,
                                           1, &bytes, nullptr, data, NPY_ARRAY_WRITEABLE, nullptr)),
                  nb::borrow(owner));
}

nb::tuple spec_of(Description description) {
  nb::list shape;
  for (const i64 extent : description.shape()) shape.append(extent);
  const std::string_view text = description.text();
  return nb::make_tuple(description.dtype(), nb::bytes(text.data(), text.size()),
                        description.array_kind(), nb::tuple(shape));
}

nb::tuple spec_of(const Array& array) {
  std::vector<i64> words(array.description_words() + 1);
  array.describe(words.data());
  return spec_of(Description(words.data()));
}

}  // namespace rankmesh
