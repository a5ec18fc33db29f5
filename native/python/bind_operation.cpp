#include <nanobind/stl/vector.h>

#include "collectives/algorithms/exchange.hpp"
#include "collectives/algorithms/neighbors.hpp"
#include "python/handles.hpp"
#include "python/interpreter.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

nb::bytes as_bytes(std::span<const i64> words) {
  return nb::bytes(words.data(), words.size_bytes());
}
nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::list reports(const OperationHandle& self) {
  nb::list all;
  for (const Collective::CallReport& each : self.as<Collective>().reports) {
    all.append(
        nb::make_tuple(as_bytes(each.record), as_bytes(each.file), each.line, as_bytes(each.note)));
  }
  return all;
}

nb::object spec_of_out(const OperationHandle& self) {
  return self.operation->out ? nb::object(spec_of(self.operation->out)) : nb::none();
}

// Of the result, or of the message that a probe or a mismatched receive found.
nb::object spec(const OperationHandle& self) {
  const auto* receive = dynamic_cast<const Receive*>(self.operation.get());
  if (receive && !receive->found_description.empty()) {
    return spec_of(Description(receive->found_description.data()));
  }
  return spec_of_out(self);
}

// The call's name, peer, tag and array, or None for a collective.
nb::object address(const OperationHandle& self) {
  if (const auto* send = dynamic_cast<const Send*>(self.operation.get())) {
    return nb::make_tuple("send", send->peer, send->tag, spec_of(send->x));
  }
  const auto* receive = dynamic_cast<const Receive*>(self.operation.get());
  if (!receive) return nb::none();
  const char* name = receive->peek ? "probe" : receive->pickle ? "recv_object" : "recv";
  return nb::make_tuple(name, receive->peer, receive->tag, nb::none());
}

// It may be asked again, since a signal can strike before Python has stored it.
nb::object result(OperationHandle& self, nb::handle dtype) {
  Operation& operation = *self.operation;
  if (self.result.is_valid()) return self.result;
  if (!operation.done() || !operation.block) throw nb::value_error("there is no result to take");
  return self.result = wrap_block(operation.out, operation.block, dtype);
}

// For each edge that does not fit: its ends, the receiver's port, and the two specs if known.
nb::list mismatched_edges(const OperationHandle& self) {
  nb::list all;
  const auto* exchange = dynamic_cast<const NeighborExchange*>(self.operation.get());
  if (!exchange) return all;
  const auto spec = [](const std::vector<i64>& words) {
    return words.empty() ? nb::none() : nb::object(spec_of(Description(words.data())));
  };
  for (const auto& [edge, sent, wanted] : exchange->mismatches()) {
    all.append(
        nb::make_tuple(edge.sender, edge.receiver, edge.receive_port, spec(sent), spec(wanted)));
  }
  return all;
}

// For each edge of an exchange that does not fit: its ends, and the dtype and the bytes of each.
nb::list discords(const OperationHandle& self) {
  nb::list all;
  if (const auto* exchange = dynamic_cast<const Exchange*>(self.operation.get())) {
    for (const auto& [sender, receiver, sent, due] : exchange->discords) {
      all.append(nb::make_tuple(sender, receiver, nb::make_tuple(sent.dtype, sent.bytes),
                                nb::make_tuple(due.dtype, due.bytes)));
    }
  }
  return all;
}

// The source and the tag of a message that a receive would match but for its tag.
nb::object other_tag(const OperationHandle& self) {
  auto* receive = dynamic_cast<Receive*>(self.operation.get());
  const bool is_users = receive && !(receive->subcontext & kCollective);
  const std::optional<Address> found = is_users ? receive->find_other_tag() : std::nullopt;
  return found ? nb::object(nb::make_tuple(found->source, found->tag)) : nb::none();
}

