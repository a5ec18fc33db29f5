// A blocking reduction by the user's function, on shared memory.
//
// It sends just what `fold_in_chain` in rankmesh/engines/generic/reductions.py does, which serves
// the ranks that have made a request of the same call.
#include <bit>

#include "calls/invocation.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr u8 kCollectiveSubcontext = 1;
constexpr i64 kMostCopiedWithGil = 128 * kKiB;

class Chain {
 public:
  Chain(Invocation& invocation, std::shared_ptr<Team> team, const Call& call, const Array& out,
        nb::handle function)
      : invocation_(invocation),
        team_(std::move(team)),
        call_(call),
        out_(out),
        function_(function) {}

  void agree();
  void fold();

 private:
  void run(std::unique_ptr<Operation> operation, nb::handle array);
  void wait(OperationHandle handle, nb::handle array);
  void send(const Array& x, int dest, nb::handle owner);
  void receive(const Array& out, int source, nb::handle owner);
  nb::object apply(nb::handle left, nb::handle right) const;
  void hand_out(const nb::object& total);
  nb::object operands() const { return invocation_.array_operands(call_, out_, function_); }

  Invocation& invocation_;
  const std::shared_ptr<Team> team_;
  const Call& call_;
  const Array& out_;
  const nb::handle function_;
  const int rank_ = team_->rank(), size_ = team_->size(), last_ = size_ - 1;
  i64 turn_ = 0;
};

void Chain::run(std::unique_ptr<Operation> made, nb::handle array) {
  OperationHandle handle(std::move(made));
  handle.start();
  wait(std::move(handle), array);
}

void Chain::wait(OperationHandle handle, nb::handle array) {
  Operation& operation = *handle.operation;
  if (finish_soon(operation, invocation_.bytes)) return;
  handle.arrays = nb::borrow(array);
  const nb::object shared = nb::cast(std::move(handle));
  try {
    call_method<"wait_for_step">(invocation_.plan->python, shared, operands());
  } catch (const std::exception&) {
    operation.abandon();
    throw;
  }
}

void Chain::send(const Array& x, int dest, nb::handle owner) {
  auto send = addressed<Send>(team_, dest, turn_, kCollectiveSubcontext);
  send->x = x;
  run(std::move(send), owner);
}

void Chain::receive(const Array& out, int source, nb::handle owner) {
  auto receive = addressed<Receive>(team_, source, turn_, kCollectiveSubcontext);
  receive->out = out;
  run(std::move(receive), owner);
}

void Chain::agree() {
  Call call = call_;
  InlineResult result;
  result.out = out_;
  turn_ = team_->collectives().next_sequence();
  OperationHandle handle = start_unless_inline(team_, call, result, false);
  if (handle.operation) wait(std::move(handle), {});
}

nb::object Chain::apply(nb::handle left, nb::handle right) const {
  const nb::handle plan = invocation_.plan->python;
  if (invocation_.x.array_kind != kNumpy) {
    return call_python(call_method<"custom_op">(plan, operands()), left, right);
  }
  nb::object value = call_python(function_, left, right);
  Array result, wanted;
  if (read_ndarray(value, result) && read_ndarray(left, wanted) && same_spec(result, wanted)) {
    return value;
  }
  return call_method<"check">(call_method<"custom_op">(plan, operands()), value, left);
}

void Chain::fold() {
  const nb::object x = invocation_.x.ndarray(call_.x);
  const bool is_short = call_.x.dtype == Dtype::float16 || call_.x.dtype == Dtype::bfloat16;
  Array array;
  array.dtype = Dtype::float32;
  const nb::object carry = is_short ? dtype_of(array) : nb::borrow(dtype_of(x));
  // A copy, since the function may write to its arguments. Rank 0 does not call it.
  nb::object carried =
      rank_ == 0 && !is_short && !may_overlap(call_.x, out_) ? x : copy_as(x, carry);
  if (rank_ > 0) {
    read_array(carried, array);
    const nb::object before = make_ndarray(carry, array);
    receive(array, rank_ - 1, before);
    if (call_.kind == Kind::exclusive_scan) copy_into(wrap_view(out_, Py_None), before);
    carried = apply(before, carried);
  }
  if (rank_ < last_) {
    read_array(carried, array);
    send(array, rank_ + 1, carried);
  }
  if (call_.kind == Kind::exclusive_scan) return;
  hand_out(is_short ? copy_as(carried, dtype_of(x)) : carried);
}

// The last rank has the total, and in a scan every rank has its own.
void Chain::hand_out(const nb::object& total) {
  const Kind kind = call_.kind;
  Array whole;
  read_array(total, whole);
  const auto share_of = [&](int rank) {
    Array share = whole;
    if (kind == Kind::reduce_scatter) {
      const i64 start = call_.bound(rank, size_);
      share.data += start * share.strides[call_.axis];
      share.shape[call_.axis] = call_.bound(rank + 1, size_) - start;
    }
    return share;
  };
  if (out_ && (rank_ == last_ || kind == Kind::scan)) {
    // The function may have returned any view, even one of `out`.
    const Array share = share_of(rank_);
    if (may_overlap(share, out_) || out_.bytes() > kMostCopiedWithGil) {
      copy_into(wrap_view(out_, Py_None), wrap_view(share, total));
    } else if (out_.bytes() > 0) {
      View(out_).write(0, out_.bytes(), View(share), Store::cached);
    }
  }
  if (kind == Kind::all_reduce) {  // Down a binomial tree from the last rank.
    const unsigned place = (rank_ + 1) % size_;
    if (place > 0) receive(out_, (place - std::bit_floor(place) + last_) % size_, {});
    for (int reach = 1 << std::bit_width(place); int(place) + reach < size_; reach *= 2) {
      send(out_, place + reach - 1, {});
    }
  } else if (kind != Kind::scan && rank_ == last_) {
    for (int rank = 0; rank < last_; ++rank) {
      if (kind != Kind::reduce || rank == call_.root) send(share_of(rank), rank, total);
    }
  } else if (kind != Kind::scan && out_) {
    receive(out_, last_, {});
  }
}

}  // namespace

void fold_by_function(Invocation& invocation, const std::shared_ptr<Team>& team, const Call& call,
                      const Array& out, nb::handle function) {
  Chain chain(invocation, team, call, out, function);
  chain.agree();
  try {
    chain.fold();
  } catch (const std::exception&) {
    nb::python_error error = current_error();
    try {
      call_method<"break_engine">(invocation.plan->python, error.value());
    } catch (const nb::python_error&) {  // Another signal must not leave the peers waiting.
      team->break_with(-1 - team->rank());
    }
    throw error;
  }
}

}  // namespace rankmesh
