// The handler of the adapter's collectives that are one of the core's.
//
// Ranks may differ in whether it declines, so it makes just the calls that the builders in
// rankmesh/MPI/collectives do: a reduction's arrays have one axis, and a move's a row for each
// rank.
#include <numeric>

#include "mpi/buffers.hpp"
#include "mpi/comm.hpp"
#include "mpi/folds.hpp"
#include "mpi/requests.hpp"

namespace rankmesh::mpi {
namespace {

// A variant is a Kind with these flags, as in rankmesh/MPI/completion/variants.py.
enum CollectiveVariant { kKind = 0xff, kAsync = 0x100, kHasCounts = 0x200 };

bool have_one_dtype(const Region& a, const Region& b) {
  const Array &first = a.type->element, &second = b.type->element;
  return first.dtype == second.dtype && first.text == second.text;
}

void cut_into_rows(Array& array, int rows) {
  if (!array) return;
  array.ndim = 2;
  array.shape[1] = rows == 1 ? array.shape[0] : array.shape[0] / rows;
  array.strides[1] = array.strides[0];
  array.shape[0] = rows;
  array.strides[0] *= array.shape[1];
}

// One call's arguments. A region with no type is absent.
class Operands {
 public:
  Operands(const Arguments& arguments, const Comm& comm)
      : arguments_(arguments), comm_(comm), kind_(Kind(arguments.method.variant & kKind)) {}

  bool read();
  bool run(Invocation& invocation);

 private:
  bool read_root(int place);
  bool read_gather();
  bool read_scatter();
  bool read_all_to_all();
  bool read_reduction();
  bool read_scattered_reduction();
  bool read_both(int place, int blocks) {
    if (!target_.read(arguments_.at(place), true, out_, blocks)) return false;
    source_ = target_;
    x_ = out_;
    return true;
  }
  bool is_root() const { return comm_->rank == root_; }
  Shared<Plan> find_plan() const;

