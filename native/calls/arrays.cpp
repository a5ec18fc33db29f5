// The collectives on arrays: what must be read and checked on every call, and their results.
#include <nanobind/stl/vector.h>

#include <numeric>

#include "calls/invocation.hpp"
#include "calls/tree.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

void read_bounds(nb::handle counts, int size, Call& call) {
  std::vector<i64>& bounds = call.bounds;
  bounds.reserve(size + 1);
  read_counts(counts, size, "counts", bounds);
  if (call.x && std::reduce(bounds.begin(), bounds.end()) != call.x.shape[call.axis]) {
    raise_from_callback<"wrong_total">(bounds, spec_of(call.x), call.axis);
  }
  bounds.insert(bounds.begin(), 0);
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
}

// The spec of this rank's result, as far as its own `x` tells.
void expect_result(const PlanCache& plans, const Call& call, const Array& dtype, Array& result) {
  result.dtype = dtype.dtype;
  result.itemsize = dtype.itemsize;
  if (dtype.dtype == Dtype::opaque) result.text = dtype.text;
  result.array_kind = call.x.array_kind;
  result.ndim = call.x.ndim;
  for (int axis = 0; axis < result.ndim; ++axis) result.shape[axis] = call.x.shape[axis];
  if (!is_cut(call.kind)) return;
  result.shape[call.axis] =
      call.bound(plans.rank + 1, plans.size) - call.bound(plans.rank, plans.size);
}

// The length along the axis of a join depends on the other ranks, so the engine checks that.
void check_fit(const PlanCache& plans, const Plan& plan, const Call& call, const Array& out) {
  const Array& dtype = is_reduction(call.kind) ? plan.result : call.x;
  const int free_axis = is_joined(call.kind) ? call.join_axis : -1;
  const bool is_like_x =
      dtype.dtype == call.x.dtype && (!is_cut(call.kind) || call.axis == free_axis);
  if (is_like_x && same_spec(out, call.x, free_axis)) return;
  Array wanted;
  expect_result(plans, call, dtype, wanted);
  if (!same_spec(out, wanted, free_axis))
    raise_from_callback<"wrong_out">(spec_of(out), spec_of(wanted), free_axis);
}

// A reduction's result is made before it starts, so that the peers hear of a lack of memory.
// Numbers and tensors are quicker to make from a block than from one of NumPy's arrays.
void make_folded(const PlanCache& plans, Invocation& invocation, const Call& call, Array& out,
                 Block& block) {
  const Plan& plan = *invocation.plan;
  const Operand& x = invocation.x;
  expect_result(plans, call, plan.folded, out);
  if (x.array_kind == kCuda) {
    const nb::object tensor = callback<"tensor_like">(x.given, spec_of(out));
    return invocation.out.read_out(tensor, plans.array_limits, out);
  }
  const bool is_swapped = plan.result.dtype != plan.folded.dtype;
  if (x.array_kind != kNumpy && !is_swapped && call.op != Op::custom) {
    if (!(block = allocate_block(out.bytes()))) throw std::bad_alloc();
    return out.lay_over(block.get());
  }
  const bool is_like_x = !x.holder.is_valid() && is_ndarray(x.given) && out.dtype == call.x.dtype;
  invocation.made =
      make_ndarray(is_like_x ? dtype_of(x.given) : nb::handle(plan.folded_dtype), out);
}

// A loop passes the same function, or a new one with the same code, so the last name is kept.
void name_function(nb::handle function, Call& call) {
  static nb::handle last_code, last_name, last_named;
  const auto* plain = PyFunction_Check(function.ptr())
                          ? reinterpret_cast<PyFunctionObject*>(function.ptr())
                          : nullptr;
  const bool is_known = plain && last_code.is(plain->func_code) && last_name.is(plain->func_name);
  const nb::object named = is_known ? nb::borrow(last_named) : callback<"name_function">(function);
  if (plain && !is_known) {
    const nb::object before[] = {nb::steal(last_code), nb::steal(last_name), nb::steal(last_named)};
    last_code = Py_NewRef(plain->func_code);
    last_name = Py_NewRef(plain->func_name);
    last_named = named.inc_ref();
  }
  const nb::handle name = PyTuple_GET_ITEM(named.ptr(), 0);
  call.note.assign(PyBytes_AS_STRING(name.ptr()), PyBytes_GET_SIZE(name.ptr()));
  call.op_name = PyLong_AsLongLong(PyTuple_GET_ITEM(named.ptr(), 1));
}

