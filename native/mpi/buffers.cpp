#include "mpi/buffers.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "python/numpy.hpp"
#include "python/torch.hpp"

namespace rankmesh::mpi {
namespace {

// Numbers below it can be multiplied with no overflow. Larger ones are left to Python.
constexpr i64 kLargest = i64(1) << 31;

bool is_sequence(PyObject* object) {
  return PyList_CheckExact(object) || PyTuple_CheckExact(object);
}

bool read_number(PyObject* object, i64& value) {
  return read_plain_integer(object, value) && 0 <= value && value < kLargest;
}

// One number for each block, from a list, a tuple or an array.
class Numbers {
 public:
  bool open(PyObject* given, int n) {
    if (is_sequence(given)) {
      items_ = PySequence_Fast_ITEMS(given);
      return PySequence_Fast_GET_SIZE(given) == n;
    }
    return read_ndarray(given, array_) && array_.ndim == 1 && array_.shape[0] == n &&
           (array_.dtype == Dtype::int64 || array_.dtype == Dtype::int32);
  }
  bool read(int index, i64& value) const {
    if (items_) return read_number(items_[index], value);
    const char* const item = array_.data + index * array_.strides[0];
    value = array_.dtype == Dtype::int64 ? read_as<i64>(item) : read_as<i32>(item);
    return 0 <= value && value < kLargest;
  }

 private:
  PyObject** items_ = nullptr;
  Array array_;
};

// The counts or the displacements of a "v" or "w" call. One count stands for all, and one
// displacement for the distance between blocks.
class PerBlock {
 public:
  bool open(PyObject* given, int n) {
    is_given = given != Py_None;
    is_single_ = is_given && read_number(given, single_);
    return !is_given || is_single_ || numbers_.open(given, n);
  }
  bool read(int index, i64 times_single, i64& value) const {
    return is_single_ ? (value = single_ * times_single) < kLargest : numbers_.read(index, value);
  }

  bool is_given;

 private:
  bool is_single_;
  i64 single_;
  Numbers numbers_;
};

[[gnu::noinline]] const Shared<Datatype>* ask_for_predefined(Dtype dtype) {
  return datatype_of(call_python(from_adapter<"datatype_for">(), dtype).ptr());
}

const Shared<Datatype>* predefined_for(Dtype dtype) {
  static const Shared<Datatype>* known[std::size(kItemsize)];
  if (dtype == Dtype::none || dtype >= Dtype::opaque) return nullptr;
  const Shared<Datatype>*& type = known[int(dtype)];
  return type ? type : type = ask_for_predefined(dtype);
}

Dtype dtype_for_format(const char* format) {
  if (!format[0] || format[1]) return Dtype::opaque;
  constexpr std::string_view codes = "?bhilqBHILQfd";
  using enum Dtype;
  constexpr Dtype dtypes[] = {boolean, int8,   int16,  int32,  int64,   int64,  uint8,
                              uint16,  uint32, uint64, uint64, float32, float64};
  const size_t index = codes.find(format[0]);
  return index == codes.npos ? opaque : dtypes[index];
}

bool has_form(const Array& array, Form form) {
  return form == Form::strided || (form == Form::one_axis && array.ndim == 1);
}

}  // namespace

const Shared<Datatype>* datatype_of(PyObject* handle) {
  return description_of<Shared<Datatype>>(state_of<"Datatype">(handle));
}

bool Buffer::split(PyObject* spec, bool takes_list_as_pair, Fields& fields) {
  fields.buffer = spec;
  if (!is_sequence(spec)) return true;
  PyObject** const items = PySequence_Fast_ITEMS(spec);
  const Py_ssize_t length = PySequence_Fast_GET_SIZE(spec);
  if (length < 2 || length > 4) return false;
  fields.buffer = items[0];
  if (length > 2 || PyObject_TypeCheck(items[1], adapter_class<"Datatype">()) ||
      PyUnicode_Check(items[1])) {
    fields.datatype = items[length - 1];
    if (length == 2) return true;
  }
  PyObject* const count = fields.count = items[1];
  if (length == 4) {
    fields.displacement = items[2];
  } else if (PyTuple_CheckExact(count) || (takes_list_as_pair && PyList_CheckExact(count))) {
    if (PySequence_Fast_GET_SIZE(count) != 2) return false;
    fields.count = PySequence_Fast_ITEMS(count)[0];
    fields.displacement = PySequence_Fast_ITEMS(count)[1];
  }
  return true;
}

bool Buffer::open(PyObject* buffer, bool writable) {
  object_ = nb::borrow(buffer);
  return (read_memory(buffer, memory_) || open_other(buffer)) && (memory_.is_writable || !writable);
}

[[gnu::noinline]] bool Buffer::open_other(PyObject* buffer) {
  if (PyBytes_CheckExact(buffer)) {
    memory_ = {PyBytes_AS_STRING(buffer), PyBytes_GET_SIZE(buffer), Dtype::uint8, false};
    return true;
  }
  load_numpy();
  if (is_any_ndarray(buffer)) {
    return read_memory(holder_ = call_method<"__array__">(buffer), memory_);
  }
  if (Array array; read_torch_tensor(buffer, array)) {
    if (!View(array).contiguous() || attribute<"requires_grad">(buffer).is(Py_True)) return false;
    if (outlives_call_) holder_ = storage_of(buffer);
    memory_ = {array.data, array.bytes(), array.dtype, true};
    return true;
  }
  if (!PyObject_CheckBuffer(buffer)) return false;
  if (!(holder_ = nb::steal(PyMemoryView_FromObject(buffer))).is_valid()) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    return PyErr_Clear(), false;
  }
  const Py_buffer& view = *PyMemoryView_GET_BUFFER(holder_.ptr());
  memory_ = {static_cast<char*>(view.buf), view.len, dtype_for_format(view.format), !view.readonly};
  return PyBuffer_IsContiguous(&view, 'C');
}

