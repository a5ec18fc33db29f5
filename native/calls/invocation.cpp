#include "calls/invocation.hpp"

#include <nanobind/stl/vector.h>

#include "python/numpy.hpp"
#include "python/torch.hpp"

namespace rankmesh {
namespace {

constexpr i64 kMostCopiedPickle = 32 * kKiB;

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
  operations_[count_] = handle.operation.get();
  handles_[count_++].emplace(std::move(handle));
}

void Invocation::start(std::unique_ptr<Operation> operation) {
  operation->team().process().streams().count_call();
  OperationHandle handle(std::move(operation));
  handle.start();
  add(std::move(handle));
}

bool Invocation::start(const std::shared_ptr<Team>& team, Call& call, const Array& result,
                       Block& block) {
  if (is_async) {
    start(make_collective(team, call, result));
  } else if (OperationHandle handle = start_blocking(team, call, result); handle.operation) {
    add(std::move(handle));
  } else {
    return false;
  }
  if (block) operations_[0]->block = std::move(block);
  return true;
}

void Invocation::outlive_call() {
  x.outlive_call();
  out.outlive_call();
  for (Operand& slot : slots) slot.outlive_call();
}

bool Invocation::has_succeeded() const {
  return std::ranges::all_of(operations(), &Operation::has_succeeded);
}

bool Invocation::finish_soon() const {
  return std::ranges::all_of(
      operations(), [&](Operation* operation) { return rankmesh::finish_soon(*operation, bytes); });
}

nb::object Invocation::make_transfer() {
  if (!shared_.is_valid()) {
    nb::list arrays, handles;
    for (const nb::object& each : {x.given, x.holder, out.given, out.holder, made, target}) {
      if (each.is_valid()) arrays.append(each);
    }
    for (const Operand& slot : slots)
      arrays.append(nb::make_tuple(to_python(slot.given), to_python(slot.holder)));
    for (int index = 0; index < count_; ++index) {
      if (!operations_[index]->has_site()) operations_[index]->set_site(find_site());
      handles_[index]->arrays = arrays;
      handles.append(nb::cast(std::move(*handles_[index])));
    }
    shared_ = std::move(handles);
  }
  return call_method<"resume">(plan->python, shared_);
}

nb::object Invocation::deliver(nb::handle arrival) {
  switch (plan->family) {
    case Family::arrays:
      return deliver_arrays(*this, arrival);
    case Family::objects:
      return deliver_objects(*this, arrival);
    case Family::messages:
      return deliver_message(*this, arrival);
    default:
      return deliver_from_neighbors(*this, arrival);
  }
}

void Invocation::end_span(nb::handle error) {
  if (span_.is_valid()) call_python(std::exchange(span_, {}), error);
}

nb::object Invocation::refuse(const Arguments& arguments) {
  nb::python_error error = current_error();
  end_span(error.value());
  if (!error.matches(PyExc_Exception)) throw error;
  if (arguments.method.declines && count_ == 0) return nb::borrow(Py_NotImplemented);
  if (arguments.method.has(Role::kind)) {
    call_method<"_refuse">(arguments.raw[0], nb::handle(arguments[Role::kind]),
                           nb::handle(arguments[Role::purpose]), error.value());
  }
  throw error;
}

nb::object Invocation::finish() {
  try {
    if (!is_async) return wait_and_deliver();
    for (Operation* operation : operations()) leave_running(*operation);
    nb::object transfer;
    if (count_ == 0) transfer = call_method<"start">(plan->python, python_operands_);
    return make_request(std::move(*this), std::move(transfer));
  } catch (const std::exception&) {
    nb::python_error error = current_error();
    // A traceback may keep an operation alive, but the arrays are the user's again.
    for (Operation* operation : operations()) operation->abandon();
    end_span(error.value());
    throw error;
  }
}

nb::object Invocation::wait_and_deliver() {
  nb::object arrival;
  if (count_ == 0) {
    arrival = call_method<"run">(plan->python, python_operands_);
  } else if (!(plan->polls ? has_succeeded() : finish_soon())) {
    // Only a probe that finds nothing gives None.
    if (call_method<"wait">(plan->python, make_transfer()).is_none()) return nb::none();
  }
  end_span({});
  return deliver(arrival);
}

nb::object Invocation::fresh_result(Operand& target, const Array& form, Block& block) const {
  const int flavor = x.decides_kind() ? x.flavor : form.flavor;
  if (!target.holder.is_valid()) {
    nb::object result;
    if (flavor == kTorch) {
      result = make_torch_tensor(form, block);
    } else if (form.ndim == 0 && flavor == kNumber) {
      result = make_number(form);
    } else if (form.ndim == 0 && flavor == kNumpyScalar && has_builtin_dtype(form)) {
      result = make_numpy_scalar(form);
    }
    if (result.is_valid()) return target.given = result;
    // An unusual dtype is quicker to take from `x` than to rebuild.
    Array own_form;
    const bool is_own = form.dtype == Dtype::opaque && x.given.is_valid() &&
                        read_ndarray(x.given, own_form) && own_form.text == form.text;
    target.holder =
        wrap_block(form, block, is_own ? nb::borrow(dtype_of(x.given)) : dtype_of(form));
  }
  return target.given = as_flavor(target.holder, form.ndim, flavor);
}

nb::object Invocation::fresh_result(Operand& target, nb::handle arrival) const {
  const nb::object array = made.is_valid() ? made : attribute<"array">(arrival);
  const int flavor = made.is_valid() || x.decides_kind()
                         ? x.flavor
                         : nb::cast<int>(attribute<"flavor">(attribute<"form">(arrival)));
  return target.given = as_flavor(array, 0, flavor);
}

// `ndim` may be given as 0 if it is not known.
nb::object Invocation::as_flavor(nb::object array, int ndim, int flavor) const {
  const bool stays = flavor == kNumpy || (ndim > 0 && flavor <= kNumber);
  if (stays && is_ndarray(array)) return array;
  const bool is_like = x.given.is_valid() && x.flavor == flavor;
  return callback<"restore_result">(array, flavor, is_like ? x.given : nb::object());
}

nb::object Invocation::pickled_result(nb::handle arrival) {
  if (arrival) {
    made = attribute<"array">(arrival);
  } else if (!made.is_valid()) {
    const Array& form = operations_[0]->out;
    if (form.bytes() <= kMostCopiedPickle) return nb::bytes(form.data, form.bytes());
    made = wrap_block(form, operations_[0]->block, dtype_of(form));
  }
  return own(PyMemoryView_FromObject(made.ptr()));
}

std::vector<i64> Invocation::counts(nb::handle arrival) const {
  if (arrival) return nb::cast<std::vector<i64>>(attribute<"counts">(arrival));
  return static_cast<Collective*>(operations_[0])->counts;
}

}  // namespace rankmesh
