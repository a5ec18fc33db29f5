// A request that a handler has started holds only the core's request. Python's side of it, an
// Activity, is made when Python first asks for `current`, and from then on Python alone ends it.
#include "mpi/requests.hpp"

#include "calls/request.hpp"
#include "mpi/status.hpp"

namespace rankmesh::mpi {
namespace {

struct State {
  bool is_native() const { return request != nullptr; }
  bool is_active() const { return request || activity; }
  RequestState* core() const {  // Null if there is nothing to wait for.
    return request && request != Py_None ? nb::inst_ptr<RequestState>(request) : nullptr;
  }
  void list();
  void unlist();
  void end() {
    unlist();
    Py_CLEAR(request);
  }

  PyObject_HEAD PyObject *request, *activity, *put_back;
  PyObject *start, *method, *arguments;  // Of a persistent request: Python's way, and a handler's.
  PyObject* weak_references;
  State *next, *previous;
  u8 traits;
};

// The native requests that may yet write to the program's memory, in rings that own them. Those
// that arrive in place need only progress, and the others must each be unpacked.
State *in_place = nullptr, *to_unpack = nullptr;
PyTypeObject* state_type = nullptr;

State& as_state(nb::handle object) { return *reinterpret_cast<State*>(object.ptr()); }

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

// Null if it is inactive. The caller has a reference to the state.
nb::object activity_of(State& state) {
  if (const nb::object request = nb::borrow(state.request); request.is_valid()) {
    nb::object made = call_python(from_adapter<"adopt">(), nb::handle(&state.ob_base), request,
                                  int(state.traits), nb::handle(state.put_back));
    if (request.is(state.request)) {  // Another thread may have come between.
      state.activity = made.release().ptr();
      state.end();
    }
  }
  return nb::borrow(state.activity);
}

nb::object new_state() { return own(PyType_GenericAlloc(state_type, 0)); }

nb::object new_request(nb::object core, u8 traits, nb::handle put_back) {
  nb::object state = new_state(), handle = own(PyType_GenericAlloc(adapter_class<"Request">(), 0));
  as_state(state).request = core.release().ptr();
  as_state(state).traits = traits;
  as_state(state).put_back = put_back.inc_ref().ptr();
  slot_of<"STATE_SLOT">(handle.ptr()) = state.release().ptr();
  return handle;
}

State& state_in(nb::handle request) { return as_state(slot_of<"STATE_SLOT">(request.ptr())); }

// Whether it has left its ring. With `polls`, everything advances once.
bool settle_if_done(State& state, bool polls) {
  const nb::object kept = nb::borrow(&state.ob_base), request = nb::borrow(state.request);
  RequestState& core = *state.core();
  const Poll outcome = polls ? core.poll() : core.look();
  if (outcome == Poll::pending) return false;
  if (outcome == Poll::unknown) {
    activity_of(state);
  } else {
    if (state.traits & kUnpacks) core.settle();
    if (request.is(state.request)) state.unlist();
  }
  return true;
}

[[gnu::noinline]] void catch_up_natively() {
  // One poll advances them all.
  while (in_place && settle_if_done(*in_place, true)) continue;
  if (in_place) in_place = in_place->next;
  while (to_unpack && settle_if_done(*to_unpack, true)) continue;
  // Settling one may let other threads change the ring, so the walk then starts again.
  for (State* each = to_unpack; each;) {
    each = settle_if_done(*each, false) ? to_unpack
           : each->next == to_unpack    ? nullptr
                                        : each->next;
  }
}

// The ways to complete requests, as in rankmesh/MPI/completion/requests.py.
enum Variant { kOne = 0, kAll = 1, kAny = 2, kSome = 3, kHow = 3, kBlocks = 4, kDecodes = 8 };

// One call that waits for requests or tests them. Until `end`, it has changed none.
class Completion {
 public:
  explicit Completion(int variant)
      : how_(variant & kHow), blocks_(variant & kBlocks), decodes_(variant & kDecodes) {}

  nb::object run(PyObject* requests, PyObject* statuses);

 private:
  struct Item {
    State& state() const { return as_state(held); }
    RequestState* core() const {
      return is_active() && !request.is_none() ? nb::inst_ptr<RequestState>(request) : nullptr;
    }
    bool is_active() const { return request.is_valid(); }

    nb::object handle, held, request, value;
    bool is_chosen = false;
  };

  bool add(PyObject* handle);
  bool read(PyObject* requests);
  bool await();
  bool choose();
  bool decode(Item& item) const;
  void report(const Item& item, PyObject* status) const;
  bool report_each(PyObject* statuses) const;
  nb::object result() const;
  void end();

