// Sends, receives and probes, and `sendrecv`, which is a receive and a send at once.
#include "calls/invocation.hpp"
#include "calls/pickling.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

i64 read_tag(PyObject* given, bool may_be_any) {
  if (may_be_any && from_callbacks<"ANY">().is(given)) return kAnyTag;
  if (i64 tag; read_integer(given, tag) && 0 <= tag && tag < INT64_MAX) return tag;
  return nb::cast<i64>(callback<"tag_of">(nb::handle(given), may_be_any));
}

// Gives the tag, or nothing if the call has no peer.
std::optional<i64> read_operands(PlanCache& plans, const Arguments& arguments,
                                 Invocation& invocation, Array& x, Array& out) {
  const nb::handle given_x = arguments[Role::x], given_out = arguments[Role::out];
  const bool sends = arguments[Role::dest] != Py_None;
  invocation.plan = plans.find(arguments, invocation.x, x);
  const Plan& plan = *invocation.plan;
  plan.prepare_send();
  const bool receives = plan.source != kNobody;
  if (!sends && !receives) return std::nullopt;
  const i64 tag = read_tag(arguments[Role::tag], plan.any_tag);
  if (!sends) {
    invocation.x.classify(given_x);
  } else if (plan.pickles) {
    invocation.x.take_pickle(pickle_object(given_x, plans.limits.max_bytes, Py_None), x);
  } else {
    invocation.x.read(given_x, plans.limits, x);
  }
  if (receives && !given_out.is_none()) invocation.out.read_out(given_out, plans.limits, out);
  if (may_overlap(x, out)) invocation.x.copy(x);
  if (invocation.is_async) invocation.outlive_call();
  return tag;
}

// Whether a probe that must not wait has found nothing, and has been withdrawn.
bool finds_nothing(Receive& probe) {
  if (!probe.done()) {
    const ReleasedGil released;
    Operation* const waited[] = {&probe};
    probe.team().process().wait_any(waited, 0, false);
  }
  return !probe.done() && probe.cancel();
}

class Filler final : public ShortTaker {
 public:
  Filler(const Array& out, bool is_loose) : out_(out), is_loose_(is_loose) {}

  bool take(Description description, const char* payload) override {
    if (!(is_loose_ ? fits_loosely(out_, description) : out_.fits(description))) return false;
    View(out_).write(0, description.bytes(), payload);
    return true;
  }

 private:
  const Array& out_;
  const bool is_loose_;
};

bool fill_at_once(Invocation& invocation, const Array& out, i64 tag) {
  const Plan& plan = *invocation.plan;
  if (!out || invocation.is_async || plan.wants_status || out.bytes() > kLargestShort) return false;
  Filler filler(out, plan.subcontext & kLoose);
  Found found;
  if (!receive_at_once(plan, tag, filler, found)) return false;
  invocation.match.source = found.source;
  invocation.match.tag = found.tag;
  invocation.match.bytes = found.bytes;
  return true;
}

// False if the receive was cancelled.
bool note_match(Invocation& invocation, nb::handle arrival) {
  Match& match = invocation.match;
  const Plan& plan = *invocation.plan;
  if (arrival) {
    if (arrival.is_none() || attribute<"source">(arrival).equal(nb::int_(kAnyRank))) return false;
    match.arrival = nb::make_tuple(plan.python, arrival);
    return true;
  }
  if (match) return true;
  auto& receive = static_cast<Receive&>(*invocation.operations()[0]);
  if (receive.failure()) return false;
  if (!(plan.wants_status || invocation.is_async || invocation.keeps_match)) return true;
  match.source = receive.found_source + plan.source_shift;
  match.tag = receive.found_tag;
  match.description = std::move(receive.found_description);
  if (match.description.empty()) {
    match.description.resize(receive.out.description_words());
    receive.out.describe(match.description.data());
  }
  match.bytes = Description(match.description.data()).bytes();
  return true;
}

nb::object received_value(Invocation& invocation, nb::handle arrival) {
  Operand& out = invocation.out;
  if (invocation.plan->pickles) return unpickle(invocation.pickled_result(arrival), {});
  if (out.given.is_valid()) return out.write_back(), out.given;
  if (arrival) return invocation.fresh_result(out, arrival);
  return invocation.fresh_result(out, *invocation.result_spec, *invocation.result_block);
}

}  // namespace

bool send_at_once(const Plan& plan, const Array& x, i64 tag) {
  if (!plan.native_team() || plan.is_traced) return false;
  Team& team = **plan.native_team();
  if (!team.process().mailbox().send_short(team, plan.dest, tag, plan.subcontext, x, plan.channel))
    return false;
  team.process().streams().count_call();
  note_call_ended(team.process());
  team.flush();
  return true;
}

