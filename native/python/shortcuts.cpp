#include "python/shortcuts.hpp"

#include "collectives/instant.hpp"
#include "python/interpreter.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

// A call this small spins for a few microseconds with the GIL held, which is about what releasing
// the GIL and finding the user's line would cost it.
constexpr i64 kSmallBytes = 128 * kKiB;
constexpr int kSpinsWithGil = 128;
constexpr i64 kFirstWait = 10 * kMillisecond;

nb::object decline() { return nb::borrow(Py_NotImplemented); }

bool usable(const TeamHandle& self) { return self.team && !self.team->process().forked(); }

// Reads a Python int within [least, beyond).
template <class Integer>
bool read_int(nb::handle object, i64 least, i64 beyond, Integer& value) {
  if (!PyLong_CheckExact(object.ptr())) return false;
  int overflow;
  const i64 read = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  value = Integer(read);
  return !overflow && least <= read && read < beyond;
}

Op read_op(nb::handle name) {
  static const auto interned = [] {
    const char* names[] = {"sum", "prod", "min", "max", "mean", "and", "or", "xor"};
    std::array<PyObject*, std::size(names)> all;
    std::ranges::transform(names, all.begin(), PyUnicode_InternFromString);
    return all;
  }();
  const auto found = std::ranges::find(interned, name.ptr());
  return found == interned.end() ? Op::none : Op(int(Op::sum) + (found - interned.begin()));
}

PyObject* tensor_hook = nullptr;  // Python's `plain_view`, which vets a PyTorch tensor.

// The view is dropped at once, which only a call that blocks can afford.
bool read_vetted(const TeamHandle& self, nb::handle x, bool writing, Array& array) {
  constexpr u8 kTorchFlavor = 3;
  if (self.only_starts || !tensor_hook || x.is_none() || is_ndarray(x)) return false;
  const nb::object view = nb::handle(tensor_hook)(x, writing);
  if (!self.team) return false;  // The hook let in a thread that freed it.
  array.flavor = kTorchFlavor;
  return writing ? read_plain_out(view, array) : read_plain(view, array);
}

bool read_input(const TeamHandle& self, nb::handle x, Array& array) {
  return (read_plain(x, array) || read_vetted(self, x, false, array)) &&
         array.bytes() <= self.max_message_bytes;
}

bool read_output(const TeamHandle& self, nb::handle out, Array& array) {
  return (read_plain_out(out, array) || read_vetted(self, out, true, array)) &&
         array.bytes() <= self.max_message_bytes;
}

// Whether `out` has the dtype of `x`, and its shape from `first_axis` on.
bool is_like(const Array& out, const Array& x, int first_axis) {
  return out.dtype == x.dtype && out.ndim == x.ndim &&
         std::equal(x.shape + first_axis, x.shape + x.ndim, out.shape + first_axis);
}

// Reads None, or a list of one length for each rank. `running` makes them bounds, from 0.
bool read_counts(nb::handle object, int size, bool running, std::vector<i64>& values) {
  if (object.is_none()) return true;
  if (!PyList_CheckExact(object.ptr()) || PyList_GET_SIZE(object.ptr()) != size) return false;
  values.reserve(size + 1);
  if (running) values.push_back(0);
  for (int rank = 0; rank < size; ++rank) {
    i64 count;
    if (!read_int(PyList_GET_ITEM(object.ptr(), rank), 0, INT64_MAX / size, count)) return false;
    values.push_back(running ? values.back() + count : count);
  }
  return true;
}

bool read_cut(nb::handle counts, int size, Call& call) {
  return call.x.ndim > 0 && read_counts(counts, size, true, call.bounds) &&
         (call.bounds.empty() || call.bounds.back() == call.x.shape[0]);
}

nb::object hand_to(PyObject* method, OperationHandle handle, nb::handle owner, nb::handle x,
                   nb::handle out) {
  Operation& operation = *handle.operation;
  handle.x = nb::borrow(x);
  handle.out = nb::borrow(out);
  const nb::object wrapped = nb::cast(std::move(handle));
  PyObject* result = guard_shutdown([&] {
    return PyObject_CallMethodObjArgs(owner.ptr(), method, wrapped.ptr(), x.ptr(), out.ptr(),
                                      nullptr);
  });
  if (result) return nb::steal(result);
  // A traceback may keep the handle alive, but the arrays are the user's again.
  operation.abandon();
  throw nb::python_error();
}

