// The collectives in which each rank lists its own sends and receives.
#include <nanobind/stl/array.h>

#include "calls/invocation.hpp"
#include "calls/pickling.hpp"

namespace rankmesh {
namespace {

// Each item is a peer, its k, and an array.
void read_ends(nb::handle items, bool is_send, Limits limits, Invocation& invocation,
               std::vector<Exchange::End>& ends) {
  for (nb::handle item : items) {
    Array& array = ends.emplace_back(nb::cast<int>(item[0]), nb::cast<int>(item[1]), is_send).array;
    const nb::object given = item[2];
    Operand& operand = invocation.ports.emplace_back();
    is_send ? operand.read(given, limits, array) : operand.read_out(given, limits, array);
  }
}

// Each port is a peer, its k, and the place of its object in `xs` or of its result in `out`.
void read_object_ends(const Arguments& arguments, Limits limits, Invocation& invocation,
                      std::vector<Exchange::End>& ends) {
  const nb::handle objects = arguments[Role::x];
  const nb::tuple sent(arguments[Role::counts]), due(arguments[Role::recv_counts]);
  invocation.pickler = nb::borrow(arguments[Role::pickler]);
  invocation.made = nb::borrow(arguments[Role::out]);
  invocation.target = due;
  ends.reserve(sent.size() + due.size());
  invocation.ports.resize(ends.capacity());
  nb::object last, data;
  for (nb::handle port : sent) {
    const auto [peer, k, place] = nb::cast<std::array<int, 3>>(port);
    if (nb::object object = objects[place]; !object.is(last)) {
      data = pickle_object(last = std::move(object), limits.max_bytes, invocation.pickler);
    }
    Operand& operand = invocation.ports[ends.size()];
    operand.take_pickle(data, ends.emplace_back(peer, k, true).array);
  }
  for (nb::handle port : due) {
    const auto [peer, k, place] = nb::cast<std::array<int, 3>>(port);
    Array& array = ends.emplace_back(peer, k, false).array;
    array.dtype = Dtype::pickle;
    array.itemsize = array.ndim = 1;
    array.shape[0] = 0;
  }
}

}  // namespace

nb::tuple exchange_operands(const Invocation& invocation, const std::vector<Exchange::End>& ends) {
  nb::list sends, receives;
  for (const Operand* operand = invocation.ports.data(); const Exchange::End& end : ends) {
    const bool has_array = end.is_send || end.array.dtype != Dtype::pickle;
    const nb::object buffer = has_array ? operand->buffer(end.array) : nb::none();
    (end.is_send ? sends : receives).append(nb::make_tuple(end.peer, end.k, buffer));
    ++operand;
  }
  return nb::make_tuple(sends, receives);
}

bool has_room_for(const Plan& plan, const std::vector<Exchange::End>& ends) {
  if (!plan.native_team()) return true;
  const i64 sends = std::ranges::count_if(ends, &Exchange::End::is_send);
  return std::max(sends, std::ssize(ends) - sends) <= Exchange::most_ends(**plan.native_team());
}

void start_exchange(Invocation& invocation, std::vector<Exchange::End> ends) {
  for (const Exchange::End& end : ends) invocation.bytes += end.array.bytes();
  invocation.may_defer = invocation.plan->span();
  if (const auto* team = invocation.begin([&] { return exchange_operands(invocation, ends); })) {
    auto exchange = std::make_unique<Exchange>(*team, std::move(ends));
    Call& call = exchange->call;
    call.purpose = invocation.plan->purpose;
    if (!invocation.plan->note.empty()) {
      call.op = Op::custom;
      call.op_name = invocation.plan->op_name;
      call.note = invocation.plan->note;
    }
    invocation.start(std::move(exchange));
  }
}

nb::object call_exchange(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  try {
    invocation.plan = plans.find(arguments, invocation.x, Array());
    std::vector<Exchange::End> ends;
    if (arguments.method.has(Role::pickler)) {
      read_object_ends(arguments, plans.limits, invocation, ends);
    } else {
      read_ends(arguments[Role::x], true, plans.limits, invocation, ends);
      read_ends(arguments[Role::out], false, plans.limits, invocation, ends);
    }
    if (!has_room_for(*invocation.plan, ends)) {
      raise_from_callback<"too_many_blocks">(Exchange::most_ends(**invocation.plan->native_team()));
    }
    start_exchange(invocation, std::move(ends));
  } catch (const std::exception&) {
    return invocation.refuse(arguments);
  }
  return invocation.finish();
}

nb::object deliver_exchange(Invocation& invocation, nb::handle arrivals) {
  if (!invocation.pickler.is_valid()) return nb::none();
  const nb::tuple ports(invocation.target);
  for (size_t index = 0; index < ports.size(); ++index) {
    std::string_view data;
    if (arrivals) {
      data = invocation.pickled_result(nb::object(arrivals[index]));
    } else {
      const auto& ends = static_cast<Exchange*>(invocation.operations()[0])->ends;
      const Array& array = ends[ends.size() - ports.size() + index].array;
      data = {array.data, size_t(array.bytes())};
    }
    const auto [peer, k, place] = nb::cast<std::array<int, 3>>(ports[index]);
    invocation.made[place] = unpickle(data, invocation.pickler);
  }
  return invocation.made;
}

}  // namespace rankmesh