Poll peek_at_once(const Plan& plan, i64 tag, Found& found) {
  if (!plan.native_team() || plan.is_traced) return Poll::unknown;
  Team& team = **plan.native_team();
  Process& process = team.process();
  if (team.broken() || process.active_teams() > 0) return Poll::unknown;
  const auto seen =
      process.mailbox().peek({tag, team.context_id(), plan.source, plan.subcontext}, team.span());
  team.flush();
  if (seen) {
    found = {seen->source + plan.source_shift, seen->tag, seen->bytes};
    return Poll::done;
  }
  return plan.polls && !is_time_for_whole_poll() ? Poll::pending : Poll::unknown;
}

bool receive_at_once(const Plan& plan, i64 tag, ShortTaker& taker, Found& found) {
  if (!plan.native_team() || plan.is_traced || plan.span()) return false;
  Team& team = **plan.native_team();
  if (team.broken()) return false;
  const auto seen = team.process().mailbox().receive_short(
      {tag, team.context_id(), plan.source, plan.subcontext}, team.spins(3 * kSpinsWithGil), taker);
  if (!seen) return false;
  found = {seen->source + plan.source_shift, seen->tag, seen->bytes};
  team.process().streams().count_call();
  note_call_ended(team.process());
  return true;
}

bool start_message(Invocation& invocation, const Array& x, i64 send_tag, const Array& out,
                   i64 receive_tag) {
  const Plan& plan = *invocation.plan;
  const bool receives = plan.source != kNobody;
  const bool sends = x && !send_at_once(plan, x, send_tag);
  if (!sends && (!receives || fill_at_once(invocation, out, receive_tag)))
    return invocation.skip(), true;
  invocation.bytes = std::max(x.bytes(), out.bytes());
  const std::shared_ptr<Team>* team = invocation.begin([&] {
    return nb::make_tuple(invocation.x.buffer(x), invocation.out.buffer(out),
                          receives ? receive_tag : send_tag);
  });
  if (team && receives) {
    auto receive = addressed<Receive>(*team, plan.source, receive_tag, plan.subcontext);
    receive->out = out;
    receive->pickle = plan.pickles;
    receive->peek = plan.peeks;
    Receive& started = *receive;
    invocation.start(std::move(receive));
    if (plan.polls && finds_nothing(started)) return false;
  }
  if (!team || !sends) return true;
  auto send = addressed<Send>(*team, plan.dest, send_tag, plan.subcontext);
  send->x = x;
  invocation.start(std::move(send));
  return true;
}

nb::object call_message(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  Array x, out;
  try {
    const std::optional<i64> tag = read_operands(plans, arguments, invocation, x, out);
    if (!tag) invocation.skip();
    if (tag && !start_message(invocation, x, *tag, out, *tag)) return nb::none();
  } catch (const std::exception&) {
    return invocation.refuse(arguments);
  }
  return invocation.is_immediate() ? deliver_message(invocation, {}) : invocation.finish();
}

nb::object deliver_message(Invocation& invocation, nb::handle outcome) {
  const Plan& plan = *invocation.plan;
  if (plan.source == kNobody) {
    const bool gives_pair = plan.wants_status && !plan.peeks;
    return gives_pair ? nb::object(nb::make_tuple(nb::none(), nb::none())) : nb::none();
  }
  // A `sendrecv` has a list, with the receive first.
  const bool is_list = outcome && PyList_Check(outcome.ptr());
  const nb::handle arrival = is_list ? PyList_GET_ITEM(outcome.ptr(), 0) : outcome;
  if (!note_match(invocation, arrival)) return nb::none();
  if (plan.peeks) return invocation.keeps_match ? nb::none() : invocation.match.status();
  nb::object value = received_value(invocation, arrival);
  // Only the request of an `irecv` has a status.
  if (!plan.any_tag && invocation.is_async) invocation.match = {};
  return plan.wants_status ? nb::make_tuple(value, invocation.match.status()) : value;
}

Found Match::found() const {
  if (!arrival.is_valid()) return {source, tag, bytes};
  const nb::object known = status();
  i64 bytes = nb::cast<i64>(attribute<"itemsize">(known[3]));
  for (nb::handle length : known[2]) bytes *= nb::cast<i64>(length);
  return {nb::cast<int>(known[0]), nb::cast<i64>(known[1]), bytes};
}

nb::object Match::status() const {
  if (arrival.is_valid()) return call_method<"status_of">(arrival[0], nb::object(arrival[1]));
  if (description.empty()) return nb::none();
  Array spec;
  spec.take_spec(Description(description.data()));
  const bool is_object = spec.dtype == Dtype::pickle;
  const nb::object shape = own(PyTuple_New(is_object ? 0 : spec.ndim));
  for (int axis = 0; !is_object && axis < spec.ndim; ++axis) {
    PyTuple_SET_ITEM(shape.ptr(), axis, nb::int_(spec.shape[axis]).release().ptr());
  }
  return make_record(from_callbacks<"Status">(), {nb::int_(source), nb::int_(tag), shape,
                                                  is_object ? object_dtype() : dtype_of(spec)});
}

}  // namespace rankmesh
