// The collectives in which each rank lists its own sends and receives.
#include "calls/invocation.hpp"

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

}  // namespace

nb::tuple exchange_operands(const Invocation& invocation, const std::vector<Exchange::End>& ends) {
  nb::list sends, receives;
  for (const Operand* operand = invocation.ports.data(); const Exchange::End& end : ends) {
    (end.is_send ? sends : receives)
        .append(nb::make_tuple(end.peer, end.k, operand++->buffer(end.array)));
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
    read_ends(arguments[Role::x], true, plans.limits, invocation, ends);
    read_ends(arguments[Role::out], false, plans.limits, invocation, ends);
    if (!has_room_for(*invocation.plan, ends)) {
      raise_from_callback<"too_many_blocks">(Exchange::most_ends(**invocation.plan->native_team()));
    }
    start_exchange(invocation, std::move(ends));
  } catch (const std::exception&) {
    return invocation.refuse(arguments);
  }
  return invocation.finish();
}

}  // namespace rankmesh
