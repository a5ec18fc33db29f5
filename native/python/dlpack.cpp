#include "python/dlpack.hpp"

#include <nanobind/ndarray.h>

namespace rankmesh {
namespace {

namespace nb = nanobind;
using nb::dlpack::dltensor;
using nb::dlpack::dtype_code;

// DLManagedTensorVersioned.
struct ManagedTensor {
  u32 major_version = 1, minor_version = 0;
  void* block = nullptr;
  void (*release)(ManagedTensor* self) = nullptr;
  u64 flags = 0;
  dltensor tensor;
};

// The start of DLPackExchangeAPI, which is the same in every version 1.x.
struct ExchangeTable {
  u32 major_version, minor_version;
  const void* older_table;
  const void* unused_functions[2];
  int (*adopt)(ManagedTensor* tensor, void** object);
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

// By Dtype, from bool to complex128.
constexpr auto kDlpackCodes = [] {
  using enum dtype_code;
  return std::array{Bool, Int,   Int,    Int,   Int,   UInt,    UInt,   UInt,
                    UInt, Float, Bfloat, Float, Float, Complex, Complex};
}();

nb::dlpack::dtype to_dlpack(Dtype dtype) {
  return {u8(kDlpackCodes[int(dtype) - 1]), u8(8 * kItemsize[int(dtype)]), 1};
}

Dtype from_dlpack(nb::dlpack::dtype dtype) {
  for (int code = int(Dtype::complex128); code >= int(Dtype::boolean); --code) {
    if (to_dlpack(Dtype(code)) == dtype) return Dtype(code);
  }
  return Dtype::opaque;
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
  array.dtype = from_dlpack(tensor.dtype);
  if (tensor.device.device_type != nb::device::cpu::value || array.dtype == Dtype::opaque ||
      tensor.ndim > kMaxDims || (tensor.ndim && !tensor.strides)) {
    return false;
  }
  static char nothing;  // Where a tensor with no elements lies.
  array.data = tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : &nothing;
  array.itemsize = kItemsize[int(array.dtype)];
  array.ndim = tensor.ndim;
  for (i64 axis = 0, bytes = array.itemsize; axis < array.ndim; ++axis) {
    // An expanded tensor may be of any size.
    if (__builtin_mul_overflow(bytes, std::max<i64>(tensor.shape[axis], 1), &bytes)) return false;
    array.shape[axis] = tensor.shape[axis];
    array.strides[axis] = tensor.strides[axis] * array.itemsize;
  }
  return tensor.data || array.count() == 0;
}

nb::object make_tensor(nb::handle type, const Array& array, Block& block) {
  const ExchangeTable* table = table_of(type);
  if (!table || !table->adopt || array.dtype > Dtype::complex128) return {};
  // The library copies these before it returns.
  i64 shape[kMaxDims], strides[kMaxDims];
  for (i64 axis = array.ndim - 1, stride = 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<i64>(shape[axis] = array.shape[axis], 1);
  }
  auto* managed = new ManagedTensor;
  managed->tensor = {block.get(),
                     {nb::device::cpu::value, 0},
                     array.ndim,
                     to_dlpack(array.dtype),
                     shape,
                     strides,
                     0};
  managed->block = block.release();
  managed->release = [](ManagedTensor* self) {
    std::free(self->block);
    delete self;
  };
  void* made = nullptr;
  if (table->adopt(managed, &made) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(made));
}

}  // namespace rankmesh