const Shared<Datatype>* Buffer::find_type(PyObject* given) const {
  if (given == Py_None) return predefined_for(memory_.dtype);
  if (!PyUnicode_CheckExact(given)) return datatype_of(given);
  return description_of<Shared<Datatype>>(PyDict_GetItem(from_adapter<"BY_CODE">().ptr(), given));
}

bool Buffer::place(const Shared<Datatype>& type, i64 offset, i64 count, Region& region) const {
  region.type = type;
  region.origin = memory_.data + offset;
  region.count = count;
  if (count == 0 || type->size == 0) return true;
  const i64 reach = (count - 1) * type->extent;
  return count < kLargest && offset + type->low + std::min<i64>(reach, 0) >= 0 &&
         offset + type->high + std::max<i64>(reach, 0) <= memory_.bytes;
}

// Python code may run while a buffer is opened or a datatype described, and change a list. So what
// is needed after that is either read before, or kept.
[[gnu::flatten]] bool Buffer::read(PyObject* spec, bool writable, Region& region, int n) {
  Fields fields;
  i64 count = -1, displacement = 0;
  if (!split(spec, true, fields) ||
      (fields.count != Py_None && !read_number(fields.count, count)) ||
      (fields.displacement != Py_None && !read_number(fields.displacement, displacement))) {
    return false;
  }
  const nb::object datatype = nb::borrow(fields.datatype);
  if (!open(fields.buffer, writable)) return false;
  const Shared<Datatype>* const type = find_type(datatype.ptr());
  if (!type) return false;
  const i64 extent = (*type)->extent, offset = displacement * extent;
  if ((extent <= 0 && (displacement > 0 || count < 0)) || offset > memory_.bytes) return false;
  if (count >= 0) return count * n < kLargest && place(*type, offset, count * n, region);
  const i64 room = memory_.bytes - offset;
  count = (extent & (extent - 1)) == 0 ? room >> std::countr_zero(u64(extent)) : room / extent;
  return count * extent == room && count < kLargest && (n == 1 || u32(count) % n == 0) &&
         place(*type, offset, count, region);
}

bool Buffer::read_blocks(PyObject* spec, bool writable, Blocks blocks, int n, Regions& all) {
  all.make(n);
  if (blocks == Blocks::repeated || blocks == Blocks::equal) {
    const bool is_cut = blocks == Blocks::equal;
    Region whole;
    if (n == 0 || !read(spec, writable, whole, is_cut ? n : 1)) return false;
    const i64 count = is_cut ? u32(whole.count) / n : whole.count;
    for (int block = 0; block < n; ++block) all[block] = whole.items(is_cut * block * count, count);
    return true;
  }
  Fields fields;
  if (blocks == Blocks::mixed && is_sequence(spec) && PySequence_Fast_GET_SIZE(spec) == 2) {
    fields = {.buffer = PySequence_Fast_ITEMS(spec)[0], .datatype = PySequence_Fast_ITEMS(spec)[1]};
  } else if (!split(spec, blocks == Blocks::mixed, fields)) {
    return false;
  }
  const nb::object kept[] = {nb::borrow(fields.count), nb::borrow(fields.displacement),
                             nb::borrow(fields.datatype)};
  return open(fields.buffer, writable) &&
         (blocks == Blocks::vector ? read_vector(fields, n, all) : read_mixed(fields, n, all));
}

