// The handlers of the adapter's point-to-point calls.
#include "calls/pickling.hpp"
#include "calls/request.hpp"
#include "mpi/buffers.hpp"
#include "mpi/comm.hpp"
#include "mpi/requests.hpp"
#include "mpi/status.hpp"
#include "python/numpy.hpp"

namespace rankmesh::mpi {
namespace {

// The variants, as in rankmesh/MPI/messages/methods.py.
enum MessageVariant {
  kImmediate = 1,
  kSynchronousMode = 2,
  kBuffered = 4,
  kReplaces = 8,
  kHolds = 16,
  kPickles = 32
};

struct Envelope {
  i64 peer = kProcNull, tag = 0;
};

bool read_envelope(const Comm& comm, PyObject* peer, PyObject* tag, bool may_be_any, Envelope& to) {
  return comm && read_plain_integer(peer, to.peer) && read_plain_integer(tag, to.tag) &&
         (may_be_any ? kAnySource : kProcNull) <= to.peer && to.peer < comm->peers &&
         (may_be_any ? kMpiAnyTag : 0) <= to.tag && to.tag <= INT_MAX &&
         (!may_be_any || PyDict_GET_SIZE(comm->put_back.ptr()) == 0);
}

enum class Purpose : u8 { transfer, synchronous, both, probe, poll };

Shared<Plan> find_plan(const Comm& comm, i64 dest, i64 source, Purpose purpose) {
  const u64 peers = u64(u32(dest)) << 32 | u32(source);
  return comm.find_plan(Family::messages, {u64(purpose), peers}, [&] {
    return call_python(from_adapter<"plan_message">(), comm.context, dest, source,
                       purpose == Purpose::synchronous, purpose == Purpose::both,
                       purpose >= Purpose::probe, purpose == Purpose::poll);
  });
}

// Waits for a blocking call's receive, if it has one, and says what that has found.
nb::object finish_receiving(Invocation& invocation, PyObject* status) {
  invocation.keeps_match = status != Py_None || !invocation.unpackers.empty();
  try {
    if (!invocation.is_immediate() || !invocation.unpackers.empty()) invocation.finish();
  } catch (nb::python_error& error) {
    if (!invocation.operations().empty() && invocation.operations()[0]->has_succeeded()) {
      invocation.deliver({});  // It was interrupted, with the message taken.
    }
    const nb::object reworded = call_python(from_adapter<"as_truncation">(), error.value());
    if (reworded.is_none()) throw;
    PyErr_SetObject(reworded.type().ptr(), reworded.ptr());
    throw nb::python_error();
  }
  if (status != Py_None) {
    fill_status(status,
                invocation.plan->source == kNobody ? kFromNobody : invocation.match.found());
  }
  catch_up();
  return nb::none();
}

nb::object pickle_message(nb::handle object) {
  return pickle_object(object, INT64_MAX, from_adapter<"pickle">());
}

// (buf, dest, tag)
nb::object send(const Arguments& arguments) {
  const int variant = arguments.method.variant;
  const Comm comm(arguments.raw[0]);
  Envelope to;
  if (!read_envelope(comm, arguments.at(1), arguments.at(2), false, to)) return {};
  if (to.peer == kProcNull) return variant & kImmediate ? finished_request() : nb::none();
  Shared<Plan> plan =
      find_plan(comm, to.peer, kProcNull,
                variant & kSynchronousMode ? Purpose::synchronous : Purpose::transfer);
  if (!plan) return {};
  const nb::object spec =
      variant & kPickles ? pickle_message(arguments.at(0)) : nb::borrow(arguments.at(0));
  plan->prepare_send();
  Buffer buffer(variant & kImmediate);
  Region region;
  if (!buffer.read(spec.ptr(), false, region) || region.bytes() > comm.max_bytes()) return {};
  Array x;
  Operand operand;
  buffer.as_source(region, Form::strided, operand, x);
  if (send_at_once(*plan, x, to.tag)) return variant & kImmediate ? finished_request() : nb::none();
  if (variant & kBuffered) buffer.as_source(region, Form::copy, operand, x);
  const auto start = [&](Invocation& invocation) {
    invocation.plan = std::move(plan);
    invocation.x = std::move(operand);
    start_message(invocation, x, to.tag, Array(), 0);
  };
  if (!(variant & (kImmediate | kBuffered))) {
    Invocation invocation(false);
    start(invocation);
    return invocation.finish();
  }
  auto invocation = Shared<Invocation>::make(true);
  start(*invocation);
  nb::object request = start_request(std::move(invocation), 0);
  // A buffered send goes on without its request.
  return !(variant & kBuffered) ? request : variant & kImmediate ? finished_request() : nb::none();
}

// (buf, source, tag[, status])
nb::object receive(const Arguments& arguments) {
  const bool is_immediate = arguments.method.variant & kImmediate;
  PyObject* const status = is_immediate ? Py_None : arguments.at(3);
  const Comm comm(arguments.raw[0]);
  Envelope from;
  if (!read_envelope(comm, arguments.at(1), arguments.at(2), true, from) ||
      !is_status_or_none(status)) {
    return {};
  }
  if (from.peer == kProcNull) {
    fill_status(status, kFromNobody);
    return is_immediate ? finished_request(kHasNoPeer) : nb::none();
  }
  Buffer buffer(is_immediate);
  Region region;
  if (!buffer.read(arguments.at(0), true, region) || region.bytes() > comm.max_bytes()) return {};
  Shared<Plan> plan = find_plan(comm, kProcNull, from.peer, Purpose::transfer);
  if (!plan) return {};
  const auto start = [&](Invocation& invocation) {
    Array out;
    invocation.plan = std::move(plan);
    buffer.as_target(region, Form::strided, invocation.out, out, invocation);
    start_message(invocation, Array(), 0, out, from.tag);
  };
  if (is_immediate) {
    auto invocation = Shared<Invocation>::make(true);
    start(*invocation);
    return start_request(std::move(invocation), kWrites | kReceives);
  }
  Invocation invocation(false);
  start(invocation);
  return finish_receiving(invocation, status);
}

// (sendbuf, dest, sendtag, recvbuf, source, recvtag, status), or with one buffer for both.
nb::object send_and_receive(const Arguments& arguments) {
  const bool replaces = arguments.method.variant & kReplaces;
  const int rest = replaces ? 3 : 4;
  PyObject* const status = arguments.at(rest + 2);
  const Comm comm(arguments.raw[0]);
  Envelope to, from;
  if (!read_envelope(comm, arguments.at(1), arguments.at(2), false, to) ||
      !read_envelope(comm, arguments.at(rest), arguments.at(rest + 1), true, from) ||
      !is_status_or_none(status)) {
    return {};
  }
  const bool sends = to.peer != kProcNull, receives = from.peer != kProcNull;
  if (!sends && !receives) return fill_status(status, kFromNobody), nb::none();
  Shared<Plan> plan =
      find_plan(comm, to.peer, from.peer, sends && receives ? Purpose::both : Purpose::transfer);
  if (!plan || !plan->native_team()) return {};  // An engine in Python takes one tag for both.
  plan->prepare_send();
  Buffer source(false), target(false);
  Region sent, wanted;
  if ((sends && (!source.read(arguments.at(0), false, sent) || sent.bytes() > comm.max_bytes())) ||
      (receives && (!target.read(arguments.at(replaces ? 0 : 3), true, wanted) ||
                    wanted.bytes() > comm.max_bytes()))) {
    return {};
  }
  Invocation invocation(false);
  invocation.plan = std::move(plan);
  Array x, out;
  if (sends) source.as_source(sent, Form::strided, invocation.x, x);
  if (receives) target.as_target(wanted, Form::strided, invocation.out, out, invocation);
  if (sends && receives && replaces) {
    send_at_once(*invocation.plan, x, to.tag) ? void(x.dtype = Dtype::none)
                                              : source.as_source(sent, Form::copy, invocation.x, x);
  }
  start_message(invocation, x, to.tag, out, from.tag);
  return finish_receiving(invocation, status);
}

// (source, tag, status)
nb::object probe(const Arguments& arguments) {
  const bool polls = arguments.method.variant & kImmediate;
  PyObject* const status = arguments.at(2);
  const Comm comm(arguments.raw[0]);
  Envelope from;
  if (!read_envelope(comm, arguments.at(0), arguments.at(1), true, from) ||
      from.peer == kProcNull || !is_status_or_none(status)) {
    return {};
  }
  Shared<Plan> plan = find_plan(comm, kProcNull, from.peer, polls ? Purpose::poll : Purpose::probe);
  if (!plan) return {};
  Found found;
  Poll outcome = peek_at_once(*plan, from.tag, found);
  if (outcome == Poll::unknown) {
    Invocation invocation(false);
    invocation.plan = std::move(plan);
    invocation.keeps_match = true;
    if (start_message(invocation, Array(), 0, Array(), from.tag)) invocation.finish();
    if (invocation.match) found = invocation.match.found();
    outcome = invocation.match ? Poll::done : Poll::pending;
  }
  catch_up();
  if (outcome == Poll::done) fill_status(status, found);
  return nb::bool_(outcome == Poll::done);
}

// Copies a short message of bytes. Making them runs no Python, so the mailbox may be locked.
class BytesTaker final : public ShortTaker {
 public:
  bool take(Description description, const char* payload) override {
    if (description.dtype() != Dtype::uint8 || description.ndim() != 1) return false;
    data = nb::steal(PyBytes_FromStringAndSize(payload, description.bytes()));
    return data.is_valid() || (PyErr_Clear(), false);
  }