void read_operands(PlanCache& plans, const Arguments& arguments, Invocation& invocation, Call& call,
                   Array& out, Block& block, nb::handle packed_tree) {
  const nb::handle given_x = arguments[Role::x], given_out = arguments[Role::out];
  const Limits limits = plans.array_limits;
  i64 root;
  const bool is_served = arguments.method.is_from_root &&
                         !(read_integer(arguments[Role::root], root) && root == plans.rank);
  if (is_served) {
    if (packed_tree) {
      invocation.x.given = nb::borrow(given_x);
      invocation.x.array_kind = kTree;
    } else {
      invocation.x.classify(given_x);
    }
    if (!given_out.is_none()) invocation.out.read_out(given_out, limits, out);
  } else if (packed_tree) {
    invocation.x.given = nb::borrow(given_x);
    invocation.x.holder = invocation.made = nb::borrow(packed_tree);  // It is its own result.
    read_ndarray(packed_tree, call.x);
    call.x.array_kind = invocation.x.array_kind = kTree;
    out = call.x;
  } else if (arguments.method.has(Role::x)) {
    invocation.x.read(given_x, limits, call.x);
  }
  invocation.plan = plans.find(arguments, invocation.x, is_served ? out : call.x);
  const Plan& plan = *invocation.plan;
  plan.fill(call);
  if (plan.sends != bool(call.x)) throw nb::value_error("root changed while it was being read");

  if (plan.converted_dtype.is_valid()) invocation.x.copy(call.x, plan.converted_dtype);
  if (is_joined(call.kind) && call.x.ndim == 0) {
    call.x.ndim = call.x.shape[0] = 1;
    call.x.strides[0] = call.x.itemsize;
  }
  if (const nb::handle counts = arguments[Role::counts]; !counts.is_none()) {
    read_bounds(counts, plans.size, call);
  }
  if (const nb::handle counts = arguments[Role::recv_counts]; !counts.is_none()) {
    read_counts(counts, plans.size, "recv_counts", call.expected);
  }
  if (plan.receives && !is_served && !given_out.is_none()) {
    invocation.out.read_out(given_out, limits, out);
    check_fit(plans, plan, call, out);
    invocation.out_length = is_joined(call.kind) ? out.shape[call.join_axis] : 0;
    if (plan.result.dtype != plan.folded.dtype) invocation.target = invocation.out.ndarray(out);
  }
  if (plan.receives && is_reduction(call.kind) && (!out || invocation.target.is_valid())) {
    make_folded(plans, invocation, call, out, block);
  }
  if (invocation.is_async) invocation.outlive_call();
  invocation.bytes = (call.x ? call.x : out).bytes();
}

nb::object result_of(Invocation& invocation, nb::handle arrival) {
  Operand& out = invocation.out;
  const Plan& plan = *invocation.plan;
  if (invocation.target.is_valid()) copy_into(invocation.target, invocation.made);
  if (out.given.is_valid()) return out.write_back(), out.given;
  if (plan.result.dtype != plan.folded.dtype) {
    invocation.made = copy_as(invocation.made, plan.result_dtype);
  }
  if (invocation.made.is_valid() || arrival) return invocation.fresh_result(out, arrival);
  return invocation.fresh_result(out, *invocation.result_spec, *invocation.result_block);
}

nb::object filled_prefix(const Operand& out, int axis, i64 length) {
  const auto slice = [](nb::object stop) { return own(PySlice_New(nullptr, stop.ptr(), nullptr)); };
  nb::object index = slice(nb::int_(length));
  if (axis > 0) {
    nb::list slices;
    while (axis-- > 0) slices.append(slice(nb::none()));
    slices.append(index);
    index = nb::tuple(slices);
  }
  out.write_back(index);
  return own(PyObject_GetItem(out.given.ptr(), index.ptr()));
}

const std::shared_ptr<Team>* begin_collective(Invocation& invocation, const Call& call,
                                              InlineResult& result, nb::handle op,
                                              bool needs_python) {
  const Span* const span = invocation.plan->span();
  invocation.may_defer = span && span->may_defer(call, result.out);
  return invocation.begin(
      [&] {
        if (result.block)
          invocation.made = wrap_block(result.out, result.block, dtype_of(result.out));
        return invocation.array_operands(call, result.out, op);
      },
      needs_python);
}

}  // namespace

void start_on_arrays(Invocation& invocation, Call& call, InlineResult& result) {
  if (const auto* team = begin_collective(invocation, call, result, Py_None, false)) {
    invocation.start(*team, call, result);
  }
}

nb::object call_on_arrays(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  const Method& method = arguments.method;
  if (method.takes_known_trees) return call_on_known_tree(plans, arguments, invocation);
  const bool has_tree =
      method.takes_trees &&
      (is_tree(arguments[Role::x]) || (method.is_from_root && is_tree(arguments[Role::out])));
  nb::object packed_tree;
  if (has_tree) [[unlikely]] {
    if (!method.is_from_root) return call_on_tree(plans, arguments, invocation);
    nb::object result = pack_for_broadcast(plans, arguments, invocation, packed_tree);
    if (result.is_valid()) return result;
  }
  Call call;
  InlineResult result;
  const nb::handle op = arguments[Role::op];
  std::shared_ptr<Team> folding_team;
  try {
    read_operands(plans, arguments, invocation, call, result.out, result.block, packed_tree);
    const bool has_function = call.op == Op::custom;
    if (has_function && !invocation.is_async) name_function(op, call);
    // A request has nobody here to call the function, so Python's task thread does.
    const bool needs_python = has_function && invocation.is_async;
    const auto* team = begin_collective(invocation, call, result, op, needs_python);
    if (team && has_function) {
      folding_team = *team;
    } else if (team) {
      invocation.start(*team, call, result);
    }
  } catch (const std::exception&) {
    return invocation.refuse(arguments);
  }
  if (folding_team) {
    try {
      fold_by_function(invocation, folding_team, call, result.out, op);
    } catch (const std::exception&) {
      invocation.end_span(current_error().value());
      throw;
    }
    invocation.take_result(result);
  }
  return invocation.is_immediate() ? deliver_arrays(invocation, {}) : invocation.finish();
}

nb::object deliver_arrays(Invocation& invocation, nb::handle arrival) {
  const Plan& plan = *invocation.plan;
  if (!plan.receives) return nb::none();
  if (!plan.wants_counts) return result_of(invocation, arrival);
  const std::vector<i64>& counts = invocation.counts(arrival);
  const i64 filled = std::reduce(counts.begin(), counts.end());
  return nb::make_tuple(filled < invocation.out_length
                            ? filled_prefix(invocation.out, plan.join_axis, filled)
                            : result_of(invocation, arrival),
                        counts);
}

}  // namespace rankmesh
