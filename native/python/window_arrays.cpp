// The common calls of rankmesh.Window: integers and slices, with values of the window's own dtype.
//
// Each gives None or False, having done nothing, for what it does not take. Python has the rules
// for that, and words the errors.
#include <nanobind/stl/vector.h>

#include <cmath>

#include "calls/operand.hpp"
#include "python/callbacks.hpp"
#include "python/numpy.hpp"
#include "python/window_handle.hpp"

namespace rankmesh {
namespace {

class WindowArrays {
 public:
  WindowArrays(nb::handle handle, nb::object dtype, std::vector<std::vector<i64>> shapes)
      : owner_(nb::borrow(handle)),
        handle_(nb::cast<WindowHandle&>(handle)),
        numpy_dtype_(dtype),
        dtype_(plain_dtype(dtype)),
        itemsize_(kItemsize[int(dtype_)]),
        sum_(kernels.find_fold(dtype_, Op::sum)),
        shapes_(std::move(shapes)) {}

  bool put(nb::handle x, nb::handle rank, nb::handle index) {
    Selection to;
    Value from;
    if (!select(rank, index, to) || !read_value(x, to, from)) return false;
    return copy("put", to, from, true);
  }

  nb::object get(nb::handle rank, nb::handle index, nb::handle out) {
    Selection from;
    Value to;
    if (!select(rank, index, from)) return nb::none();
    if (!out.is_none()) {
      const bool fits = read_plain_out(out, to) && same_spec(to, from);
      return fits && copy("get", from, to, false) ? nb::borrow(out) : nb::none();
    }
    return produce(from, [&](Array& result) { return copy("get", from, result, false); });
  }

  bool accumulate(nb::handle x, nb::handle rank, nb::handle index, int op) {
    const Accumulation how{op == kReplace ? nullptr : kernels.find_fold(dtype_, Op(op)),
                           op == kReplace};
    Selection to;
    Value from;
    if (!(how.fold || how.replaces) || !read_operand(x, rank, index, to, from)) return false;
    handle_.accumulate("accumulate", to.rank, run_of(to), to.count(), how, from.data, nullptr);
    return true;
  }

  nb::object fetch_add(nb::handle x, nb::handle rank, nb::handle index) {
    Selection to;
    Value from;
    if (!sum_ || !read_operand(x, rank, index, to, from)) return nb::none();
    return produce(to, [&](Array& before) {
      handle_.accumulate("fetch_add", to.rank, run_of(to), to.count(), {sum_}, from.data,
                         before.data);
      return true;
    });
  }

  nb::object compare_swap(nb::handle expected, nb::handle desired, nb::handle rank,
                          nb::handle index) {
    Selection to;
    Value old_value, new_value;
    if (!select(rank, index, to) || to.count() != 1 || !read_value(expected, to, old_value) ||
        !read_value(desired, to, new_value)) {
      return nb::none();
    }
    return produce(to, [&](Array& before) {
      handle_.compare_swap("compare_swap", to.rank, run_of(to), old_value.data, new_value.data,
                           before.data);
      return true;
    });
  }

 private:
  static constexpr int kReplace = int(Op::none);

  struct Selection : Array {
    int rank;
    bool is_scalar;  // As NumPy would give it.
  };
  struct Value : Array {
    alignas(16) char number[16];
  };

  static bool read_index(PyObject* object, i64& value) {
    return (PyLong_CheckExact(object) || is_numpy_scalar(object)) && read_integer(object, value);
  }

  bool select(nb::handle rank, nb::handle index, Selection& found) const {
    i64 number;
    if (!read_index(rank.ptr(), number) || !handle_.has_rank(number)) return false;
    found.rank = int(number);
    const std::vector<i64>& shape = shapes_[number];
    PyObject* const alone = index.ptr();
    const bool is_tuple = PyTuple_CheckExact(alone), is_all = alone == Py_Ellipsis;
    const size_t given = is_tuple ? PyTuple_GET_SIZE(alone) : !is_all;
    if (given > shape.size()) return false;
    i64 strides[kMaxDims];
    for (i64 axis = shape.size(), stride = itemsize_; axis-- > 0; stride *= shape[axis]) {
      strides[axis] = stride;
    }
    found.data = handle_.window().part(found.rank).data;
    found.dtype = dtype_;
    found.itemsize = itemsize_;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      PyObject* const item = axis >= given ? nullptr
                             : is_tuple    ? PyTuple_GET_ITEM(alone, axis)
                                           : alone;
      Py_ssize_t start = 0, stop = 0, step = 1, length = shape[axis];
      if (item && !PySlice_Check(item)) {
        if (!read_index(item, number) || number < -length || number >= length) return false;
        found.data += (number < 0 ? number + length : number) * strides[axis];
        continue;
      }
      if (item && PySlice_Unpack(item, &start, &stop, &step) < 0) throw nb::python_error();
      if (item) length = PySlice_AdjustIndices(length, &start, &stop, step);
      if (length == 0) return false;
      found.data += start * strides[axis];
      found.shape[found.ndim] = length;
      found.strides[found.ndim++] = length > 1 ? step * strides[axis] : 0;
    }
    found.is_scalar = !found.ndim && !is_all;
    return true;
  }