template <class Derived>
nb::object run(const TeamHandle& self, std::unique_ptr<Derived> made, i64 bytes, nb::handle owner,
               nb::handle x, nb::handle out) {
  static PyObject* const linger = PyUnicode_InternFromString("_linger");
  static PyObject* const hand_back = PyUnicode_InternFromString("_hand_back");
  Derived& operation = *made;
  Process& process = operation.team().process();
  note_thread();
  process.streams().count_call();
  OperationHandle handle(std::move(made));
  try {
    handle.start();
  } catch (const std::bad_alloc&) {
    return decline();  // The general path tells the peers.
  }
  if (self.only_starts) {
    leave_running(operation);
    return hand_to(hand_back, std::move(handle), owner, x, out);
  }
  if (!finish_soon(operation, bytes) ||
      (operation.block && (operation.out.flavor != 0 || !has_builtin_dtype(operation.out)))) {
    return hand_to(linger, std::move(handle), owner, x, out);
  }
  process.seat().last_call.store(sys::coarse_now(), std::memory_order_relaxed);
  return operation.block ? wrap_block(operation.out, std::move(operation.block), {})
                         : nb::borrow(out);
}

// A collective's arguments, before it is known whether it needs an operation.
struct Draft {
  Draft(Kind kind, Op op) {
    call.kind = kind;
    call.op = op;
  }
  Call call;
  Array out;
};

nb::object issue(TeamHandle& self, Draft& draft, nb::handle owner, nb::handle x, nb::handle out) {
  note_thread();
  // Holding the GIL keeps other threads from issuing.
  const Instant instant =
      self.only_starts ? Instant::unsuited : run_instantly(*self.team, draft.call, draft.out);
  if (instant == Instant::finished) {
    self.team->process().seat().last_call.store(sys::coarse_now(), std::memory_order_relaxed);
    return nb::borrow(out);
  }
  const i64 bytes = (draft.call.x ? draft.call.x : draft.out).bytes();
  auto collective = Collective::make(self.team, draft.call.kind, draft.call.op);
  collective->call = std::move(draft.call);
  collective->out = draft.out;
  collective->is_open = instant == Instant::opened;
  return run(self, std::move(collective), bytes, owner, x, out);
}

// `where` is the root of a reduce, and the counts of a reduce_scatter.
template <Kind kind>
nb::object reduction(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name,
                     nb::handle out, nb::handle where) {
  const Op op = read_op(name);
  if (!usable(self) || op == Op::none) return decline();
  Draft draft(kind, op);
  Array &in = draft.call.x, &result = draft.out;
  constexpr int kCutAxes = kind == Kind::reduce_scatter;
  if (!read_input(self, x, in) || !kernels.find_fold(in.dtype, op) ||
      folded_dtype(in.dtype, op) != in.dtype) {
    return decline();
  }
  const int rank = self.team->rank(), size = self.team->size();
  if (kCutAxes && !read_cut(where, size, draft.call)) return decline();
  if (kind == Kind::reduce && !read_int(where, 0, size, draft.call.root)) return decline();
  const i64 length = kCutAxes ? draft.call.bound(rank + 1, size) - draft.call.bound(rank, size) : 0;
  nb::object made;
  if (kind == Kind::reduce && rank != draft.call.root) {
    out = Py_None;
  } else if (out.is_none()) {
    if (!is_ndarray(x)) return decline();
    result.ndim = in.ndim;
    std::copy_n(in.shape, in.ndim, result.shape);
    if (kCutAxes) result.shape[0] = length;
    out = made = make_like(x, result);
    if (!made.is_valid()) return decline();
  } else if (!read_output(self, out, result) || !is_like(result, in, kCutAxes) ||
             (kCutAxes && result.shape[0] != length)) {
    return decline();
  }
  return issue(self, draft, owner, x, out);
}

nb::object join(TeamHandle& self, Draft& draft, nb::handle owner, nb::handle x, nb::handle out,
                nb::handle counts = Py_None) {
  Array& in = draft.call.x;
  if (!read_input(self, x, in) || !read_cut(counts, self.team->size(), draft.call) ||
      !(out.is_none() || (read_output(self, out, draft.out) && is_like(draft.out, in, 1)))) {
    return decline();
  }
  return issue(self, draft, owner, x, out);
}