// The rank through which the rest of a collective's rows must come, if any.
nb::object relay(const OperationHandle& self) {
  const Span* const span = self.operation->team().span();
  const bool has_rows = span && dynamic_cast<const Collective*>(self.operation.get());
  return has_rows ? nb::object(nb::int_(span->relay())) : nb::none();
}

i64 known_bytes(const Operation& operation) {
  const auto* collective = dynamic_cast<const Collective*>(&operation);
  return std::max(operation.given_out_bytes, collective ? collective->call.x.bytes() : 0);
}

nb::str shortage(const OperationHandle& self) {
  const auto* collective = dynamic_cast<const Collective*>(self.operation.get());
  try {
    if (collective && collective->shortage) std::rethrow_exception(collective->shortage);
  } catch (const std::exception& error) {
    return nb::str(error.what());
  }
  return nb::str("");
}

}  // namespace

void bind_operation(nb::module_& module) {
  using Self = OperationHandle;
  nb::class_<Self>(module, "Operation")
      .def_prop_ro("done", [](Self& self) { return self.operation->done(); })
      .def_prop_ro("outcome", [](Self& self) { return self.operation->failure().outcome; })
      .def_prop_ro("has_succeeded", [](Self& self) { return self.operation->has_succeeded(); })
      .def_prop_ro(
          "is_receive",
          [](Self& self) { return dynamic_cast<Receive*>(self.operation.get()) != nullptr; })
      .def_prop_ro("culprit", [](Self& self) { return self.operation->failure().rank; })
      .def_prop_ro("parts_done", [](Self& self) { return self.operation->parts_done(); })
      .def_prop_ro("site",
                   [](Self& self) {
                     const Site site = self.operation->site();
                     return nb::make_tuple(nb::bytes(site.file), site.line);
                   })
      .def_prop_ro("spec", &spec)
      .def_prop_ro("wanted", &spec_of_out)
      .def("finish_soon",
           [](Self& self) {
             note_thread();
             Operation& operation = *self.operation;
             return !operation.team().process().forked() &&
                    finish_soon(operation, known_bytes(operation));
           })
      .def("result", &result)
      .def("awaited", [](Self& self) { return self.operation->awaited(); })
      .def("abandon", [](Self& self, i64 reason) { self.operation->abandon(reason); })
      .def("run_in_background",
           [](Self& self) { self.operation->team().process().streams().adopt(*self.operation); })
      .def("slot_of", [](Self& self, int rank) { return self.operation->team().slot_index(rank); })
      .def_prop_ro("broken",
                   [](Self& self) { return self.operation->team().context().broken.load(); })
      .def("has_freed", [](Self& self, int rank) { return self.operation->team().has_freed(rank); })
      .def_prop_ro("may_defer", [](Self& self) { return self.as<Collective>().may_defer(); })
      .def_prop_ro("ticket", [](Self& self) { return self.as<Collective>().ticket; })
      .def_prop_ro("relay", &relay)
      .def_prop_ro("record", [](Self& self) { return as_bytes(self.as<Collective>().record()); })
      .def_prop_ro("sequence", [](Self& self) { return self.as<Collective>().sequence(); })
      .def_prop_ro("counts", [](Self& self) { return self.as<Collective>().counts; })
      .def_prop_ro("reports", &reports)
      .def_prop_ro("mismatched_edges", &mismatched_edges)
      .def_prop_ro("discords", &discords)
      .def_prop_ro("address", &address)
      .def_prop_ro("other_tag", &other_tag)
      .def_prop_ro("shortage", &shortage)
      .def_prop_ro("found",
                   [](Self& self) {
                     const Receive& receive = self.as<Receive>();
                     return nb::make_tuple(receive.found_source, receive.found_tag);
                   })
      .def_prop_ro("discards", [](Self& self) { return self.as<Receive>().discards; })
      .def("withdraw", [](Self& self) { return self.as<Send>().withdraw(); })
      .def("cancel", [](Self& self) { return self.as<Receive>().cancel(); });
}

}  // namespace rankmesh
