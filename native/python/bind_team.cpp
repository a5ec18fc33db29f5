// A team for the engines that are written in Python, which decide for themselves how to wait.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "python/handles.hpp"
#include "python/interpreter.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

OperationHandle launch(std::unique_ptr<Operation> made, nb::handle arrays) {
  note_thread();
  OperationHandle handle(std::move(made));
  handle.arrays = nb::borrow(arrays);
  handle.operation->team().process().streams().count_call();
  handle.operation->set_site(find_site());
  handle.start();
  leave_running(*handle.operation);
  return handle;
}

OperationHandle start_collective(TeamHandle& self, nb::handle call) {
  Call fields;
  Array out;
  read_call(call, fields, out);
  auto collective = Collective::make(self.get(), std::move(fields));
  collective->out = out;
  return launch(std::move(collective), call);
}

template <class Derived>
std::unique_ptr<Derived> make_transfer(TeamHandle& self, int peer, i64 tag, u8 subcontext) {
  const int least = std::is_same_v<Derived, Receive> ? kAnyRank : 0;
  if (peer < least || peer >= self.get()->size()) throw nb::value_error("no such rank");
  return addressed<Derived>(self.team, peer, tag, subcontext);
}

OperationHandle start_send(TeamHandle& self, nb::handle x, int dest, i64 tag, u8 subcontext) {
  auto send = make_transfer<Send>(self, dest, tag, subcontext);
  read_buffer(x, send->x);
  return launch(std::move(send), x);
}

OperationHandle start_receive(TeamHandle& self, nb::handle out, int source, i64 tag, u8 subcontext,
                              bool pickle, bool peek) {
  auto receive = make_transfer<Receive>(self, source, tag, subcontext);
  read_buffer(out, receive->out);
  receive->pickle = pickle;
  receive->peek = peek;
  return launch(std::move(receive), out);
}

void make_team(TeamHandle* self, Process& process, nb::bytes name, std::vector<int> slots,
               TeamHandle* source, bool is_successor) {
  const Lineage lineage{source ? &source->get()->context() : nullptr, is_successor};
  new (self) TeamHandle{std::make_shared<Team>(process.shared_from_this(), read_identity(name),
                                               std::move(slots), lineage)};
}

// `name` is that of this host's part, and `key` the same on all hosts.
void make_spanning_team(TeamHandle* self, Process& process, nb::bytes name, std::vector<int> slots,
                        u64 key, std::vector<int> hosts, bool has_collectives,
                        bool is_reproducible) {
  if (!process.link() || hosts.size() != slots.size())
    throw nb::value_error("it cannot span hosts");
  const int rank = int(std::ranges::find(slots, process.slot_index()) - slots.begin());
  const auto span = std::make_shared<Span>(process.shared_link(), key, std::move(hosts), rank,
                                           has_collectives, is_reproducible);
  const auto team = std::make_shared<Team>(process.shared_from_this(), read_identity(name),
                                           std::move(slots), Lineage{}, span);
  span->attach(team);
  new (self) TeamHandle{team};
}

}  // namespace

void bind_team(nb::module_& module) {
  nb::class_<TeamHandle> team(module, "Team");
  const auto arg = nb::arg();
  team.def("__init__", &make_team, arg, arg, arg, nb::arg().none(), arg)
      .def("__init__", &make_spanning_team)
      .def_prop_ro("span", [](TeamHandle& self) { return self.get()->span()->shared_from_this(); })
      .def("release", &TeamHandle::release)
      .def("set_peers",
           [](TeamHandle& self, int first, int beyond) { self.get()->set_peers(first, beyond); })
      .def("break_with",
           [](TeamHandle& self, i64 reason) {
             // News from another host may come after this rank has freed the communicator.
             if (self.team) self.team->break_with(reason);
           })
      .def_prop_ro("revoked", [](TeamHandle& self) { return self.get()->context().revoked.load(); })
      .def("revoke",
           [](TeamHandle& self, i64 reason) {
             if (!self.team) return;
             TeamHandle held(self.team);  // Another thread may free the communicator meanwhile.
             held.team->add_user();
             const ReleasedGil released;
             held.team->process().segment().revoke(held.team->context(), reason);
             held.team->process().fail_revoked();
           })
      .def("choose_algorithm",
           [](TeamHandle& self, nb::handle source) {
             Call call;
             Array out;
             read_call(source, call, out);
             self.get()->collectives().open();
             return self.team->collectives().selector.choose(call, call.x ? call.x.bytes() : 0);
           })
      .def("choose_message_algorithm",
           [](TeamHandle& self, i64 bytes) {
             return Selector::choose_for_message(bytes, self.get()->tuning().forced);
           })
      .def_prop_ro(
          "arrival_path",
          [](TeamHandle& self) {
            Team& team = *self.get();
            std::vector<std::vector<int>> stops;
            if (!team.collectives().staging.uses_tree()) return stops;
            for (const auto [node, children] : ArrivalTree::find_path(team.places(), team.rank())) {
              stops.push_back({node, children});
            }
            return stops;
          })
      .def("start_collective", &start_collective)
      .def("start_send", &start_send)
      .def("start_receive", &start_receive, nb::arg().none(), arg, arg, arg, arg, arg);
}

}  // namespace rankmesh
