// The collectives along the edges of a topology: an array for each port, and a list of results.
#include "calls/invocation.hpp"

namespace rankmesh {
namespace {

struct Ports {
  std::vector<Array> sends;
  std::vector<NeighborExchange::Received> receives;
};

void read_ports(const PlanCache& plans, const Arguments& arguments, Invocation& invocation,
                Ports& ports) {
  const Plan& plan = *invocation.plan;
  const size_t sources = plan.sources.size();
  const size_t sends = plan.sends_one ? 1 : plan.destinations.size();
  nb::object xs = nb::borrow(arguments[Role::x]), outs = nb::borrow(arguments[Role::out]);
  if (!plan.sends_one) xs = read_items(xs, "xs", sends, "destination");
  if (!outs.is_none()) outs = read_items(outs, "out", sources, "source");

  invocation.ports.resize(sources + sends);
  ports.receives.resize(sources);
  ports.sends.resize(sends);
  for (size_t port = 0; !outs.is_none() && port < sources; ++port) {
    const nb::handle out = PyTuple_GET_ITEM(outs.ptr(), port);
    if (!plan.sources[port] || out.is_none()) continue;
    invocation.ports[port].read_out(out, plans.limits, ports.receives[port].out);
  }
  const bool sends_any = std::ranges::find(plan.destinations, true) != plan.destinations.end();
  for (size_t port = 0; port < sends; ++port) {
    if (!(plan.sends_one ? sends_any : plan.destinations[port])) continue;
    Operand& x = invocation.ports[sources + port];
    Array& array = ports.sends[port];
    x.read(plan.sends_one ? xs.ptr() : PyTuple_GET_ITEM(xs.ptr(), port), plans.limits, array);
    const auto overlaps = [&](const auto& each) { return may_overlap(array, each.out); };
    if (std::ranges::any_of(ports.receives, overlaps)) x.copy(array);
    invocation.bytes += array.bytes();
    if (!invocation.x.given.is_valid()) invocation.x = x;  // It says what kind the results are.
  }
  if (invocation.is_async) invocation.outlive_call();
}

}  // namespace

nb::tuple neighbor_operands(const Invocation& invocation, const std::vector<Array>& sends,
                            const std::vector<NeighborExchange::Received>& receives) {
  nb::list xs, outs;
  const Operand* operand = invocation.ports.data();
  for (const auto& each : receives) outs.append(operand++->buffer(each.out));
  for (const Array& each : sends) xs.append(operand++->buffer(each));
  return nb::make_tuple(xs, outs);
}

nb::object call_on_neighbors(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  Ports ports;
  try {
    invocation.plan = plans.find(arguments, invocation.x, Array());
    read_ports(plans, arguments, invocation, ports);
    invocation.may_defer = invocation.plan->span();
    const auto operands = [&] {
      return neighbor_operands(invocation, ports.sends, ports.receives);
    };
    if (const auto* team = invocation.begin(operands)) {
      auto exchange = std::make_unique<NeighborExchange>(*team, invocation.plan->topology);
      exchange->call.purpose = invocation.plan->purpose;
      exchange->sends = std::move(ports.sends);
      exchange->receives = std::move(ports.receives);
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
  for (size_t port = 0; port < sources.size(); ++port) {
    Operand& out = invocation.ports[port];
    if (!sources[port]) {
      results.append(nb::none());
    } else if (out.given.is_valid()) {
      out.write_back();
      results.append(out.given);
    } else if (arrivals) {
      results.append(invocation.fresh_result(out, nb::object(arrivals[port])));
    } else {
      auto& [spec, block] =
          static_cast<NeighborExchange*>(invocation.operations()[0])->receives[port];
      results.append(invocation.fresh_result(out, spec, block));
    }
  }
  return results;
}

}  // namespace rankmesh
