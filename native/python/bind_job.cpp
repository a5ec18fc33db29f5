#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "python/handles.hpp"
#include "python/interpreter.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

template <class Value>
void bind_word(nb::class_<ProcessSlot>& slot, const char* name,
               std::atomic<Value> ProcessSlot::* word) {
  slot.def_prop_rw(
      name, [word](ProcessSlot& self) { return (self.*word).load(); },
      [word](ProcessSlot& self, Value value) { self.*word = value; });
}

void bind_slot(nb::module_& module) {
  nb::class_<ProcessSlot> slot(module, "ProcessSlot");
  bind_word(slot, "pid", &ProcessSlot::pid);
  bind_word(slot, "cause", &ProcessSlot::cause);
  bind_word(slot, "wait_state", &ProcessSlot::wait_state);
  bind_word(slot, "verdict", &ProcessSlot::verdict);
  bind_word(slot, "trace", &ProcessSlot::trace);
  bind_word(slot, "spawn_spec", &ProcessSlot::spawn_spec);
  bind_word(slot, "is_outlived", &ProcessSlot::is_outlived);
  bind_word(slot, "last_call", &ProcessSlot::last_call);
  slot.def_prop_ro("rank", [](ProcessSlot& self) { return self.rank.load(); })
      .def_prop_ro("newest", [](ProcessSlot& self) { return self.newest.load(); })
      .def_prop_ro("world", [](ProcessSlot& self) { return self.world.load(); })
      .def("offer_world",
           [](ProcessSlot& self, i64 note) {
             i64 none = 0;
             self.world.compare_exchange_strong(none, note);
           })
      .def_prop_ro("state", [](ProcessSlot& self) { return self.check_gone(), self.state.load(); })
      .def("set_place", [](ProcessSlot& self, u16 node, u16 cache) { self.place = {node, cache}; })
      .def("request_status",
           [](ProcessSlot& self) {
             ++self.status_requests;
             sys::futex_wake(self.status_requests);
           })
      .def("wait_for_status_request", [](ProcessSlot& self, u32 answered) {
        const ReleasedGil released;
        while (self.status_requests == answered) {
          sys::futex_wait(self.status_requests, answered, 3'600'000 * kMillisecond);
        }
        return self.status_requests.load();
      });
}

void bind_segment(nb::module_& module) {
  nb::class_<Segment>(module, "Segment")
      .def(nb::init<int, int>())
      .def(nb::init<int>())
      .def_prop_ro("fd", [](Segment& self) { return self.file().fd(); })
      .def_prop_ro("slot_count", &Segment::slot_count)
      .def(
          "slot",
          [](Segment& self, int index) -> ProcessSlot& {
            if (index < 0 || index >= self.slot_count()) throw nb::index_error("no such slot");
            return self.slot(index);
          },
          nb::rv_policy::reference_internal)
      .def("add_slots", &Segment::add_slots)
      .def("mark_elsewhere", &Segment::mark_elsewhere)
      .def("vacate", &Segment::vacate)
      .def("allocate", &Segment::allocate)
      .def("allocate_note", &Segment::allocate_note)
      .def_prop_ro_static("WAIT_STATE_BYTES", [](nb::handle) { return kWaitStateBytes; })
      .def_prop_rw(
          "replaceable", [](Segment& self) { return self.replaceable().load(); },
          [](Segment& self, int ranks) { self.replaceable() = ranks; })
      .def("add_replacement", &Segment::add_replacement)
      .def("reclaim", &Segment::reclaim)
      .def_prop_ro("abort_note", [](Segment& self) { return self.abort_note().load(); })
      .def("post_abort", [](Segment& self, i64 note) {
        i64 none = 0;
        self.abort_note().compare_exchange_strong(none, note);
      });
}

nb::object allocate_in_pool(const std::shared_ptr<Process>& process, i64 bytes) {
  struct Lease {
    std::shared_ptr<Process> process;
    char* data;
    i64 bytes;
    ~Lease() {
      if (!process->forked()) process->pool().release(data, bytes);
    }
  };
  char* data = process->pool().allocate(bytes);
  if (!data) return nb::none();
  return wrap_bytes(data, bytes,
                    nb::capsule(new Lease{process, data, bytes},
                                [](void* lease) noexcept { delete static_cast<Lease*>(lease); }));
}

bool wait_any(Process& process, const std::vector<OperationHandle*>& handles, double timeout,
              bool eager, i64 nudges) {
  std::vector<Operation*> operations;
  for (OperationHandle* handle : handles) operations.push_back(handle->operation.get());
  note_thread();
  const ReleasedGil released;
  const bool done = process.wait_any(operations, nanoseconds(timeout), eager, nudges);
  process.slot().last_call.store(sys::coarse_now(), std::memory_order_relaxed);
  return done;
}

void bind_process(nb::module_& module) {
  nb::class_<Process>(module, "Process")
      .def_static("join",
                  [](int fd, int slot, i64 chunk_bytes, i64 unexpected_bytes, i64 pool_bytes,
                     int streams, bool zero_copy, bool supervised, int cores, Algorithm algorithm,
                     u16 caches_per_node, u16 cores_per_cache) {
                    return Process::join(fd, slot,
                                         {chunk_bytes,
                                          unexpected_bytes,
                                          pool_bytes,
                                          streams,
                                          zero_copy,
                                          supervised,
                                          cores,
                                          algorithm,
                                          {caches_per_node, cores_per_cache}});
                  })
      .def("close", &Process::close)
      .def("connect", &Process::connect)
      .def_prop_ro("segment", &Process::segment, nb::rv_policy::reference_internal)
      .def_prop_ro("forked", &Process::forked)
      .def_prop_ro("busy_passes", &Process::busy_passes)
      .def_prop_ro("calm_passes", &Process::calm_passes)
      .def(
          "allocate_in_pool",
          [](Process& self, i64 bytes) { return allocate_in_pool(self.shared_from_this(), bytes); })
      .def_prop_ro("unused_pool_bytes", [](Process& self) { return self.pool().unused_bytes(); })
      .def_prop_ro("poll_seconds",
                   [](Process& self) { return double(self.wait_policy().poll_time()) / 1e9; })
      .def_prop_ro("avoids_yields",
                   [](Process& self) { return self.wait_policy().avoids_yields(sys::now()); })
      .def("note_wait", [](Process& self,
                           double seconds) { self.wait_policy().note_wait(nanoseconds(seconds)); })
      .def("can_read",
           [](Process& self, int slot) { return self.peer_memory().is_reachable(slot); })
      .def("release_dead",
           [](Process& self) {
             const ReleasedGil released;
             self.release_dead();
           })
      .def("nudge", &Process::nudge)
      .def_prop_ro("nudges", &Process::nudges)
      .def("wait_any", &wait_any, nb::arg(), nb::arg(), nb::arg(), nb::arg("nudges") = INT64_MAX);
}

}  // namespace

void bind_job(nb::module_& module) {
  bind_slot(module);
  bind_segment(module);
  bind_process(module);
}

}  // namespace rankmesh