  nb::object data;
};

// Takes a message of any length, and gives the object in it, or with `holds` an MPI.Message.
nb::object take_whole(const Comm& comm, Shared<Plan> plan, i64 tag, PyObject* status, bool holds) {
  constexpr u8 kTraits = kReceives | kUnpickles;
  const auto hand_over = [&](nb::handle data, Found found) {
    catch_up();
    fill_status(status, found);
    if (!holds) return unpickle_message(data);
    return call_python(from_adapter<"hold">(), data,
                       nb::make_tuple(found.source, found.tag, found.bytes));
  };
  BytesTaker taker;
  if (Found found; receive_at_once(*plan, tag, taker, found)) try {
      return hand_over(taker.data, found);
    } catch (const std::exception&) {
      Array array;
      Operand().take_pickle(taker.data, array);
      array.dtype = Dtype::uint8;
      Match match{
          found.source, found.tag, found.bytes, std::vector<i64>(array.description_words()), {}};
      array.describe(match.description.data());
      load_numpy();
      retract(request_for(received_request(wrap_view(array, taker.data), match), kTraits,
                          comm->put_back));
    }
  auto invocation = Shared<Invocation>::make(true);
  invocation->plan = std::move(plan);
  start_message(*invocation, Array(), 0, Array(), tag);
  const bool is_done =
      invocation->has_started() && !invocation->plan->is_traced && invocation->finish_soon();
  const nb::object request = start_request(invocation, kTraits, comm->put_back);
  try {
    if (is_done) {
      const nb::object data = invocation->deliver({});
      return hand_over(data, invocation->match.found());
    }
    if (holds) return call_python(from_adapter<"hold_request">(), request, nb::handle(status));
    return call_method<"wait">(as_handle(request), nb::handle(status));
  } catch (const std::exception&) {
    retract(request);
  }
}

// (buf, source, tag[, status])
nb::object receive_whole(const Arguments& arguments) {
  const int variant = arguments.method.variant;
  PyObject* const status = variant & kImmediate ? Py_None : arguments.at(3);
  const Comm comm(arguments.raw[0]);
  Envelope from;
  const bool has_size = variant & kImmediate && PyLong_CheckExact(arguments.at(0));
  if ((arguments.at(0) != Py_None && !has_size) ||
      !read_envelope(comm, arguments.at(1), arguments.at(2), true, from) ||
      from.peer == kProcNull || !is_status_or_none(status)) {
    return {};
  }
  Shared<Plan> plan = find_plan(comm, kProcNull, from.peer, Purpose::transfer);
  if (!plan) return {};
  if (!(variant & kImmediate))
    return take_whole(comm, std::move(plan), from.tag, status, variant & kHolds);
  auto invocation = Shared<Invocation>::make(true);
  invocation->plan = std::move(plan);
  start_message(*invocation, Array(), 0, Array(), from.tag);
  return start_request(std::move(invocation), kReceives | kUnpickles, comm->put_back);
}

// (obj, dest, sendtag, recvbuf, source, recvtag, status)
nb::object send_and_receive_whole(const Arguments& arguments) {
  const Comm comm(arguments.raw[0]);
  Envelope to, from;
  if (!read_envelope(comm, arguments.at(1), arguments.at(2), false, to) ||
      !read_envelope(comm, arguments.at(4), arguments.at(5), true, from) || to.peer == kProcNull ||
      from.peer == kProcNull || arguments.at(3) != Py_None || !is_status_or_none(arguments.at(6))) {
    return {};
  }
  const Shared<Plan> sending = find_plan(comm, to.peer, kProcNull, Purpose::transfer);
  if (!sending) return {};
  sending->prepare_send();
  Shared<Plan> receiving = find_plan(comm, kProcNull, from.peer, Purpose::transfer);
  if (!receiving) return {};
  Array x;
  const nb::object data = pickle_message(arguments.at(0));
  Operand().take_pickle(data, x);
  x.dtype = Dtype::uint8;
  if (x.bytes() > comm.max_bytes() || !send_at_once(*sending, x, to.tag)) {
    const auto at = [&](int place) { return nb::handle(arguments.at(place)); };
    return call_python(from_adapter<"exchange_pickle">(), nb::handle(arguments.raw[0]), data, at(1),
                       at(2), at(3), at(4), at(5), at(6));
  }
  return take_whole(comm, std::move(receiving), from.tag, arguments.at(6), false);
}

}  // namespace

nb::object unpickle_message(nb::handle data) {
  Memory memory{};
  if (PyBytes_CheckExact(data.ptr())) {
    memory.data = PyBytes_AS_STRING(data.ptr());
    memory.bytes = PyBytes_GET_SIZE(data.ptr());
  } else if (load_numpy(); !read_memory(data, memory)) {
    throw nb::type_error("expected a message's bytes");
  }
  return memory.bytes == 0
             ? nb::none()
             : unpickle({memory.data, size_t(memory.bytes)}, from_adapter<"pickle">());
}

void define_messages(nb::module_& module) {
  module.def("unpickle_message", &unpickle_message);
  define_handler("send_and_receive_whole", send_and_receive_whole);
  define_handler("send", send);
  define_handler("receive", receive);
  define_handler("send_and_receive", send_and_receive);
  define_handler("probe", probe);
  define_handler("receive_whole", receive_whole);
}

}  // namespace rankmesh::mpi
