// A window as bytes, for rankmesh.engines.windows.
#include <nanobind/stl/vector.h>

#include "python/callbacks.hpp"
#include "python/handles.hpp"
#include "python/numpy.hpp"
#include "python/window_handle.hpp"

namespace rankmesh {
namespace {

int checked_rank(const WindowHandle& self, int rank) {
  if (!self.has_rank(rank)) throw nb::value_error("no such rank");
  return rank;
}

void make_window(WindowHandle* self, TeamHandle& team, nb::bytes name, const Window::Layout& layout,
                 nb::object wait_long) {
  if (int(layout.sizes.size()) != team.get()->size()) throw nb::value_error("a part is missing");
  new (self)
      WindowHandle(std::make_shared<Window>(team.get(), read_identity(name), layout), wait_long);
}

// The array keeps the part's pages, even once the window is freed.
nb::object view_part(WindowHandle& self, int rank) {
  struct Lease {
    std::shared_ptr<Window> window;
    int rank;
    ~Lease() { window->drop_view(rank); }
  };
  const Window::Part& part = self.window().part(checked_rank(self, rank));
  if (!part.is_mapped || !part.data) return nb::none();
  self.require_usable("view", rank);
  self.window().add_view(rank);
  return wrap_bytes(part.data, part.bytes,
                    nb::capsule(new Lease{self.shared_window(), rank},
                                [](void* lease) noexcept { delete static_cast<Lease*>(lease); }));
}

// `runs` has a row of a start and a length for each.
void copy_window_runs(WindowHandle& self, const char* call, int rank, nb::handle runs,
                      nb::handle flat, bool is_write) {
  Array table, data;
  checked_rank(self, rank);
  if (!read_plain(runs, table) || table.dtype != Dtype::int64 || !View(table).contiguous() ||
      !(is_write ? read_plain(flat, data) : read_plain_out(flat, data)) ||
      !View(data).contiguous()) {
    throw nb::type_error("expected contiguous arrays");
  }
  const std::span<const Run> all(reinterpret_cast<const Run*>(table.data), table.count() / 2);
  i64 bytes = 0;
  for (const Run& run : all) {
    if (!self.contains(rank, run.start, run.bytes)) throw nb::index_error("outside the window");
    bytes += run.bytes;
  }
  if (bytes != data.bytes()) throw nb::value_error("the runs and the array differ in size");
  if (all.size() == 1) return self.copy(call, rank, all[0], data.data, is_write);
  self.copy(call, rank, all, data.data, is_write);
}

// A context manager with no Python in it, so that no signal can leave the lock held.
struct WindowLock {
  nb::object owner;
  WindowHandle* handle;
  std::string call;
  WindowWait wait;
};

void bind_window_wait(nb::module_& module) {
  using Self = WindowWaitHandle;
  nb::class_<Self>(module, "WindowWait")
      .def_prop_ro("target", [](Self& self) { return self.wait.target; })
      .def_prop_ro("is_for_lock", [](Self& self) { return self.wait.reason == WindowWait::lock; })
      .def_prop_ro("is_for_update",
                   [](Self& self) { return self.wait.reason == WindowWait::update; })
      .def_prop_ro("is_for_news",
                   [](Self& self) {
                     return self.wait.reason == WindowWait::post ||
                            self.wait.reason == WindowWait::completion;
                   })
      .def_prop_ro("is_ready", [](Self& self) { return self.window->is_ready(self.wait); })
      .def_prop_ro("is_released", [](Self& self) { return self.window->is_released(); })
      .def_prop_ro("broken", [](Self& self) { return self.window->team().context().broken.load(); })
      .def("awaited", [](Self& self) { return self.window->awaited(self.wait); })
      .def("accept_loss", [](Self& self, int rank) { self.window->accept_loss(self.wait, rank); })
      .def("find_lost", [](Self& self) { return self.window->find_lost(self.wait); })
      .def("wait", [](Self& self, double seconds, bool eager) {
        const ReleasedGil released;
        self.window->wait(self.wait, nanoseconds(seconds), eager);
      });
}

// Before Python 3.12, a class written in Python cannot have the buffer protocol.
void bind_exporter(nb::module_& module) {
  const getbufferproc get_buffer = [](PyObject* self, Py_buffer* view, int flags) {
    view->obj = nullptr;
    const nb::object memory = nb::steal(PyObject_CallMethodNoArgs(self, interned<"_export">()));
    return memory.is_valid() ? PyObject_GetBuffer(memory.ptr(), view, flags) : -1;
  };
  PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {0, nullptr}};
  PyType_Spec spec{"rankmesh._native.Exporter", sizeof(PyObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  module.attr("Exporter") = own(PyType_FromSpec(&spec));
}

}  // namespace

void bind_window(nb::module_& module) {
  using Self = WindowHandle;
  nb::class_<Window::Layout>(module, "WindowLayout")
      .def(nb::init<std::vector<i64>, std::vector<i64>, i64>());
  nb::class_<WindowLock>(module, "WindowLock")
      .def("__enter__",
           [](WindowLock& self) {
             note_thread();
             self.handle->acquire(self.call.c_str(), self.wait);
           })
      .def(
          "__exit__",
          [](WindowLock& self, nb::handle, nb::handle, nb::handle) {
            self.handle->release(self.wait);
          },
          nb::arg().none(), nb::arg().none(), nb::arg().none());
  nb::class_<Self>(module, "Window")
      .def("__init__", &make_window)
      .def("release", [](Self& self) { self.window().release(); })
      .def("view", &view_part)
      .def("copy", &copy_window_runs)
      .def("require_usable", [](Self& self, const char* call,
                                int rank) { self.require_usable(call, checked_rank(self, rank)); })
      .def("locking",
           [](Self& self, const char* call, int rank, bool is_shared) {
             const WindowWait wait{WindowWait::lock, checked_rank(self, rank), is_shared};
             return WindowLock{nb::find(self), &self, call, wait};
           })
      .def("updating",
           [](Self& self, const char* call, int rank) {
             const WindowWait wait{WindowWait::update, checked_rank(self, rank)};
             return WindowLock{nb::find(self), &self, call, wait};
           })
      .def("tell",
           [](Self& self, const char* call, int rank, bool is_post) {
             self.require_usable(call, checked_rank(self, rank));
             self.window().tell(rank, is_post ? WindowWait::post : WindowWait::completion);
           })
      .def("take_news",
           [](Self& self, const char* call, std::vector<int> ranks, bool is_post, bool may_wait) {
             for (const int rank : ranks) checked_rank(self, rank);
             return self.take_news(call, ranks, is_post ? WindowWait::post : WindowWait::completion,
                                   may_wait);
           })
      .def("lock_all", &Self::lock_all)
      .def("unlock_all", &Self::unlock_all);
  module.def("memory_fence", &sys::full_fence);
  bind_window_wait(module);
  bind_exporter(module);
  bind_window_arrays(module);
}

}  // namespace rankmesh
