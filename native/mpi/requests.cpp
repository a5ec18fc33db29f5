// A request that a handler has started holds only its invocation. The core's request and Python's
// Activity are made when Python first asks for `current`, and from then on Python alone ends it.
#include "mpi/requests.hpp"

#include "calls/request.hpp"
#include "mpi/request_state.hpp"

namespace rankmesh::mpi {
namespace {

// The native requests that are under way, in rings that own them. Those that arrive in place need
// only progress, and the others must each be unpacked.
State *in_place = nullptr, *to_unpack = nullptr;

nb::object new_request(Shared<Invocation> invocation, u8 traits, nb::handle put_back) {
  nb::object held = own(PyType_GenericAlloc(state_type, 0));
  State& state = as_state(held);
  state.is_native = true;
  state.invocation = std::move(invocation);
  state.traits = traits;
  state.put_back = put_back.inc_ref().ptr();
  return held;
}

// Whether it has left its ring. With `polls`, everything advances once.
bool settle_if_done(State& state, bool polls) {
  const nb::object kept = nb::borrow(&state.ob_base);
  const Shared<Invocation> invocation = state.invocation;
  const Poll outcome = !invocation ? Poll::unknown
                       : polls     ? invocation->poll()
                                   : invocation->look();
  if (outcome == Poll::pending) return false;
  if (outcome == Poll::unknown) {
    state.current();
  } else if (state.runs(invocation)) {
    if (state.traits & kUnpacks) invocation->deliver({});
    state.unlist();
  }
  return true;
}

[[gnu::noinline]] void catch_up_natively(bool has_polled) {
  if (has_polled && !to_unpack && in_place->next == in_place) return;
  // One poll advances them all.
  while (in_place && settle_if_done(*in_place, !has_polled)) continue;
  if (in_place) in_place = in_place->next;
  while (to_unpack && settle_if_done(*to_unpack, !has_polled)) continue;
  // Settling one may let other threads change the ring, so the walk then starts again.
  for (State* each = to_unpack; each;) {
    each = settle_if_done(*each, false) ? to_unpack
           : each->next == to_unpack    ? nullptr
                                        : each->next;
  }
}

// A rank that only sends never catches up, and would keep every request that it has dropped.
void let_go_of_some() {
  for (int turn = 0; turn < 2 && in_place; ++turn) {
    State& oldest = *std::exchange(in_place, in_place->next);
    const nb::object kept = nb::borrow(&oldest.ob_base);
    if (oldest.invocation && oldest.invocation->look() == Poll::done) oldest.unlist();
  }
}

void hand_all_to_python() {
  while (State* const first = in_place ? in_place : to_unpack) {
    const nb::object kept = nb::borrow(&first->ob_base);
    first->current();
  }
}

// False if it is not a persistent request that a handler starts.
bool restart(PyObject* handle) {
  const nb::object held = nb::borrow(state_of<"Request">(handle));
  if (!held.is_valid() || !Py_IS_TYPE(held.ptr(), state_type)) return false;
  State& state = as_state(held);
  if (state.is_native || state.activity || !state.method) return false;
  const nb::object started = try_handler(state.method, state.arguments);
  if (!started.is_valid()) return false;
  State& fresh = as_state(started);
  state.is_native = fresh.is_native;
  state.invocation = fresh.invocation;
  state.traits = fresh.traits;
  Py_XSETREF(state.request, Py_XNewRef(fresh.request));
  if (fresh.next && !state.next) state.list();
  fresh.end();
  return true;
}

nb::object start_one(const Arguments& arguments) {
  return restart(arguments.raw[0]) ? nb::none() : nb::object();
}

// Null unless it is a persistent request.
Handler handler_of(PyObject* handle) {
  PyObject* const held = state_of<"Request">(handle);
  PyObject* const method = held && Py_IS_TYPE(held, state_type) ? as_state(held).method : nullptr;
  return method && is_method(method) ? reinterpret_cast<Method*>(method)->handler : nullptr;
}

// MPI allows any order. The sends go ahead of the receives, to be on their way while those are
// posted, and nothing else is overtaken. Gives a bit for each that has started.
u64 start_sends(PyObject* requests) {
  static const Handler sends = find_handler("send"), receives = find_handler("receive");
  u64 started = 0;
  for (int index = 0; index < std::min<Py_ssize_t>(PySequence_Fast_GET_SIZE(requests), 64);
       ++index) {
    const nb::object request = nb::borrow(PySequence_Fast_ITEMS(requests)[index]);
    const Handler handler = handler_of(request.ptr());
    if (handler == receives) continue;
    if (handler != sends || !restart(request.ptr())) break;
    started |= u64(1) << index;
  }
  return started;
}

nb::object start_all(const Arguments& arguments) {
  PyObject* const requests = arguments.at(0);
  if (!PyList_CheckExact(requests) && !PyTuple_CheckExact(requests)) return {};
  u64 started = start_sends(requests);
  for (Py_ssize_t index = 0; index < PySequence_Fast_GET_SIZE(requests); ++index, started >>= 1) {
    if (started & 1) continue;
    const nb::object request = nb::borrow(PySequence_Fast_ITEMS(requests)[index]);
    if (!restart(request.ptr())) call_method<"Start">(request);
  }
  return nb::none();
}

PyObject* get_current(PyObject* self, void*) try {
  return to_python(as_state(self).current()).release().ptr();
} catch (const std::exception&) {
  current_error().restore();
  return nullptr;
}

int set_current(PyObject* self, PyObject* activity, void*) {
  as_state(self).end();
  Py_XSETREF(as_state(self).activity, activity == Py_None ? nullptr : Py_XNewRef(activity));
  return 0;
}

constexpr PyObject* State::* kReferences[] = {&State::request, &State::activity, &State::put_back,
                                              &State::start,   &State::method,   &State::arguments};

int traverse_state(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  const State& state = as_state(self);
  for (const auto member : kReferences) Py_VISIT(state.*member);
  return state.invocation.is_only_owner() ? state.invocation->traverse(visit, arg) : 0;
}

int clear_state(PyObject* self) {
  as_state(self).invocation = {};
  for (const auto member : kReferences) Py_CLEAR(as_state(self).*member);
  return 0;
}

void delete_state(PyObject* self) {
  PyObject_GC_UnTrack(self);
  if (as_state(self).weak_references) PyObject_ClearWeakRefs(self);
  clear_state(self);
  PyObject_GC_Del(self);
  Py_DECREF(state_type);
}

}  // namespace

void State::list() {
  State*& first = traits & kUnpacks ? to_unpack : in_place;
  Py_INCREF(this);
  next = first ? first : first = previous = this;
  previous = next->previous;
  previous->next = next->previous = this;
}

void State::unlist() {
  if (!next) return;
  State*& first = traits & kUnpacks ? to_unpack : in_place;
  if (first == this) first = next == this ? nullptr : next;
  previous->next = next;
  std::exchange(next, nullptr)->previous = previous;
  Py_DECREF(this);
}

void State::end() {
  is_native = false;
  unlist();
  invocation = {};
  Py_CLEAR(request);
}

// Making either object may let other threads in, and the second may be interrupted.
nb::object State::current() {
  if (const Shared<Invocation> running = invocation) {
    const nb::object made = new_core_request();
    if (runs(running)) {
      request = made.inc_ref().ptr();
      nb::inst_ptr<RequestState>(made)->begin(std::move(invocation), {});
    }
  }
  if (is_native) {
    const nb::object adopted = nb::borrow(request);
    nb::object made = call_python(from_adapter<"adopt">(), nb::handle(&ob_base), adopted,
                                  int(traits), nb::handle(put_back));
    if (is_native && adopted.is(request) && !invocation) {
      activity = made.release().ptr();
      end();
    }
  }
  return nb::borrow(activity);
}

nb::object start_request(Shared<Invocation> invocation, u8 traits, nb::handle put_back) {
  if (!invocation->unpackers.empty()) traits |= kUnpacks;
  const bool is_traced = invocation->plan->is_traced;
  const bool is_done = invocation->has_started() && invocation->has_succeeded();
  if (is_done && !(traits & (kReceives | kUnpacks)) && !is_traced) return finished_request();
  const nb::object transfer = invocation->finish();
  if (transfer.is_valid() || is_traced) {
    return request_for(make_request(std::move(invocation), transfer), traits, put_back);
  }
  for (Operation* operation : invocation->operations()) {
    operation->team().process().streams().adopt(*operation);
  }
  if (!(traits & (kReceives | kWrites))) let_go_of_some();
  nb::object held = new_request(std::move(invocation), traits, put_back);
  as_state(held).list();
  return held;
}

nb::object request_for(nb::object core_request, u8 traits, nb::handle put_back) {
  nb::object held = new_request({}, traits, put_back);
  as_state(held).request = core_request.release().ptr();
  if (traits & kWrites) as_state(held).list();
  return held;
}

nb::object finished_request(u8 traits) { return new_request({}, traits, {}); }

nb::object as_handle(nb::object result) {
  if (!Py_IS_TYPE(result.ptr(), state_type)) return result;
  nb::object handle = own(PyType_GenericAlloc(adapter_class<"Request">(), 0));
  slot_of<"STATE_SLOT">(handle.ptr()) = result.release().ptr();
  return handle;
}

void retract(nb::handle request) {
  const nb::python_error error = current_error();
  const nb::object activity = as_state(request).current();
  if (activity.is_valid()) call_method<"retract">(activity, error.value());
  throw error;
}

void refuse(nb::handle context) {
  const nb::python_error error = current_error();
  call_python(from_adapter<"refuse">(), context, error.value());
  throw error;
}

void catch_up(bool has_polled) {
  if (in_place || to_unpack) catch_up_natively(has_polled);
  if (PyDict_GET_SIZE(from_adapter<"under_way">().ptr()) > 0) {
    call_python(from_adapter<"settle_activities">());
  }
}

void bind_requests(nb::module_& module) {
  static PyMemberDef members[] = {
      {"start", T_OBJECT, offsetof(State, start), 0, nullptr},
      {"method", T_OBJECT, offsetof(State, method), 0, nullptr},
      {"arguments", T_OBJECT, offsetof(State, arguments), 0, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(State, weak_references), READONLY, nullptr},
      {}};
  static PyGetSetDef properties[] = {{"current", get_current, set_current, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(delete_state)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_state)},
                                {Py_tp_clear, reinterpret_cast<void*>(clear_state)},
                                {Py_tp_members, members},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec{"rankmesh._native.MpiRequestState", sizeof(State), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
  const nb::object type = own(PyType_FromSpec(&spec));
  module.attr("MpiRequestState") = type;
  state_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  module.def("catch_up", [] { catch_up(); });
  RequestState::make_all_requests = hand_all_to_python;
  define_handler("start", start_one);
  define_handler("start_all", start_all);
}

}  // namespace rankmesh::mpi