template <Kind kind>
nb::object from_root(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                     nb::handle out) {
  if (!usable(self)) return decline();
  constexpr int kCutAxes = kind == Kind::scatter;
  Draft draft(kind, Op::none);
  Array &in = draft.call.x, &result = draft.out;
  if (!read_int(root, 0, self.team->size(), draft.call.root) ||
      !(out.is_none() || read_output(self, out, result))) {
    return decline();
  }
  const int rank = self.team->rank(), size = self.team->size();
  if (draft.call.root == rank
          ? !read_input(self, x, in) || in.ndim < kCutAxes ||
                (result && !is_like(result, in, kCutAxes))
          : !(x.is_none() || is_ndarray(x) || result) || (result && result.ndim < kCutAxes)) {
    return decline();
  }
  if (kCutAxes && in && result &&
      result.shape[0] != draft.call.bound(rank + 1, size) - draft.call.bound(rank, size)) {
    return decline();
  }
  return issue(self, draft, owner, x, out);
}

}  // namespace

void set_tensor_hook(nb::callable hook) { tensor_hook = hook.release().ptr(); }

namespace shortcut {

nb::object barrier(TeamHandle& self, nb::handle owner) {
  if (!usable(self)) return decline();
  Draft draft(Kind::barrier, Op::none);
  return issue(self, draft, owner, Py_None, Py_None);
}

nb::object all_reduce(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name,
                      nb::handle out) {
  return reduction<Kind::all_reduce>(self, owner, x, name, out, {});
}

nb::object reduce(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name, nb::handle out,
                  nb::handle root) {
  return reduction<Kind::reduce>(self, owner, x, name, out, root);
}

nb::object reduce_scatter(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name,
                          nb::handle out, nb::handle counts) {
  return reduction<Kind::reduce_scatter>(self, owner, x, name, out, counts);
}

nb::object broadcast(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                     nb::handle out) {
  return from_root<Kind::broadcast>(self, owner, x, root, out);
}

nb::object scatter(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                   nb::handle out) {
  return from_root<Kind::scatter>(self, owner, x, root, out);
}

nb::object all_gather(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle out) {
  if (!usable(self)) return decline();
  Draft draft(Kind::all_gather, Op::none);
  return join(self, draft, owner, x, out);
}

nb::object gather(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                  nb::handle out) {
  if (!usable(self)) return decline();
  Draft draft(Kind::gather, Op::none);
  if (!read_int(root, 0, self.team->size(), draft.call.root)) return decline();
  if (draft.call.root != self.team->rank()) out = Py_None;
  return join(self, draft, owner, x, out);
}

nb::object all_to_all(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle out,
                      nb::handle counts, nb::handle recv_counts) {
  if (!usable(self)) return decline();
  Draft draft(Kind::all_to_all, Op::none);
  if (!read_counts(recv_counts, self.team->size(), false, draft.call.expected)) return decline();
  return join(self, draft, owner, x, out, counts);
}

nb::object send(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle dest, nb::handle tag,
                nb::handle lane) {
  if (!usable(self)) return decline();
  auto call = std::make_unique<Send>(self.team);
  call->lane = u8(PyLong_AsLong(lane.ptr()));
  if (!read_int(dest, 0, self.team->size(), call->peer) ||
      !read_int(tag, 0, INT64_MAX, call->tag) || !read_input(self, x, call->x)) {
    return decline();
  }
  const i64 bytes = call->x.bytes();
  return run(self, std::move(call), bytes, owner, x, Py_None);
}

nb::object recv(TeamHandle& self, nb::handle owner, nb::handle source, nb::handle tag,
                nb::handle out, nb::handle any, nb::handle lane) {
  if (!usable(self)) return decline();
  auto call = std::make_unique<Receive>(self.team);
  call->lane = u8(PyLong_AsLong(lane.ptr()));
  if (!(source.is(any) || read_int(source, 0, self.team->size(), call->peer)) ||
      !(tag.is(any) || read_int(tag, 0, INT64_MAX, call->tag)) ||
      !(out.is_none() || read_output(self, out, call->out))) {
    return decline();
  }
  const i64 bytes = call->out.bytes();
  return run(self, std::move(call), bytes, owner, Py_None, out);
}

}  // namespace shortcut

bool finish_soon(Operation& operation, i64 bytes) {
  Process& process = operation.team().process();
  if (bytes <= kSmallBytes && !operation.done()) {
    operation.advance(process.crowded() ? 0 : kSpinsWithGil);
  }
  if (operation.done() && !operation.failure()) return true;
  if (!operation.has_site()) {
    operation.set_site(find_site());
    operation.expose();
  }
  const ReleasedGil released;
  Operation* const waited[] = {&operation};
  process.wait_any(waited, kFirstWait, true);
  return operation.done() && !operation.failure();
}

void leave_running(Operation& operation) {
  if (operation.done() && !operation.failure()) return;
  if (!operation.has_site()) operation.set_site(find_site());
  if (operation.done()) return;
  operation.expose();
  operation.advance(0);
}

}  // namespace rankmesh
