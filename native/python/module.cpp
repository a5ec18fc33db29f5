#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <system_error>

#include "calls/tree.hpp"
#include "mpi/entry.hpp"
#include "python/callbacks.hpp"
#include "python/dlpack.hpp"
#include "python/handles.hpp"
#include "python/interpreter.hpp"
#include "python/numpy.hpp"
#include "python/torch.hpp"
#include "python/window_handle.hpp"
#include "xla/compiled_call.hpp"

namespace rankmesh {
namespace {

void bind_enums(nb::module_& module) {
  nb::enum_<Dtype>(module, "Dtype")
      .value("none", Dtype::none)
      .value("bool", Dtype::boolean)
      .value("int8", Dtype::int8)
      .value("int16", Dtype::int16)
      .value("int32", Dtype::int32)
      .value("int64", Dtype::int64)
      .value("uint8", Dtype::uint8)
      .value("uint16", Dtype::uint16)
      .value("uint32", Dtype::uint32)
      .value("uint64", Dtype::uint64)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16)
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("complex64", Dtype::complex64)
      .value("complex128", Dtype::complex128)
      .value("pickle", Dtype::pickle)
      .value("opaque", Dtype::opaque);
  nb::enum_<Op>(module, "Op")
      .value("none", Op::none)
      .value("sum", Op::sum)
      .value("prod", Op::prod)
      .value("min", Op::min)
      .value("max", Op::max)
      .value("mean", Op::mean)
      .value("and_", Op::bit_and)
      .value("or_", Op::bit_or)
      .value("xor", Op::bit_xor)
      .value("custom", Op::custom);
  nb::enum_<Kind>(module, "Kind")
      .value("barrier", Kind::barrier)
      .value("broadcast", Kind::broadcast)
      .value("all_gather", Kind::all_gather)
      .value("gather", Kind::gather)
      .value("scatter", Kind::scatter)
      .value("all_to_all", Kind::all_to_all)
      .value("all_reduce", Kind::all_reduce)
      .value("reduce", Kind::reduce)
      .value("scan", Kind::scan)
      .value("exclusive_scan", Kind::exclusive_scan)
      .value("reduce_scatter", Kind::reduce_scatter);
  nb::enum_<Outcome>(module, "Outcome")
      .value("success", Outcome::success)
      .value("mismatch", Outcome::mismatch)
      .value("size_mismatch", Outcome::size_mismatch)
      .value("lost", Outcome::lost)
      .value("broken", Outcome::broken)
      .value("abandoned", Outcome::abandoned)
      .value("no_memory", Outcome::no_memory)
      .value("deferred", Outcome::deferred);
  nb::enum_<Algorithm>(module, "Algorithm")
      .value("automatic", Algorithm::automatic)
      .value("one_shot", Algorithm::one_shot)
      .value("shared_result", Algorithm::shared_result)
      .value("two_shot", Algorithm::two_shot)
      .value("pairwise", Algorithm::pairwise)
      .value("staged", Algorithm::staged)
      .value("single_copy", Algorithm::single_copy)
      .value("host_fold", Algorithm::host_fold);
  nb::enum_<SlotState>(module, "SlotState")
      .value("empty", SlotState::empty)
      .value("elsewhere", SlotState::elsewhere)
      .value("running", SlotState::running)
      .value("finished", SlotState::finished)
      .value("failed", SlotState::failed)
      .value("vanished", SlotState::vanished);
}

// Folds contiguous arrays of one size and dtype into `out`.
void fold(nb::handle out, nb::list sources, Op op, size_t which_kernels) {
  Array result, source;
  std::vector<const char*> pointers;
  bool valid = read_plain_out(out, result) && which_kernels < usable_kernels().size();
  for (nb::handle each : sources) {
    valid = valid && read_plain(each, source) && View(source).contiguous() &&
            source.count() == result.count() && folded_dtype(source.dtype, op) == result.dtype;
    pointers.push_back(source.data);
  }
  const Fold kernel =
      valid ? usable_kernels()[which_kernels]->find_fold(source.dtype, op) : nullptr;
  if (!kernel) throw nb::value_error("these arrays cannot be folded");
  const ReleasedGil released;
  kernel(result.data, pointers.data(), int(pointers.size()), 0, result.count());
}

// Copies past the cache, between buffers of one shape and dtype that do not overlap.
void stream_buffer(nb::handle out, nb::handle x) {
  Array to, from;
  read_buffer(out, to);
  read_buffer(x, from);
  if (to.bytes() != from.bytes()) throw nb::value_error("these arrays differ in size");
  const ReleasedGil released;
  View(to).write(0, to.bytes(), View(from), Store::streamed);
}

void bind_kernels(nb::module_& module) {
  module.def("plain_dtype", &plain_dtype);
  module.def("folded_dtype", [](Dtype dtype, Op op) {
    return kernels.find_fold(dtype, op) ? folded_dtype(dtype, op) : Dtype::none;
  });
  module.def("fold", &fold, nb::arg(), nb::arg(), nb::arg(), nb::arg("kernels") = 0);
  module.def("stream", &stream_buffer);
  module.def("kernel_names", [] {
    nb::list names;
    for (const Kernels* each : usable_kernels()) names.append(each->name);
    return names;
  });
  module.attr("MAX_DTYPE_TEXT") = kMaxDtypeText;
}

void translate_system_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace
}  // namespace rankmesh

NB_MODULE(_native, module) {
  using namespace rankmesh;
  nb::set_leak_warnings(false);  // A program need not free its communicators before it exits.
  nb::register_exception_translator(translate_system_error);
  bind_enums(module);
  bind_kernels(module);
  module.def("set_builtin_attribute", [](nb::type_object type, const char* name, nb::handle value) {
    auto* const builtin = reinterpret_cast<PyTypeObject*>(type.ptr());
#if PY_VERSION_HEX >= 0x030C0000
    nb::steal(PyType_GetDict(builtin))[name] = value;
#else
    nb::borrow(builtin->tp_dict)[name] = value;
#endif
    PyType_Modified(builtin);
  });
  bind_link(module);
  bind_job(module);
  bind_records(module);
  bind_operation(module);
  bind_team(module);
  bind_consensus(module);
  bind_plans(module);
  bind_methods(module);
  bind_request(module);
  bind_window(module);
  mpi::bind_entries(module);
  xla::bind_xla(module);
  module.def("is_tree", &is_tree, nb::arg().none());
  module.def("set_torch", &set_torch);
  module.def(
      "view_plain_tensor",
      [](nb::handle tensor) {
        Array array;
        return read_torch_tensor(tensor, array) ? wrap_view(array, tensor) : nb::none();
      },
      nb::arg().none());
  module.def("view_tensor", [](nb::handle tensor) {
    Array array;
    return read_tensor(tensor, array) ? wrap_view(array, tensor) : nb::none();
  });
  module.def("find_site", [] {
    note_thread();
    const Site site = find_site();
    return nb::make_tuple(nb::bytes(site.file), site.line);
  });
  module.def("call_without_gc", [](nb::callable builtin, nb::args arguments) {
    const PausedGc paused;  // Unlike `gc.disable()` in Python, no other thread can undo it midway.
    return builtin(*arguments);
  });
  module.def("skip_frames_under", [](nb::bytes path) { skip_frames_under(path.c_str()); });
  module.def("describe_interpreter",
             [](nb::bytes path, nb::int_ id) { describe_interpreter(path.c_str(), id); });
  module.def("set_thread_hook", &set_thread_hook);
}
