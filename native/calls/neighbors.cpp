// The collectives along the edges of a topology: an array for each slot, and a list of results.
#include "calls/invocation.hpp"

namespace rankmesh {
namespace {

struct Slots {
  std::vector<Array> sends;
  std::vector<NeighborExchange::Received> receives;
};

void read_slots(const PlanCache& plans, const Arguments& arguments, Invocation& invocation,
                Slots& slots) {
  const Plan& plan = *invocation.plan;
  const size_t sources = plan.sources.size();
  const size_t sends = plan.sends_one ? 1 : plan.destinations.size();
  nb::object xs = nb::borrow(arguments[Role::x]), outs = nb::borrow(arguments[Role::out]);
  if (!plan.sends_one) xs = read_items(xs, "xs", sends, "destination");
  if (!outs.is_none()) outs = read_items(outs, "out", sources, "source");

  invocation.slots.resize(sources + sends);
  slots.receives.resize(sources);
  slots.sends.resize(sends);
  for (size_t slot = 0; !outs.is_none() && slot < sources; ++slot) {
    const nb::handle out = PyTuple_GET_ITEM(outs.ptr(), slot);
    if (!plan.sources[slot] || out.is_none()) continue;
    invocation.slots[slot].read_out(out, plans.limits, slots.receives[slot].out);
  }
  const bool sends_any = std::ranges::find(plan.destinations, true) != plan.destinations.end();
  for (size_t slot = 0; slot < sends; ++slot) {
    if (!(plan.sends_one ? sends_any : plan.destinations[slot])) continue;
    Operand& x = invocation.slots[sources + slot];
    Array& array = slots.sends[slot];
    x.read(plan.sends_one ? xs.ptr() : PyTuple_GET_ITEM(xs.ptr(), slot), plans.limits, array);
    const auto overlaps = [&](const auto& each) { return may_overlap(array, each.out); };
    if (std::ranges::any_of(slots.receives, overlaps)) x.copy(array);
    invocation.bytes += array.bytes();
    if (!invocation.x.given.is_valid()) invocation.x = x;  // It says what kind the results are.
  }
  if (invocation.is_async) invocation.outlive_call();
}

nb::tuple buffers_of(const Invocation& invocation, const Slots& slots) {
  nb::list sends, outs;
  const Operand* operand = invocation.slots.data();
  for (const auto& each : slots.receives) outs.append(operand++->buffer(each.out));
  for (const Array& each : slots.sends) sends.append(operand++->buffer(each));
  return nb::make_tuple(sends, outs);
}

}  // namespace

nb::object call_on_neighbors(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  Slots slots;
  try {
    invocation.plan = plans.find(arguments, invocation.x, Array());
    read_slots(plans, arguments, invocation, slots);
    if (const auto* team = invocation.begin([&] { return buffers_of(invocation, slots); })) {
      auto exchange = std::make_unique<NeighborExchange>(*team, invocation.plan->topology);
      exchange->call.purpose = invocation.plan->purpose;
      exchange->sends = std::move(slots.sends);
      exchange->receives = std::move(slots.receives);
      invocation.start(std::move(exchange));
    }
  } catch (const std::exception&) {
    return invocation.refuse(arguments);
  }
  return invocation.finish();
}

nb::object deliver_from_neighbors(Invocation& invocation, nb::handle arrivals) {
  const std::vector<bool>& sources = invocation.plan->sources;
  nb::list results;
  for (size_t slot = 0; slot < sources.size(); ++slot) {
    Operand& out = invocation.slots[slot];
    if (!sources[slot]) {
      results.append(nb::none());
    } else if (out.given.is_valid()) {
      out.write_back();
      results.append(out.given);
    } else if (arrivals) {
      results.append(invocation.fresh_result(out, nb::object(arrivals[slot])));
    } else {
      auto& [form, block] =
          static_cast<NeighborExchange*>(invocation.operations()[0])->receives[slot];
      results.append(invocation.fresh_result(out, form, block));
    }
  }
  return results;
}

}  // namespace rankmesh
