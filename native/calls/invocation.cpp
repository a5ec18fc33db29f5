#include "calls/invocation.hpp"

#include <nanobind/stl/vector.h>

#include "calls/packed_tree.hpp"
#include "python/numpy.hpp"
#include "python/torch.hpp"

namespace rankmesh {
namespace {

// Null unless Python has a number of that very dtype.
nb::object make_number(const Array& array) {
  switch (array.dtype) {
    case Dtype::float64:
      return own(PyFloat_FromDouble(read_as<double>(array.data)));
    case Dtype::int64:
      return own(PyLong_FromLongLong(read_as<i64>(array.data)));
    case Dtype::boolean:
      return nb::bool_(*array.data != 0);
    case Dtype::complex128:
      return own(PyComplex_FromCComplex(read_as<Py_complex>(array.data)));
    default:
      return {};
  }
}

}  // namespace

void Invocation::begin_in_python(nb::tuple operands) {
  if (plan->is_traced && !plan->polls) {
    span_ = call_method<"begin_span">(plan->python, operands, !is_async);
  }
  python_operands_ = std::move(operands);
}

void Invocation::add(OperationHandle handle) {
  if (count_ == 0) point_to(*handle.operation);
  operations_[count_] = handle.operation.get();
  handles_[count_++].emplace(std::move(handle));
}

void Invocation::start(std::unique_ptr<Operation> operation) {
  operation->team().process().streams().count_call();
  OperationHandle handle(std::move(operation));
  handle.start();
  add(std::move(handle));
}

void Invocation::start(const std::shared_ptr<Team>& team, Call& call, InlineResult& result) {
  OperationHandle handle = start_unless_inline(team, call, result, is_async);
  if (!handle.operation) {
    if (is_async) kept_result_.emplace(std::move(result));
    return take_result(is_async ? *kept_result_ : result);
  }
  add(std::move(handle));
  point_to(*static_cast<Collective*>(operations_[0]));
  if (result.block) *result_block = std::move(result.block);
}

void Invocation::outlive_call() {
  x.outlive_call();
  out.outlive_call();
  for (Operand& port : ports) port.outlive_call();
}

bool Invocation::has_succeeded() const {
  return std::ranges::all_of(operations(), &Operation::has_succeeded);
}

bool Invocation::has_failed() const {
  return std::ranges::any_of(operations(),
                             [](Operation* each) { return each->done() && each->failure(); });
}

int Invocation::traverse(visitproc visit, void* arg) const {
  for (const nb::object* each : {&x.given, &x.holder, &out.given, &out.holder, &python_operands_}) {
    Py_VISIT(each->ptr());
  }
  for (const Operand& port : ports) {
    Py_VISIT(port.given.ptr());
    Py_VISIT(port.holder.ptr());
  }
  return 0;
}

bool Invocation::finish_soon() const {
  return std::ranges::all_of(
      operations(), [&](Operation* operation) { return rankmesh::finish_soon(*operation, bytes); });
}

Poll Invocation::look() const {
  if (fork_depth != sys::fork_depth) return Poll::unknown;
  return has_succeeded() ? Poll::done : has_failed() ? Poll::unknown : Poll::pending;
}

Poll Invocation::poll() const {
  if (const Poll outcome = look(); outcome != Poll::pending) return outcome;
  if (plan->has_timeout) return Poll::unknown;
  for (Operation* operation : operations()) poll_once(*operation, bytes);
  return look();
}

void await_first(std::span<Invocation* const> invocations) {
  std::vector<Operation*> operations;
  i64 bytes = 0;
  for (const Invocation* each : invocations) {
    bytes = std::max(bytes, each->bytes);
    for (Operation* operation : each->operations()) {
      if (!operation->has_succeeded()) operations.push_back(operation);
    }
  }
  if (!operations.empty()) wait_for_one(operations, bytes);
}

void Invocation::share_operations() {
  nb::list arrays, handles;
  for (const nb::object& each : {x.given, x.holder, out.given, out.holder, made, target}) {
    if (each.is_valid()) arrays.append(each);
  }
  for (const Operand& port : ports) {
    arrays.append(nb::make_tuple(to_python(port.given), to_python(port.holder)));
  }
  const Site site = find_site();
  if (!shared_.is_valid()) {  // Nothing in here lets another thread in.
    for (int index = 0; index < count_; ++index) {
      if (!operations_[index]->has_site()) operations_[index]->set_site(site);
      handles_[index]->arrays = arrays;
      handles.append(nb::cast(std::move(*handles_[index])));
    }
    shared_ = std::move(handles);
  }
}

nb::object Invocation::make_transfer() {
  share_operations();
  return call_method<"resume">(plan->python, shared_);
}

// A transfer that moves the data if the collective is deferred. A request gets one at once, to keep
// its place among the others, and a blocking call only when it knows.
nb::object Invocation::carry_on() {
  auto& collective = static_cast<Collective&>(*operations_[0]);
  const auto* neighbors = dynamic_cast<NeighborExchange*>(&collective);
  const auto* exchange = dynamic_cast<Exchange*>(&collective);
  if (!python_operands_.is_valid() && neighbors) {
    python_operands_ = neighbor_operands(*this, neighbors->sends, neighbors->receives);
  } else if (!python_operands_.is_valid() && exchange) {
    python_operands_ = exchange_operands(*this, exchange->ends);
  } else if (!python_operands_.is_valid()) {
    if (collective.block)
      made = wrap_block(collective.out, collective.block, dtype_of(collective.out));
    python_operands_ = array_operands(collective.call, collective.out, nb::none());
  }
  share_operations();
  return call_method<"carry_on">(plan->python, python_operands_, nb::object(shared_[0]));
}

nb::object Invocation::deliver(nb::handle arrival) {
  const Family family = plan->family;
  nb::object result = family == Family::arrays      ? deliver_arrays(*this, arrival)
                      : family == Family::objects   ? deliver_objects(*this, arrival)
                      : family == Family::messages  ? deliver_message(*this, arrival)
                      : family == Family::neighbors ? deliver_from_neighbors(*this, arrival)
                                                    : deliver_exchange(*this, arrival);
  if (unpackers.empty()) return result;
  const i64 most = family != Family::messages ? INT64_MAX : match ? match.found().bytes : 0;
  for (const auto& unpack : std::exchange(unpackers, {})) unpack(most);
  return result;
}

nb::object Invocation::refuse(const Arguments& arguments) {
  nb::python_error error = current_error();
  end_span(error.value());
  // Not whatever a signal's handler has raised.
  const bool is_bad_argument = std::ranges::any_of(
      std::array{PyExc_TypeError, PyExc_ValueError, PyExc_MemoryError, PyExc_NotImplementedError},
      [&](PyObject* type) { return error.matches(type); });
  if (arguments.method.declines && is_bad_argument && count_ == 0) {
    return nb::borrow(Py_NotImplemented);
  }
  const auto tell_peers = [&](nb::handle reason) {
    if (!arguments.method.has(Role::kind)) return;
    try {
      call_method<"_refuse">(arguments.raw[0], nb::handle(arguments[Role::kind]),
                             nb::handle(arguments[Role::purpose]), reason);
    } catch (nb::python_error& second) {  // It may or may not have taken the turn.
      call_method<"_break">(arguments.raw[0], second.value());
      throw;
    }
  };
  if (is_bad_argument && !plan && !arguments.has_called_body) try {
      // `x` is read first, but a freed communicator or a bad root is the thing to report.
      arguments.call_body();
    } catch (nb::python_error& earlier) {
      tell_peers(earlier.value());
      throw;
    }
  tell_peers(error.value());
  throw error;
}

// Whatever Python does from here on, a signal's handler may raise between any two of its lines.
// Only native code is sure to notice, so it is native code that gives the call up.
nb::object Invocation::finish() {
  nb::object transfer;
  bool has_carried_on = false;
  // Until it has a transfer, only this keeps another thread from freeing the communicator.
  Span* const span = may_defer && !is_async && count_ > 0 ? operations_[0]->team().span() : nullptr;
  const auto release = [](Span* held) { --held->blocking_calls; };
  std::unique_ptr<Span, decltype(release)> held(span);
  if (span) ++span->blocking_calls;
  const auto carry = [&] {
    transfer = carry_on();
    has_carried_on = true;
    held.reset();
  };
  try {
    if (count_ == 0 && !has_finished_) {
      transfer = start_in_python();
    } else if (is_async) {
      for (Operation* operation : operations()) leave_running(*operation);
      if (may_defer && !has_succeeded()) carry();
    } else if (!(plan->polls ? has_succeeded() : finish_soon()) && !is_deferred()) {
      transfer = make_transfer();
    }
    if (is_async) {
      if (transfer.is_valid()) callback<"keep_transfer">(transfer);
      return transfer;
    }
    nb::object arrival;
    if (transfer.is_valid()) arrival = call_method<"wait">(plan->python, transfer);
    if (is_deferred()) {
      carry();
      arrival = call_method<"wait">(plan->python, transfer);
    }
    end_span({});
    if (arrival.is_valid() && arrival.is_none()) return arrival;  // A probe has found nothing.
    return deliver(count_ == 0 || is_deferred() ? nb::handle(arrival) : nb::handle());
  } catch (const std::exception&) {
    nb::python_error error = current_error();
    const auto abandon_operations = [&] {
      for (Operation* operation : operations()) operation->abandon();
      if (is_deferred() && !has_carried_on) {  // The peers wait for its data.
        Team& team = operations_[0]->team();
        team.span()->break_with(-1 - team.rank());
      }
    };
    try {
      if (transfer.is_valid()) {
        call_method<"abandon">(transfer, error.value());  // It tells the peers the reason.
      }
    } catch (const nb::python_error&) {
      abandon_operations();
      throw;
    }
    // A traceback may keep an operation alive, but the arrays are the user's again.
    abandon_operations();
    end_span(error.value());
    throw error;
  }
}

nb::object Invocation::start_in_python() const {
  try {
    return call_method<"start">(plan->python, python_operands_);
  } catch (nb::python_error& error) {
    call_method<"fail_to_start">(plan->python, error.value());
    throw;
  }
}

nb::object Invocation::fresh_result(Operand& target, const Array& spec, Block& block) const {
  const int array_kind =
      x.decides_kind() && spec.array_kind != kTree ? x.array_kind : spec.array_kind;
  if (!target.holder.is_valid()) {
    nb::object result;
    if (array_kind == kTorch) {
      result = make_torch_tensor(spec, block);
    } else if (spec.ndim == 0 && array_kind == kNumber) {
      result = make_number(spec);
    } else if (spec.ndim == 0 && array_kind == kNumpyScalar && has_builtin_dtype(spec)) {
      result = make_numpy_scalar(spec);
    }
    if (result.is_valid()) return target.given = result;
    target.holder = wrap_block(spec, block, dtype_of(spec));
  }
  return target.given = as_array_kind(target.holder, spec.ndim, array_kind);
}

nb::object Invocation::fresh_result(Operand& target, nb::handle arrival) const {
  const nb::object array = made.is_valid() ? made : attribute<"array">(arrival);
  const int senders = made.is_valid()
                          ? x.array_kind
                          : nb::cast<int>(attribute<"array_kind">(attribute<"spec">(arrival)));
  const int array_kind = x.decides_kind() && senders != kTree ? x.array_kind : senders;
  return target.given = as_array_kind(array, 0, array_kind);
}

// `ndim` may be given as 0 if it is not known.
nb::object Invocation::as_array_kind(nb::object array, int ndim, int array_kind) const {
  const bool stays = array_kind == kNumpy || (ndim > 0 && array_kind <= kNumber);
  if (stays && is_ndarray(array)) return array;
  const bool is_like = x.given.is_valid() && x.array_kind == array_kind;
  if (array_kind == kTree) return unpack_tree(array, is_like ? x.given : nb::object(), tree);
  return callback<"restore_result">(array, array_kind, is_like ? x.given : nb::object());
}

std::string_view Invocation::pickled_result(nb::handle arrival) const {
  if (!arrival) return {result_spec->data, size_t(result_spec->bytes())};
  Array array;  // The arrival keeps it alive.
  read_array(attribute<"array">(arrival), array);
  return {array.data, size_t(array.bytes())};
}

const std::vector<i64>& Invocation::counts(nb::handle arrival) {
  if (!arrival) return *result_counts_;
  return arrived_counts_ = nb::cast<std::vector<i64>>(attribute<"counts">(arrival));
}

nb::tuple Invocation::array_operands(const Call& call, const Array& result, nb::handle op) const {
  Operand own_array;  // Where the result goes if not straight to `out`.
  own_array.given = nb::none();
  own_array.holder = made;
  const Operand& target = made.is_valid() || !out.given.is_valid() ? own_array : out;
  return nb::make_tuple(x.buffer(call.x), target.buffer(result), call.bounds, call.expected, op,
                        to_python(x.given));
}

}  // namespace rankmesh
