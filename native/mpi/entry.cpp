#include "mpi/entry.hpp"

#include <nanobind/stl/string.h>

#include <map>

namespace rankmesh::mpi {
namespace {

auto& handlers = *new std::map<std::string, Handler>;

nb::object run_handler(Arguments& arguments) {
  if (!bind_arguments(arguments)) return {};
  if (arguments.method.variant != kQuery) note_thread();
  return arguments.method.handler(arguments);
}

[[gnu::flatten]] PyObject* enter_handler(PyObject* self, PyObject* const* raw, size_t flagged_count,
                                         PyObject* keywords) {
  Arguments arguments(*reinterpret_cast<Method*>(self), raw, flagged_count, keywords);
  try {
    nb::object result = run_handler(arguments);
    return (result.is_valid() ? as_handle(std::move(result)) : arguments.call_body())
        .release()
        .ptr();
  } catch (const std::exception&) {
    current_error().restore();
    return nullptr;
  }
}

}  // namespace

void define_handler(const char* name, Handler handler) { handlers[name] = handler; }

Handler find_handler(const char* name) { return handlers.at(name); }

nb::object try_handler(nb::handle method, nb::handle all) {
  const auto* entry = reinterpret_cast<Method*>(method.ptr());
  if (!is_method(method) || !entry->handler || !PyTuple_Check(all.ptr())) return {};
  Arguments arguments(*entry, PySequence_Fast_ITEMS(all.ptr()), PyTuple_GET_SIZE(all.ptr()), {});
  return run_handler(arguments);
}

[[gnu::noinline]] PyObject* ask_for_description(PyObject* state, nb::handle type) {
  const nb::object kept = nb::borrow(state);
  nb::object made = call_method<"describe">(state);
  if (!made.type().is(type) || Py_REFCNT(state) == 1) return nullptr;
  PyObject*& slot = slot_of<"DESCRIPTION_SLOT">(state);
  return slot ? slot : slot = made.release().ptr();
}

void bind_entries(nb::module_& module) {
  module.def("make_mpi_method", [](nb::callable body, const std::string& handler, int variant,
                                   nb::tuple names, nb::dict defaults) {
    const Handler found = handlers.at(handler);
    nb::object made = new_method(body, enter_handler, names, int(names.size()), defaults, {});
    Method& method = *reinterpret_cast<Method*>(made.ptr());
    method.handler = found;
    method.variant = variant;
    return made;
  });
  bind_buffers(module);
  bind_comm(module);
  bind_requests(module);
  bind_status(module);
  bind_windows(module);
  define_collectives();
  define_completion();
  define_exchanges();
  define_messages(module);
}

}  // namespace rankmesh::mpi