  const Arguments& arguments_;
  const Comm& comm_;
  const Kind kind_;
  const bool is_async_ = arguments_.method.variant & kAsync;
  Buffer source_{is_async_}, target_{is_async_};
  Region x_, out_;
  i64 root_ = 0;
  nb::object op_;
  std::vector<i64> bounds_;
  InlineResult result_;  // It must last until the call has finished.
};

bool Operands::read_root(int place) {
  return read_plain_integer(arguments_.at(place), root_) && 0 <= root_ && root_ < comm_->size;
}

bool Operands::read_gather() {
  if (kind_ == Kind::gather && !is_root()) return source_.read(arguments_.at(0), false, x_);
  const int size = comm_->size;
  if (!is_in_place(arguments_.at(0))) {
    return source_.read(arguments_.at(0), false, x_) &&
           target_.read(arguments_.at(1), true, out_, size) && x_.bytes() * size == out_.bytes();
  }
  if (!read_both(1, size)) return false;
  x_ = out_.items(comm_->rank * (out_.count / size), out_.count / size);
  return true;
}

bool Operands::read_scatter() {
  if (!is_root()) return target_.read(arguments_.at(1), true, out_);
  return source_.read(arguments_.at(0), false, x_, comm_->size) &&
         (is_in_place(arguments_.at(1)) ||
          (target_.read(arguments_.at(1), true, out_) && out_.bytes() * comm_->size == x_.bytes()));
}

bool Operands::read_all_to_all() {
  if (is_in_place(arguments_.at(0))) return read_both(1, comm_->size);
  return source_.read(arguments_.at(0), false, x_, comm_->size) &&
         target_.read(arguments_.at(1), true, out_, comm_->size) && x_.bytes() == out_.bytes();
}

bool Operands::read_reduction() {
  const bool receives =
      kind_ == Kind::reduce ? is_root() : kind_ != Kind::exclusive_scan || comm_->rank > 0;
  const bool in_place = is_in_place(arguments_.at(0));
  if (!receives) return source_.read(arguments_.at(in_place), false, x_);
  if (in_place) return read_both(1, 1);
  return source_.read(arguments_.at(0), false, x_) && target_.read(arguments_.at(1), true, out_) &&
         x_.bytes() == out_.bytes();
}

bool Operands::read_scattered_reduction() {
  const bool has_counts = arguments_.method.variant & kHasCounts;
  const int size = comm_->size, blocks = has_counts ? 1 : size;
  const bool in_place = is_in_place(arguments_.at(0));
  if (in_place ? !read_both(1, blocks)
               : !source_.read(arguments_.at(0), false, x_, blocks) ||
                     !target_.read(arguments_.at(1), true, out_)) {
    return false;
  }
  i64 own = x_.count / size;
  if (has_counts) {
    if (!read_plain_counts(arguments_.at(2), size, bounds_)) return false;
    own = bounds_[comm_->rank];
    bounds_.insert(bounds_.begin(), 0);
    std::partial_sum(bounds_.begin(), bounds_.end(), bounds_.begin());
    if (bounds_.back() != x_.count) return false;
    for (i64& bound : bounds_) bound *= x_.type->size / x_.type->element.itemsize;
  }
  if (in_place) out_.count = own;
  return out_.count == own && out_.type->size == x_.type->size;
}

bool Operands::read() {
  if (is_reduction(kind_)) {
    const int place = arguments_.method.variant & kHasCounts ? 3 : 2;
    if (!(op_ = nb::borrow(state_of<"Op">(arguments_.at(place)))).is_valid()) return false;
  }
  switch (kind_) {
    case Kind::barrier:
      return true;
    case Kind::broadcast:
      if (!read_root(1)) return false;
      if (!is_root()) return target_.read(arguments_.at(0), true, out_);
      return source_.read(arguments_.at(0), false, x_);
    case Kind::all_gather:
      return read_gather();
    case Kind::gather:
      return read_root(2) && read_gather();
    case Kind::scatter:
      return read_root(2) && read_scatter();
    case Kind::all_to_all:
      return read_all_to_all();
    case Kind::reduce:
      return read_root(3) && read_reduction();
    case Kind::reduce_scatter:
      return read_scattered_reduction();
    default:
      return read_reduction();
  }
}

// A predefined operation lasts for good, and any other is declined, so its address will do.
Shared<Plan> Operands::find_plan() const {
  const u64 element = op_.is_valid() ? x_.type->element_id : 0;
  const u64 call = element << 32 | u64(root_) << 8 | u64(kind_);
  return comm_.find_plan(Family::arrays, {call, std::uintptr_t(op_.ptr())}, [&] {
    return call_python(from_adapter<"plan_collective">(), comm_.context, kind_, root_, op_,
                       op_.is_valid() ? call_python(x_.type->state) : nb::object());
  });
}

bool Operands::run(Invocation& invocation) {
  const i64 bytes = std::max(x_.type ? x_.bytes() : 0, out_.type ? out_.bytes() : 0);
  if (kind_ != Kind::barrier && (bytes == 0 || bytes > comm_.max_bytes())) return false;
  if (x_.type && out_.type && !have_one_dtype(x_, out_)) return false;
  if (!(invocation.plan = find_plan())) {
    const bool may_fold = kind_ == Kind::all_reduce || kind_ == Kind::reduce;
    return may_fold && start_fold(comm_, kind_, root_, op_, {target_, x_, out_}, invocation);
  }
  Call call;
  InlineResult& result = result_;
  invocation.plan->fill(call);
  call.bounds = std::move(bounds_);
  if (x_.type) source_.as_source(x_, Form::one_axis, invocation.x, call.x);
  if (out_.type) target_.as_target(out_, Form::one_axis, invocation.out, result.out, invocation);
  if (kind_ == Kind::broadcast && x_.type && source_.is_writable() && x_.type->is_dense) {
    invocation.out = invocation.x;  // Else the engine would make a copy to give back.
    result.out = call.x;
  }
  if (is_joined(kind_) || kind_ == Kind::scatter) {
    cut_into_rows(call.x, is_cut(kind_) ? comm_->size : 1);
    cut_into_rows(result.out, is_joined(kind_) ? comm_->size : 1);
  }
  invocation.bytes = (call.x ? call.x : result.out).bytes();
  start_on_arrays(invocation, call, result);
  return true;
}

nb::object collective(const Arguments& arguments) {
  const Comm comm(arguments.raw[0]);
  const int variant = arguments.method.variant;
  if (!comm || (comm->is_inter && Kind(variant & kKind) != Kind::barrier)) return {};
  comm.prepare_collective();
  Operands operands(arguments, comm);
  return run_collective(comm.context, variant & kAsync, [&](Invocation& invocation) {
    return operands.read() && operands.run(invocation);
  });
}

}  // namespace

void define_collectives() { define_handler("collective", collective); }

}  // namespace rankmesh::mpi
