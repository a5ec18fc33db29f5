#include "python/torch.hpp"

#include "python/callbacks.hpp"
#include "python/dlpack.hpp"

namespace rankmesh {
namespace {

constexpr i64 kLowAddresses = i64{1} << 40;

// Kept for as long as the process lasts.
struct Torch {
  nb::handle tensor, parameter, is_neg, is_conj, storage, increment_version, is_tracing,
      count_modes;
} torch;

}  // namespace

void set_torch(nb::handle module) {
  const auto keep = [](nb::object found) { return found.release(); };
  const nb::handle tensor = keep(module.attr("Tensor"));
  torch = {tensor,
           keep(module.attr("nn").attr("Parameter")),
           keep(tensor.attr("is_neg")),
           keep(tensor.attr("is_conj")),
           keep(tensor.attr("untyped_storage")),
           keep(module.attr("_C").attr("_increment_version")),
           keep(module.attr("_C").attr("_is_tracing")),
           keep(module.attr("_C").attr("_len_torch_dispatch_stack"))};
}

bool read_torch_tensor(nb::handle object, Array& array) {
  const nb::handle type = object.type();
  if (!(type.is(torch.tensor) || type.is(torch.parameter)) || !read_tensor(object, array)) {
    return false;
  }
  // A view of freed memory lies at its own offset from null. Real memory is seldom that low.
  const auto address = reinterpret_cast<std::intptr_t>(array.data);
  if (address < kLowAddresses &&
      nb::cast<i64>(call_method<"storage_offset">(object)) * array.itemsize == address) {
    return false;
  }
  const bool is_complex = array.dtype >= Dtype::complex64;
  return call_python(torch.is_neg, object).is(Py_False) &&
         !(is_complex && call_python(torch.is_conj, object).is(Py_True));
}

void check_recording(nb::handle tensor, const Array& array, bool is_out) {
  if (call_python(torch.is_tracing).is(Py_True) ||
      PyObject_IsTrue(call_python(torch.count_modes).ptr())) {
    callback<"refuse_tracing">();
  }
  // A single value is mostly a loss that is being logged.
  if (array.count() > 1 && attribute<"requires_grad">(tensor).is(Py_True)) {
    callback<"warn_of_cut_gradient">(is_out);
  }
}

void note_written(nb::handle tensor) {
  call_python(torch.increment_version, nb::make_tuple(tensor));
}

nb::object storage_of(nb::handle tensor) { return call_python(torch.storage, tensor); }

nb::object make_torch_tensor(const Array& array, Block& block) {
  return torch.tensor.is_valid() ? make_tensor(torch.tensor, array, block) : nb::object();
}

}  // namespace rankmesh