bool Buffer::read_vector(const Fields& fields, int n, Regions& all) const {
  const Shared<Datatype>* const type = find_type(fields.datatype);
  PerBlock counts, displacements;
  if (!type || !counts.open(fields.count, n) || !displacements.open(fields.displacement, n)) {
    return false;
  }
  const i64 extent = (*type)->extent;
  if (!counts.is_given && (extent <= 0 || memory_.bytes % extent != 0)) return false;
  i64 start = 0, count;
  for (int block = 0; block < n; ++block, start += count) {
    if (!counts.is_given) {
      const i64 total = memory_.bytes / extent;
      count = split_point(total, n, block + 1) - split_point(total, n, block);
    } else if (!counts.read(block, 1, count)) {
      return false;
    }
    if (displacements.is_given && !displacements.read(block, block, start)) return false;
    if (std::max(start, count) >= kLargest) return false;
    if (!place(*type, start * extent, count, all[block])) return false;
  }
  return true;
}

bool Buffer::read_mixed(const Fields& fields, int n, Regions& all) const {
  for (int block = 0; block < n; ++block) {
    if (!is_sequence(fields.datatype) || PySequence_Fast_GET_SIZE(fields.datatype) != n)
      return false;
    const nb::object given = nb::borrow(PySequence_Fast_ITEMS(fields.datatype)[block]);
    const Shared<Datatype>* const type = given.is_none() ? nullptr : find_type(given.ptr());
    if (!type) return false;
    all[block].type = *type;
  }
  PerBlock counts, displacements;
  if (n == 0 || !counts.open(fields.count, n) || !displacements.open(fields.displacement, n)) {
    return false;
  }
  i64 start = 0, count = 1;
  for (int block = 0; block < n; ++block) {
    const Shared<Datatype> type = all[block].type;
    if ((counts.is_given && !counts.read(block, 1, count)) ||
        (displacements.is_given && !displacements.read(block, block, start)) ||
        !place(type, start, count, all[block])) {
      return false;
    }
    start += count * type->extent;
  }
  return true;
}

[[gnu::noinline]] void Buffer::as_any_source(const Region& region, Form form, Operand& operand,
                                             Array& array) const {
  if (region.view(array) && has_form(array, form)) return operand.take_part(object_, holder_);
  const nb::object scratch = new_scratch(region.bytes());
  region.pack(PyBytes_AS_STRING(scratch.ptr()));
  region.lay_over(PyBytes_AS_STRING(scratch.ptr()), array);
  operand.take_part(object_, scratch);
}

[[gnu::noinline]] void Buffer::as_any_target(const Region& region, Form form, Operand& operand,
                                             Array& array, Invocation& invocation) const {
  if (region.view(array) && has_form(array, form) &&
      (region.type->is_dense || has_nested_strides(array))) {
    return operand.take_part(object_, holder_);
  }
  const nb::object scratch = new_scratch(region.bytes());
  region.lay_over(PyBytes_AS_STRING(scratch.ptr()), array);
  operand.take_part(object_, scratch);
  invocation.unpackers.emplace_back(
      [region, scratch, object = object_, holder = holder_](i64 most) {
        region.unpack(PyBytes_AS_STRING(scratch.ptr()), most);
      });
}

void bind_buffers(nb::module_& module) {
  using Pairs = std::vector<Datatype::Pair>;
  nb::class_<Shared<Datatype>>(module, "MpiDatatype")
      .def("__init__",
           [](Shared<Datatype>* self, nb::object state, nb::handle example, Dtype value,
              u64 element_id, i64 size, i64 extent, Datatype::Pair bounds, i64 offset,
              i64 cell_size, Pairs dims, Pairs runs) {
             auto made = Shared<Datatype>::make();
             load_numpy();
             made->state = std::move(state);
             made->value = value;
             read_array(example, made->element);
             made->element_id = element_id;
             made->size = size;
             made->extent = extent;
             std::tie(made->low, made->high) = bounds;
             made->offset = offset;
             made->cell_size = cell_size;
             made->is_dense = dims.empty() && runs.empty() && extent == size;
             made->dims = std::move(dims);
             made->runs = std::move(runs);
             new (self) Shared<Datatype>(std::move(made));
           })
      .attr("LARGEST") = kLargest;
}

}  // namespace rankmesh::mpi
