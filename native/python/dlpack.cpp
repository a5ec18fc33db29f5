#include "python/dlpack.hpp"

#include <nanobind/ndarray.h>

namespace rankmesh {
namespace {

namespace nb = nanobind;
using nb::dlpack::dltensor;
using nb::dlpack::dtype_code;

// The start of DLPackExchangeAPI, which is the same in every version 1.x.
struct ExchangeTable {
  u32 major_version, minor_version;
  const void* older_table;
  const void* unused_functions[3];
  int (*describe)(void* object, dltensor* out);
};

const ExchangeTable* table_of(nb::handle type) {
  // Under the GIL. The reference keeps another type from taking the address.
  static PyObject* last_type = nullptr;
  static const ExchangeTable* last_table = nullptr;
  if (type.ptr() != last_type) {
    const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
    constexpr const char* kName = "dlpack_exchange_api";
    last_table = PyCapsule_IsValid(capsule.ptr(), kName)
                     ? static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName))
                     : nullptr;
    Py_XSETREF(last_type, Py_NewRef(type.ptr()));
  }
  return last_table && last_table->major_version == 1 && last_table->describe ? last_table
                                                                              : nullptr;
}

Dtype dtype_of(nb::dlpack::dtype dtype) {
  const auto among = [&](std::initializer_list<Dtype> family) {
    const auto found = std::ranges::find_if(
        family, [&](Dtype each) { return 8 * kItemsize[int(each)] == dtype.bits; });
    return found == family.end() || dtype.lanes != 1 ? Dtype::opaque : *found;
  };
  using enum Dtype;
  switch (dtype_code(dtype.code)) {
    case dtype_code::Float:
      return among({float32, float64, float16});
    case dtype_code::Bfloat:
      return among({bfloat16});
    case dtype_code::Int:
      return among({int64, int32, int16, int8});
    case dtype_code::UInt:
      return among({uint8, uint16, uint32, uint64});
    case dtype_code::Complex:
      return among({complex64, complex128});
    case dtype_code::Bool:
      return among({boolean});
    default:
      return opaque;
  }
}

}  // namespace

bool read_tensor(nb::handle object, Array& array) {
  const ExchangeTable* table = table_of(object.type());
  if (!table) return false;
  dltensor tensor;
  if (table->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  array.dtype = dtype_of(tensor.dtype);
  if (tensor.device.device_type != nb::device::cpu::value || array.dtype == Dtype::opaque ||
      !tensor.data || tensor.ndim > kMaxDims || (tensor.ndim && !tensor.strides)) {
    return false;
  }
  array.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  array.itemsize = kItemsize[int(array.dtype)];
  array.ndim = tensor.ndim;
  for (int axis = 0; axis < array.ndim; ++axis) {
    array.shape[axis] = tensor.shape[axis];
    array.strides[axis] = tensor.strides[axis] * array.itemsize;
  }
  return true;
}

}  // namespace rankmesh
