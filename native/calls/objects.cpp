// The collectives on picklable objects. A pickle travels as an array of bytes, in one collective.
#include <nanobind/stl/vector.h>

#include "calls/invocation.hpp"
#include "calls/pickling.hpp"

namespace rankmesh {
namespace {

// The pickles of one object for each rank, end to end.
nb::object pickle_each(const PlanCache& plans, nb::handle objects, nb::handle pickler,
                       std::vector<i64>& bounds) {
  std::vector<nb::object> parts;
  parts.reserve(plans.size);
  bounds.reserve(plans.size + 1);
  bounds.push_back(0);
  for (nb::handle each : nb::tuple(read_items(objects, "objects", plans.size, "rank"))) {
    parts.push_back(pickle_object(each, plans.limits.max_bytes, pickler));
    bounds.push_back(bounds.back() + PyBytes_GET_SIZE(parts.back().ptr()));
  }
  nb::object whole = own(PyBytes_FromStringAndSize(nullptr, bounds.back()));
  for (int rank = 0; rank < plans.size; ++rank) {
    std::memcpy(PyBytes_AS_STRING(whole.ptr()) + bounds[rank], PyBytes_AS_STRING(parts[rank].ptr()),
                bounds[rank + 1] - bounds[rank]);
  }
  return whole;
}

}  // namespace

nb::object call_on_objects(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  Call call;
  InlineResult result;
  try {
    invocation.plan = plans.find(arguments, invocation.x, call.x);
    invocation.plan->fill(call);
    const nb::handle content = arguments[Role::x], pickler = arguments[Role::pickler];
    invocation.pickler = nb::borrow(pickler);
    if (invocation.plan->sends) {
      invocation.x.take_pickle(is_cut(call.kind)
                                   ? pickle_each(plans, content, pickler, call.bounds)
                                   : pickle_object(content, plans.limits.max_bytes, pickler),
                               call.x);
      invocation.bytes = call.x.bytes();
    }
    const Span* const span = invocation.plan->span();
    invocation.may_defer = span && span->may_defer(call, result.out);
    const std::shared_ptr<Team>* team = invocation.begin([&] {
      return nb::make_tuple(invocation.x.buffer(call.x), nb::none(), call.bounds, nb::tuple(),
                            nb::none(), nb::none());
    });
    if (team) invocation.start(*team, call, result);
  } catch (const std::exception&) {
    return invocation.refuse(arguments);
  }
  return invocation.finish();
}

nb::object deliver_objects(Invocation& invocation, nb::handle arrival) {
  if (!invocation.plan->receives) return nb::none();
  const std::string_view data = invocation.pickled_result(arrival);
  if (!is_joined(invocation.plan->kind)) return unpickle(data, invocation.pickler);
  nb::list objects;
  i64 start = 0;
  for (const i64 length : invocation.counts(arrival)) {
    objects.append(unpickle(data.substr(start, length), invocation.pickler));
    start += length;
  }
  return objects;
}

}  // namespace rankmesh
