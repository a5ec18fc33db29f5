#include "mpi/folds.hpp"

namespace rankmesh::mpi {
namespace {

// As in rankmesh/MPI/collectives/reductions.py.
constexpr i64 kMostBytesOfAllTerms = 16 * kKiB;
constexpr int kMostRanksForFunction = 8;

// Leaves `left op right` in `right`. Both are packed.
using Combine = void (*)(const char* left, char* right, i64 bytes);

template <class Integer, class Logic>
void combine_truths(const char* left, char* right, i64 bytes) {
  for (i64 at = 0; at < bytes; at += sizeof(Integer)) {
    const Integer truth =
        Logic{}(read_as<Integer>(left + at) != 0, read_as<Integer>(right + at) != 0);
    std::memcpy(right + at, &truth, sizeof truth);
  }
}

// Each item is a value and an int. Of equal values, that with the lower index wins.
template <class Value, class Beats>
void combine_pairs(const char* left, char* right, i64 bytes) {
  constexpr i64 kItemBytes = sizeof(Value) + sizeof(int);
  for (i64 at = 0; at < bytes; at += kItemBytes) {
    const auto u = read_as<Value>(left + at), v = read_as<Value>(right + at);
    const int i = read_as<int>(left + at + sizeof u), j = read_as<int>(right + at + sizeof v);
    if (!(Beats{}(v, u) || (u == v && j < i))) std::memcpy(right + at, left + at, kItemBytes);
  }
}

template <class Logic>
Combine for_truths(Dtype dtype) {
  if (dtype < Dtype::int8 || dtype > Dtype::uint64) return nullptr;
  constexpr Combine by_size[] = {combine_truths<u8, Logic>, combine_truths<u16, Logic>,
                                 combine_truths<u32, Logic>, combine_truths<u64, Logic>};
  return by_size[std::countr_zero(u64(kItemsize[int(dtype)]))];
}

template <class Beats>
Combine for_pairs(Dtype dtype) {
  return dtype == Dtype::int16     ? combine_pairs<std::int16_t, Beats>
         : dtype == Dtype::int32   ? combine_pairs<i32, Beats>
         : dtype == Dtype::int64   ? combine_pairs<i64, Beats>
         : dtype == Dtype::float32 ? combine_pairs<float, Beats>
         : dtype == Dtype::float64 ? combine_pairs<double, Beats>
                                   : nullptr;
}

// Null if there is none. Whether the operation takes that type is for the plan to say.
Combine find_combine(nb::handle op, Dtype value) {
  if (op.is(from_adapter<"LAND">())) return for_truths<std::logical_and<>>(value);
  if (op.is(from_adapter<"LOR">())) return for_truths<std::logical_or<>>(value);
  if (op.is(from_adapter<"LXOR">())) return for_truths<std::not_equal_to<>>(value);
  if (op.is(from_adapter<"MAXLOC">())) return for_pairs<std::greater<>>(value);
  return op.is(from_adapter<"MINLOC">()) ? for_pairs<std::less<>>(value) : nullptr;
}

// The terms lie end to end in `scratch`, and the result takes the place of the last.
void fold_by_function(nb::handle function, nb::handle type_state, nb::handle scratch, int size) {
  const nb::object datatype = own(PyType_GenericAlloc(adapter_class<"Datatype">(), 0));
  slot_of<"STATE_SLOT">(datatype.ptr()) = type_state.inc_ref().ptr();
  const nb::handle buffer_class = from_module<"rankmesh.MPI.buffers.byte_buffer", "buffer">();
  const i64 bytes = PyBytes_GET_SIZE(scratch.ptr()) / size;
  const auto term = [&](int rank) {
    return wrap_bytes_as(buffer_class, PyBytes_AS_STRING(scratch.ptr()) + rank * bytes, bytes,
                         scratch);
  };
  for (int rank = 1; rank < size; ++rank)
    call_python(function, term(rank - 1), term(rank), datatype);
}

}  // namespace

bool start_fold(const Comm& comm, Kind kind, int root, nb::handle op, Terms terms,
                Invocation& invocation) {
  const Datatype& type = *terms.x.type;
  const int size = comm->size;
  const i64 bytes = terms.x.bytes();
  const nb::object function = attribute<"function">(op), state = call_python(type.state);
  const Combine combine = function.is_none() ? find_combine(op, type.value) : nullptr;
  // Python may interrupt a function, which a request would then have to run again.
  const bool takes_function = !function.is_none() && !invocation.is_async && type.is_dense &&
                              type.offset == 0 && size <= kMostRanksForFunction;
  if (!(combine || takes_function) || bytes * size > kMostBytesOfAllTerms || state.is_none()) {
    return false;
  }
  const u64 call = type.element_id << 32 | u64(takes_function) << 8 | u64(kind);
  const u64 name = PyObject_Hash(attribute<"name">(op).ptr());
  invocation.plan = comm.find_plan(Family::exchange, {call, name, u64(type.size)}, [&] {
    return call_python(from_adapter<"plan_fold">(), comm.context, kind, op, state);
  });
  if (!invocation.plan) return false;

  // The terms lie end to end, and this rank's own is sent from its place among them.
  const nb::object scratch = new_scratch(size * bytes);
  char* const first = PyBytes_AS_STRING(scratch.ptr());
  terms.x.pack(first + comm->rank * bytes);
  std::vector<Exchange::End> ends;
  ends.reserve(2 * size - 2);
  invocation.ports.reserve(2 * size - 2);
  const auto add = [&](int peer, bool is_send) {
    terms.x.lay_over(first + (is_send ? comm->rank : peer) * bytes,
                     ends.emplace_back(peer, 0, is_send).array);
    invocation.ports.emplace_back().take_part(scratch, {});
  };
  for (int peer = 0; peer < size; ++peer) {
    if (peer != comm->rank && (kind != Kind::reduce || peer == root)) add(peer, true);
  }
  if (terms.out.type) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != comm->rank) add(peer, false);
    }
    invocation.unpackers.emplace_back([=, out = terms.out, target = terms.target](i64) {
      if (!combine) fold_by_function(function, state, scratch, size);
      for (int rank = 1; combine && rank < size; ++rank) {
        combine(first + (rank - 1) * bytes, first + rank * bytes, bytes);
      }
      out.unpack(first + (size - 1) * bytes, bytes);
    });
  }
  start_exchange(invocation, std::move(ends));
  return true;
}

}  // namespace rankmesh::mpi
