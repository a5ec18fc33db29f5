// The handler of Wait, Test and their kin, for requests that native code alone has dealt with.
#include "calls/small_vector.hpp"
#include "mpi/request_state.hpp"
#include "mpi/status.hpp"

namespace rankmesh::mpi {
namespace {

// As in rankmesh/MPI/completion/requests.py.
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
    bool is_active() const { return held.is_valid(); }
    Poll look() const { return invocation ? invocation->look() : Poll::done; }

    nb::object handle, held, value;
    Shared<Invocation> invocation;
    bool is_chosen = false;
  };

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
  SmallVector<Item, 8> items_;
  int active_ = 0, chosen_ = 0;
};

bool Completion::read(PyObject* requests) {
  if (how_ != kOne && !PyList_CheckExact(requests) && !PyTuple_CheckExact(requests)) return false;
  const size_t count = how_ == kOne ? 1 : PySequence_Fast_GET_SIZE(requests);
  PyObject** const handles = how_ == kOne ? &requests : PySequence_Fast_ITEMS(requests);
  items_.make(count);
  for (size_t index = 0; index < count; ++index) {
    Item& item = items_[index];
    item.handle = nb::borrow(handles[index]);
    if (!PyObject_TypeCheck(handles[index], adapter_class<"Request">())) return false;
    PyObject* const held = slot_of<"STATE_SLOT">(handles[index]);
    if (held == Py_None) continue;
    if (!held || !Py_IS_TYPE(held, state_type)) return false;
    const State& state = as_state(held);
    if (state.activity || state.request) return false;
    if (!state.is_native) continue;
    item.held = nb::borrow(held);
    item.invocation = state.invocation;
    ++active_;
  }
  return true;
}

// False if it takes long, or if one has failed.
bool Completion::await() {
  if (blocks_ && how_ <= kAll) {
    return std::ranges::all_of(items_, [&](const Item& item) {
      if (const Poll outcome = item.look(); outcome != Poll::pending) return outcome == Poll::done;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
      return item.invocation->finish_soon();
    });
  }
  const auto is_done = [](const Item& item) {
    return item.is_active() && item.look() == Poll::done;
  };
  if (how_ == kAny && std::ranges::any_of(items_, is_done)) return true;
  const auto pending =
      std::ranges::find_if(items_, [&](const Item& item) { return item.look() != Poll::done; });
  if (pending == items_.end()) return true;
  if (pending->invocation->poll() == Poll::unknown) return false;
  if (!blocks_ || std::ranges::any_of(items_, is_done)) return true;
  std::vector<Invocation*> waited;
  for (const Item& item : items_) {
    if (item.look() == Poll::unknown) return false;
    if (item.is_active()) waited.push_back(&*item.invocation);
  }
  await_first(waited);
  return std::ranges::any_of(items_, is_done);
}

bool Completion::choose() {
  for (Item& item : items_) {
    if (!item.is_active()) continue;
    const Poll outcome = item.look();
    // Another thread may have handed it to Python, or ended it.
    if (outcome == Poll::unknown || !item.state().is_native ||
        !item.state().runs(item.invocation)) {
      return false;
    }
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
    item.value = unpickle_message(item.invocation->deliver({}));
    return true;
  } catch (nb::python_error& error) {
    const nb::object activity = item.state().current();
    if (!activity.is_valid() ||
        !call_method<"has_failed_with">(activity, error.value(), true).is(Py_True)) {
      throw;
    }
    return false;
  }
}

void Completion::report(const Item& item, PyObject* status) const {
  const u8 traits = item.is_active() ? item.state().traits : 0;
  if (traits & kReceives) item.invocation->deliver({});
  fill_status(status, traits & kHasNoPeer  ? kFromNobody
                      : traits & kReceives ? item.invocation->match.found()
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
    state.end();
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
    if (!item.is_chosen || !item.invocation) continue;
    State& state = item.state();
    if (state.traits & kUnpacks) item.invocation->deliver({});
    if (state.runs(item.invocation)) state.unlist();
    if (decodes_ && state.traits & kUnpickles && !decode(item)) return {};
  }
  catch_up(chosen_ == 0 && active_ > 0);
  if (!report_each(statuses)) return {};
  nb::object made = result();
  end();
  return made;
}

// What a loop of tests mostly finds.
bool is_still_pending(PyObject* request) {
  PyObject* const held = state_of<"Request">(request);
  if (!held || !Py_IS_TYPE(held, state_type)) return false;
  const Shared<Invocation> invocation = as_state(held).invocation;
  return invocation && invocation->poll() == Poll::pending;
}

nb::object complete(const Arguments& arguments) {
  if (arguments.method.variant == kOne && is_still_pending(arguments.raw[0])) {
    return catch_up(true), nb::bool_(false);
  }
  return Completion(arguments.method.variant).run(arguments.raw[0], arguments.at(0));
}

}  // namespace

void define_completion() { define_handler("complete", complete); }

}  // namespace rankmesh::mpi
