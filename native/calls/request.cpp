#include "calls/request.hpp"

#include <ranges>
#include <thread>

namespace rankmesh {

void RequestState::begin(Shared<Invocation> invocation, nb::object transfer) {
  invocation_ = std::move(invocation);
  transfer_ = std::move(transfer);
  fork_depth_ = invocation_->fork_depth;
  if (transfer_.is_valid() || is_inherited()) return;
  // A small send is done already, and its memory is best reused at once.
  const bool gives_nothing =
      invocation_->plan->family == Family::messages && invocation_->plan->source == kNobody;
  if (has_succeeded()) return gives_nothing ? settle() : void();
  if ((next_ = std::exchange(first_, this))) next_->link_ = &next_;
  link_ = &first_;
  for (Operation* operation : invocation_->operations()) {
    operation->team().process().streams().adopt(*operation);
  }
}

void RequestState::unlist() {
  if (!link_) return;
  if (next_) next_->link_ = link_;
  *std::exchange(link_, nullptr) = next_;
}

void RequestState::end_with(nb::object value, nb::object error) {
  if (std::exchange(has_ended_, true)) return;
  value_ = std::move(value);
  error_ = std::move(error);
  unlist();
  const nb::object transfer = std::move(transfer_), finish = std::move(finish_);
  const Shared<Invocation> invocation = std::move(invocation_);
  if (invocation) match_ = std::move(invocation->match);
  if (transfer.is_valid()) callback<"forget_transfer">(transfer);
  if (invocation) invocation->end_span(error_);
  if (end_span_.is_valid() && !end_span_.is_none()) call_python(end_span_, error_);
}

bool RequestState::finish_soon() {
  note_thread();  // First, since it may let other threads in.
  if (!is_native()) return has_ended_;
  const Shared<Invocation> invocation = invocation_;
  return invocation->finish_soon();
}

Poll RequestState::poll() {
  if (has_ended_) return Poll::done;
  if (!is_native()) return Poll::unknown;
  const Shared<Invocation> invocation = invocation_;
  note_thread();
  return invocation->poll();
}

nb::object RequestState::transfer() {
  if (!has_ended_ && !transfer_.is_valid() && !invocation_->operations().empty()) {
    const Shared<Invocation> invocation = invocation_;
    nb::object made = invocation->make_transfer();
    // Making it has let other threads in.
    if (!has_ended_ && !transfer_.is_valid()) transfer_ = made;
  }
  if (link_) {  // Again, if a signal came between.
    callback<"keep_transfer">(nb::object(transfer_));
    unlist();
  }
  return to_python(transfer_);
}

// The call's own error is a value, and is kept. Anything that is raised in here may have come from
// a signal's handler, and leaves the request as it was, for the next wait to try again.
void RequestState::end_with_outcome() {
  const Shared<Invocation> invocation = invocation_;
  const nb::object transfer = transfer_, finish = finish_;
  const bool has_operations = invocation && !invocation->operations().empty();
  nb::object arrival;
  if (!transfer.is_valid() && !invocation->has_succeeded()) {
    throw nb::value_error("the request is not done");
  }
  if (transfer.is_valid() && !(has_operations && invocation->has_succeeded())) {
    if (nb::object error = call_method<"error">(transfer); !error.is_none()) {
      return end_with({}, std::move(error));
    }
    if (!has_operations || invocation->is_deferred()) arrival = call_method<"result">(transfer);
  }
  if (invocation) invocation->end_span({});
  end_with(invocation ? invocation->deliver(arrival) : call_python(finish, arrival));
}

void RequestState::settle() {
  const unsigned long thread = PyThread_get_thread_ident();
  while (settler_ && settler_ != thread && !is_inherited()) {
    const ReleasedGil released;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  if (has_ended_) return;
  const unsigned long outer = std::exchange(settler_, thread);
  try {
    end_with_outcome();
  } catch (const std::exception&) {
    settler_ = outer;
    throw;
  }
  settler_ = outer;
}

bool RequestState::has_failed() {
  if (has_ended_) return error_.is_valid();
  if (is_native() && !invocation_->has_failed()) return false;
  const nb::object known = transfer();
  return !known.is_none() && call_method<"done">(known).is(Py_True) &&
         !call_method<"error">(known).is_none();
}

nb::object RequestState::result() {
  if (!has_ended_) settle();
  if (!error_.is_valid()) return to_python(value_);
  const nb::object error = callback<"to_raise">(error_);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// Negative if none has succeeded yet, or if only their transfers can tell.
int RequestState::first_done(nb::list requests, bool may_wait) {
  const auto state_of = [](nb::handle each) { return nb::inst_ptr<RequestState>(each); };
  const auto find = [&] {
    for (int index = 0; nb::handle each : requests) {
      if (state_of(each)->has_ended_ || state_of(each)->has_succeeded()) return index;
      if (!state_of(each)->is_native() || state_of(each)->invocation_->has_failed()) return -1;
      ++index;
    }
    return -1;
  };
  if (const int index = find(); index >= 0 || !may_wait) return index;
  note_thread();
  std::vector<Shared<Invocation>> kept;
  std::vector<Invocation*> invocations;
  for (nb::handle each : requests) {
    if (!state_of(each)->is_native() || state_of(each)->invocation_->has_failed()) return -1;
    invocations.push_back(&*kept.emplace_back(state_of(each)->invocation_));
  }
  await_first(invocations);
  return find();
}

nb::list RequestState::with_no_transfer() {
  if (make_all_requests) make_all_requests();
  // Nothing that could start a collection is allocated while the list is walked.
  std::vector<nb::object> found;
  for (RequestState* each = first_; each; each = each->next_) {
    if (each->is_inherited()) continue;
    if (nb::object request = nb::find(*each); request.is_valid()) found.push_back(request);
  }
  nb::list requests;
  for (const nb::object& request : found | std::views::reverse) requests.append(request);
  return requests;
}

int RequestState::traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const auto& state = *nb::inst_ptr<RequestState>(self);
  for (const nb::object* each : {&state.transfer_, &state.finish_, &state.value_, &state.error_}) {
    Py_VISIT(each->ptr());
  }
  return state.invocation_.is_only_owner() ? state.invocation_->traverse(visit, arg) : 0;
}

int RequestState::clear(PyObject* self) {
  if (!nb::inst_ready(self)) return 0;
  auto& state = *nb::inst_ptr<RequestState>(self);
  state.has_ended_ = true;
  state.unlist();
  const Shared<Invocation> invocation = std::move(state.invocation_);
  for (nb::object* each : {&state.transfer_, &state.finish_, &state.value_, &state.error_}) {
    const nb::object dropped = std::move(*each);
  }
  return 0;
}

namespace {

void finalize_request(PyObject* self) {
  if (!nb::inst_ready(self) || !nb::inst_ptr<RequestState>(self)->is_unfinished()) return;
  const nb::error_scope pending_error;
  try {
    call_method<"_orphan">(self);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(self);
  }
}

std::pair<nb::object, RequestState*> new_request() {
  nb::object request = nb::inst_alloc(from_callbacks<"Request">());
  auto* state = new (nb::inst_ptr<RequestState>(request)) RequestState;
  nb::inst_mark_ready(request);
  return {request, state};
}

bool is_request(nb::handle object) {
  return object.type().is(from_callbacks<"Request">()) && nb::inst_ready(object);
}

nb::object finished_request(nb::object value) {
  const auto [request, state] = new_request();
  state->end_with(std::move(value));
  return request;
}

// A list of its own, if all of them are requests.
nb::list read_requests(nb::handle requests) {
  const auto listed = nb::steal<nb::list>(own(PySequence_List(requests.ptr())).release());
  for (nb::handle each : listed) {
    if (!is_request(each)) raise_from_callback<"not_a_request">(each);
  }
  return listed;
}

// Python takes over from the first that is not soon done.
nb::object wait_for_each(nb::handle requests) {
  const nb::list listed = read_requests(requests);
  nb::list results;
  for (nb::handle request : listed) {
    const nb::object result = wait_briefly(request);
    if (!result.is_valid()) return callback<"wait_for_all">(listed, nb::none());
    results.append(result);
  }
  return results;
}

}  // namespace

nb::object new_core_request() { return new_request().first; }

nb::object received_request(nb::object value, Match match) {
  const auto [request, state] = new_request();
  state->end_with(std::move(value));
  state->set_match(std::move(match));
  return request;
}

nb::object make_request(Shared<Invocation> invocation, nb::object transfer) {
  const auto [request, state] = new_request();
  state->begin(std::move(invocation), transfer);
  return request;
}

nb::object wait_briefly(nb::handle request) {
  if (!is_request(request)) return {};
  RequestState& state = *nb::inst_ptr<RequestState>(request);
  return state.finish_soon() ? state.result() : nb::object();
}

void bind_request(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(RequestState::traverse)},
                                {Py_tp_clear, reinterpret_cast<void*>(RequestState::clear)},
                                {Py_tp_finalize, reinterpret_cast<void*>(finalize_request)},
                                {}};
  nb::class_<RequestState>(module, "RequestState", nb::type_slots(slots))
      .def(nb::init<nb::object, nb::object, nb::object>(), nb::arg(), nb::arg(),
           nb::arg() = nb::none())
      .def("_finish_soon", &RequestState::finish_soon)
      .def("_poll",
           [](RequestState& self) {
             const Poll outcome = self.poll();
             return outcome == Poll::unknown ? nb::none()
                                             : nb::object(nb::bool_(outcome == Poll::done));
           })
      .def("_fill_out", &RequestState::fill_out)
      .def("_has_failed", &RequestState::has_failed)
      .def("_result", &RequestState::result)
      .def("_status", &RequestState::status)
      .def_prop_ro("_transfer", &RequestState::transfer);
  module.attr("FIRST_WAIT") = kFirstWait * 1e-9;
  module.def("finished_request", &finished_request, nb::arg().none());
  module.def("read_requests", &read_requests);
  module.def("wait_for_each", &wait_for_each);
  module.def("first_done", [](nb::handle requests, bool may_wait) {
    return RequestState::first_done(read_requests(requests), may_wait);
  });
  module.def("requests_with_no_transfer", &RequestState::with_no_transfer);
}

}  // namespace rankmesh
