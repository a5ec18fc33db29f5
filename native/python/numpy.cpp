#include "python/numpy.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <vector>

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

// Steals the reference to `dtype`.
nb::object new_array(PyArray_Descr* dtype, int ndim, const i64* shape, char* data,
                     const i64* strides = nullptr) {
  PyObject* made = PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, data,
                                        data ? NPY_ARRAY_WRITEABLE : 0, nullptr);
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

nb::object owned_by(nb::object array, nb::object owner) {
  if (PyArray_SetBaseObject(as_array(array), owner.release().ptr()) != 0) throw nb::python_error();
  return array;
}

}  // namespace

void import_numpy() {
  if (_import_array() < 0) throw nb::python_error();
}

bool is_ndarray(nb::handle object) { return PyArray_CheckExact(object.ptr()); }

Dtype plain_dtype(nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  return classify(reinterpret_cast<PyArray_Descr*>(dtype.ptr()));
}

bool read_plain(nb::handle object, Array& array) {
  if (!is_ndarray(object)) return false;
  array.dtype = classify(PyArray_DESCR(as_array(object)));
  read_layout(as_array(object), array);
  return array.dtype != Dtype::opaque;
}

bool read_plain_out(nb::handle object, Array& array) {
  return read_plain(object, array) &&
         PyArray_CHKFLAGS(as_array(object), NPY_ARRAY_WRITEABLE | NPY_ARRAY_C_CONTIGUOUS);
}

void read_buffer(nb::handle buffer, Array& array) {
  if (buffer.is_none()) return;
  const nb::object source = buffer[0];
  if (!PyArray_Check(source.ptr())) throw nb::type_error("expected a NumPy array");
  read_layout(as_array(source), array);
  array.dtype = nb::cast<Dtype>(buffer[1]);
  const auto text = nb::cast<nb::bytes>(buffer[2]);
  if (i64(text.size()) > kMaxDtypeText) throw nb::value_error("the dtype's text is too long");
  array.text.assign(text.c_str(), text.size());
  array.flavor = nb::cast<u8>(buffer[3]);
}

nb::object make_like(nb::handle like, Array& array) {
  PyArray_Descr* dtype = PyArray_DESCR(as_array(like));
  Py_INCREF(dtype);
  try {
    nb::object made = new_array(dtype, array.ndim, array.shape, nullptr);
    read_plain(made, array);
    return made;
  } catch (const nb::python_error&) {
    return {};
  }
}

bool has_builtin_dtype(const Array& array) { return kTypeNumbers[int(array.dtype)] != kNotBuiltin; }

nb::object wrap_block(const Array& array, Block block, nb::handle dtype) {
  auto* descriptor = dtype.is_valid() ? reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr())
                                      : PyArray_DescrFromType(kTypeNumbers[int(array.dtype)]);
  nb::object made = new_array(descriptor, array.ndim, array.shape, block.get());
  return owned_by(made, nb::capsule(block.release(), [](void* data) noexcept { std::free(data); }));
}

nb::object wrap_view(const Array& array, nb::handle owner) {
  static PyObject* bfloat16 = nullptr;
  if (!has_builtin_dtype(array) && !bfloat16) {
    const nb::object scalar = nb::module_::import_("ml_dtypes").attr("bfloat16");
    bfloat16 = reinterpret_cast<PyObject*>(PyArray_DescrFromTypeObject(scalar.ptr()));
    if (!bfloat16) throw nb::python_error();
  }
  auto* dtype = has_builtin_dtype(array) ? PyArray_DescrFromType(kTypeNumbers[int(array.dtype)])
                                         : reinterpret_cast<PyArray_Descr*>(Py_NewRef(bfloat16));
  return owned_by(new_array(dtype, array.ndim, array.shape, array.data, array.strides),
                  nb::borrow(owner));
}

nb::object wrap_bytes(char* data, i64 bytes, nb::capsule owner) {
  return owned_by(new_array(PyArray_DescrFromType(NPY_UINT8), 1, &bytes, data), std::move(owner));
}

nb::tuple form_of(Description description) {
  nb::list shape;
  for (const i64 extent : description.shape()) shape.append(extent);
  const std::string_view text = description.text();
  return nb::make_tuple(description.dtype(), nb::bytes(text.data(), text.size()),
                        description.flavor(), nb::tuple(shape));
}

nb::tuple form_of(const Array& array) {
  std::vector<i64> words(array.description_words() + 1);
  array.describe(words.data());
  return form_of(Description(words.data()));
}

}  // namespace rankmesh