  template <class T>
  static bool store(Value& value, T number) {
    std::memcpy(value.data = value.number, &number, sizeof number);
    return true;
  }
  template <class T>
  static bool store_if_fits(Value& value, i64 number) {
    return std::in_range<T>(number) && store(value, T(number));
  }

  bool read_number(PyObject* x, Value& value) const {
    if (PyFloat_CheckExact(x)) {
      const double number = PyFloat_AS_DOUBLE(x);
      if (dtype_ == Dtype::float64) return store(value, number);
      return dtype_ == Dtype::float32 && std::isfinite(float(number)) &&
             store(value, float(number));
    }
    i64 number;
    if (!PyLong_CheckExact(x) || !read_integer(x, number)) return false;
    switch (dtype_) {
      case Dtype::int64:
        return store(value, number);
      case Dtype::uint64:
        return store_if_fits<u64>(value, number);
      case Dtype::int32:
        return store_if_fits<i32>(value, number);
      case Dtype::uint32:
        return store_if_fits<u32>(value, number);
      case Dtype::int16:
        return store_if_fits<std::int16_t>(value, number);
      case Dtype::uint16:
        return store_if_fits<u16>(value, number);
      case Dtype::int8:
        return store_if_fits<i8>(value, number);
      case Dtype::uint8:
        return store_if_fits<u8>(value, number);
      case Dtype::float64:
        return store(value, double(number));
      case Dtype::float32:
        return store(value, float(double(number)));
      default:
        return false;
    }
  }

  bool read_value(nb::handle x, const Selection& like, Value& value) const {
    if (is_ndarray(x)) return read_ndarray(x, value) && same_spec(value, like);
    value.itemsize = itemsize_;
    return like.count() == 1 &&
           (read_number(x.ptr(), value) || (read_numpy_scalar(x, value) && value.dtype == dtype_));
  }

  bool read_operand(nb::handle x, nb::handle rank, nb::handle index, Selection& to,
                    Value& from) const {
    if (!select(rank, index, to) || !read_value(x, to, from)) return false;
    return to.count() == 1 ||
           (View(to).contiguous() && View(from).contiguous() && !may_overlap(to, from));
  }

  Run run_of(const Selection& selection) const {
    return {selection.data - handle_.window().part(selection.rank).data, selection.bytes()};
  }

  bool copy(const char* call, const Selection& selection, const Array& own, bool is_write) {
    const View theirs(selection), ours(own);
    if (theirs.contiguous() && ours.contiguous()) {
      handle_.copy(call, selection.rank, run_of(selection), own.data, is_write);
      return true;
    }
    if (may_overlap(selection, own)) return false;
    handle_.require_usable(call, selection.rank);
    without_gil_if_long(own.bytes(), [&] {
      (is_write ? theirs : ours).write(0, own.bytes(), is_write ? ours : theirs, Store::cached);
    });
    sys::full_fence();
    return true;
  }

  // A new array or scalar like the selection, which `fill` writes.
  template <class Fill>
  nb::object produce(const Selection& like, Fill fill) {
    Value result;
    static_cast<Array&>(result) = like;
    if (like.is_scalar) {
      result.data = result.number;
      return fill(result) ? make_numpy_scalar(result) : nb::none();
    }
    const nb::object made = make_ndarray(numpy_dtype_, result);
    return fill(result) ? made : nb::none();
  }

  const nb::object owner_;
  WindowHandle& handle_;
  const nb::object numpy_dtype_;
  const Dtype dtype_;
  const i64 itemsize_;
  const Fold sum_;
  const std::vector<std::vector<i64>> shapes_;
};

}  // namespace

void bind_window_arrays(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<WindowArrays>(module, "WindowArrays")
      .def(nb::init<nb::handle, nb::object, std::vector<std::vector<i64>>>())
      .def("put", &WindowArrays::put, any, any, any)
      .def("get", &WindowArrays::get, any, any, any)
      .def("accumulate", &WindowArrays::accumulate, any, any, any, nb::arg())
      .def("fetch_add", &WindowArrays::fetch_add, any, any, any)
      .def("compare_swap", &WindowArrays::compare_swap, any, any, any, any);
}

}  // namespace rankmesh