  const int how_;
  const bool blocks_, decodes_;
  Item few_[8];
  std::vector<Item> many_;
  std::span<Item> items_;
  int active_ = 0, chosen_ = 0;
};

bool Completion::read(PyObject* requests) {
  if (how_ != kOne && !PyList_CheckExact(requests) && !PyTuple_CheckExact(requests)) return false;
  const size_t count = how_ == kOne ? 1 : PySequence_Fast_GET_SIZE(requests);
  PyObject** const handles = how_ == kOne ? &requests : PySequence_Fast_ITEMS(requests);
  if (count > std::size(few_)) many_.resize(count);
  items_ = {many_.empty() ? few_ : many_.data(), count};
  for (size_t index = 0; index < count; ++index) {
    Item& item = items_[index];
    item.handle = nb::borrow(handles[index]);
    if (!PyObject_TypeCheck(handles[index], adapter_class<"Request">())) return false;
    item.held = nb::borrow(slot_of<"STATE_SLOT">(handles[index]));
    if (item.held.is_valid() && item.held.is_none()) continue;
    if (!item.held.is_valid() || !Py_IS_TYPE(item.held.ptr(), state_type)) return false;
    if (item.state().activity) return false;
    active_ += (item.request = nb::borrow(item.state().request)).is_valid();
  }
  return true;
}

// False if it takes long, or if one has failed.
bool Completion::await() {
  if (blocks_ && how_ <= kAll) {
    return std::ranges::all_of(items_, [&](const Item& item) {
      if (!item.core() || item.core()->look() == Poll::done) return true;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return item.core()->finish_soon();
    });
  }
  RequestState* pending = nullptr;
  for (const Item& item : items_) {
    if (!item.is_active()) continue;
    const bool is_done = !item.core() || item.core()->look() == Poll::done;
    if (is_done && how_ == kAny) return true;
    if (!is_done && !pending) pending = item.core();
  }
  if (pending && pending->poll() == Poll::unknown) return false;
  if (!pending || !blocks_) return true;
  std::vector<RequestState*> waited;
  for (const Item& item : items_) {
    if (item.is_active() && !item.core()) return true;
    if (item.is_active()) waited.push_back(item.core());
  }
  return RequestState::first_done(waited, true) >= 0;
}

bool Completion::choose() {
  for (Item& item : items_) {
    if (!item.is_active()) continue;
    const Poll outcome = item.core() ? item.core()->look() : Poll::done;
    if (outcome == Poll::unknown) return false;
    chosen_ += item.is_chosen = outcome == Poll::done && (how_ != kAny || chosen_ == 0);
  }
  if (how_ == kAll && chosen_ < active_) {
    for (Item& item : items_) item.is_chosen = false;
    chosen_ = 0;
  }
  return true;
}

// False if the pickle is bad. Python then meets the same error, and ends the requests by its rules.
bool Completion::decode(Item& item) const {
  try {
    item.value = call_python(from_adapter<"unpickled">(), item.core()->result());
    return true;
  } catch (nb::python_error& error) {
    const nb::object activity = activity_of(item.state());
    if (!activity.is_valid() ||
        !call_method<"has_failed_with">(activity, error.value(), true).is(Py_True)) {
      throw;
    }
    return false;
  }
}

void Completion::report(const Item& item, PyObject* status) const {
  if (status == Py_None) return;
  const u8 traits = item.is_active() ? item.state().traits : 0;
  fill_status(status, traits & kHasNoPeer  ? kFromNobody
                      : traits & kReceives ? item.core()->found()
                                           : kNothing);
  if (how_ == kAll || how_ == kSome || !item.is_active()) clear_error(status);
}

bool Completion::report_each(PyObject* statuses) const {
  const bool is_empty = active_ == 0;
  if (statuses == Py_None || (chosen_ == 0 && (!is_empty || how_ == kSome))) return true;
  if (how_ == kOne || how_ == kAny) {
    const auto chosen = std::ranges::find_if(items_, &Item::is_chosen);
    return report(is_empty ? Item() : *chosen, statuses), true;
  }
  const Py_ssize_t count = how_ == kAll ? std::ssize(items_) : chosen_;
  if (!PyList_CheckExact(statuses)) return false;
  while (PyList_GET_SIZE(statuses) < count) {
    nb::borrow<nb::list>(statuses).append(call_python(from_adapter<"Status">()));
  }
  PyObject** next = PySequence_Fast_ITEMS(statuses);
  if (!std::all_of(next, next + count, is_status)) return false;
  for (const Item& item : items_) {
    if (how_ == kAll || item.is_chosen) report(item, *next++);
  }
  return true;
}

nb::object Completion::result() const {
  const nb::bool_ flag(chosen_ > 0 || active_ == 0);
  if (how_ <= kAll && !decodes_) return flag;
  if (how_ == kOne || how_ == kAny) {
    const auto chosen = std::ranges::find_if(items_, &Item::is_chosen);
    const nb::object value = chosen_ > 0 ? to_python(chosen->value) : nb::none();
    if (how_ == kOne) return blocks_ ? value : nb::make_tuple(flag, value);
    const nb::int_ index(chosen_ > 0 ? chosen - items_.begin() : kUndefined);
    if (blocks_) return decodes_ ? nb::object(nb::make_tuple(index, value)) : nb::object(index);
    return decodes_ ? nb::make_tuple(index, flag, value) : nb::make_tuple(index, flag);
  }
  nb::list indices, values;
  for (int index = 0; const Item& item : items_) {
    if (how_ == kSome && item.is_chosen) indices.append(index);
    if (decodes_ && (how_ == kAll || item.is_chosen)) values.append(to_python(item.value));
    ++index;
  }
  if (how_ == kAll) {
    return blocks_ ? nb::object(values) : nb::make_tuple(flag, flag ? values : nb::handle(Py_None));
  }
  if (active_ == 0)
    return decodes_ ? nb::object(nb::make_tuple(nb::none(), nb::none())) : nb::none();
  return decodes_ ? nb::object(nb::make_tuple(indices, values)) : indices;
}

void Completion::end() {
  for (const Item& item : items_) {
    if (!item.is_chosen) continue;
    State& state = item.state();
    if (item.request.is(state.request)) state.end();
    Py_CLEAR(state.activity);
    if (!state.start) Py_XSETREF(slot_of<"STATE_SLOT">(item.handle.ptr()), Py_NewRef(Py_None));
  }
}

nb::object Completion::run(PyObject* requests, PyObject* statuses) {
  const bool has_one_status = how_ == kOne || how_ == kAny;
  if ((has_one_status && !is_status_or_none(statuses)) || !read(requests) || !await() ||
      !choose()) {
    return {};
  }
  for (Item& item : items_) {
    if (!item.is_chosen || !item.core()) continue;
    item.core()->settle();
    if (item.request.is(item.state().request)) item.state().unlist();
    if (decodes_ && item.state().traits & kUnpickles && !decode(item)) return {};
  }
  catch_up();
  if (!report_each(statuses)) return {};
  nb::object made = result();
  end();
  return made;
}

nb::object complete(const Arguments& arguments) {
  return Completion(arguments.method.variant).run(arguments.raw[0], arguments.at(0));
}

// False if it is not a persistent request that a handler starts.
bool restart(PyObject* handle) {
  const nb::object held = nb::borrow(state_of<"Request">(handle));
  if (!held.is_valid() || !Py_IS_TYPE(held.ptr(), state_type)) return false;
  State& state = as_state(held);
  if (state.is_active() || !state.method) return false;
  const nb::object started = try_handler(state.method, state.arguments);
  if (!started.is_valid()) return false;
  State& fresh = state_in(started);
  Py_XSETREF(state.request, Py_NewRef(fresh.request));
  state.traits = fresh.traits;
  if (fresh.next && !state.next) state.list();
  fresh.end();
  return true;
}

nb::object start_one(const Arguments& arguments) {
  return restart(arguments.raw[0]) ? nb::none() : nb::object();
}

nb::object start_all(const Arguments& arguments) {
  for (nb::handle request : nb::handle(arguments.raw[0])) {
    if (!restart(request.ptr())) call_method<"Start">(request);
  }
  return nb::none();
}

PyObject* get_current(PyObject* self, void*) try {
  return to_python(activity_of(as_state(self))).release().ptr();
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
  for (const auto member : kReferences) Py_VISIT(as_state(self).*member);
  return 0;
}

int clear_state(PyObject* self) {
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

nb::object start_request(Shared<Invocation> invocation, u8 traits, nb::handle put_back) {
  if (!invocation->unpackers.empty()) traits |= kUnpacks;
  const bool is_done = invocation->has_started() && invocation->has_succeeded();
  if (is_done && !(traits & (kReceives | kUnpacks)) && !invocation->plan->is_traced) {
    return finished_request();
  }
  nb::object transfer = invocation->finish();
  nb::object handle = new_request(make_request(std::move(invocation), transfer), traits, put_back);
  if (traits & kWrites) state_in(handle).list();
  return handle;
}

nb::object finished_request(u8 traits) { return new_request(nb::none(), traits, {}); }

void retract(nb::handle request) {
  const nb::python_error error = current_error();
  const nb::object held = nb::borrow(state_of<"Request">(request.ptr()));
  if (held.is_valid()) {
    const nb::object activity = activity_of(as_state(held));
    if (activity.is_valid()) call_method<"retract">(activity, error.value());
  }
  throw error;
}

void catch_up() {
  if (in_place || to_unpack) catch_up_natively();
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
  module.def("catch_up", &catch_up);
  define_handler("complete", complete);
  define_handler("start", start_one);
  define_handler("start_all", start_all);
}

}  // namespace rankmesh::mpi
