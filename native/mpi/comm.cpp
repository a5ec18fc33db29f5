#include "mpi/comm.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

namespace rankmesh::mpi {
namespace {

std::vector<Port> read_ports(const std::vector<std::array<int, 3>>& fields) {
  std::vector<Port> ports;
  for (const auto& [peer, k, block] : fields) ports.push_back({peer, k, block});
  return ports;
}

template <int CommDescription::* field>
nb::object get_number(const Arguments& arguments) {
  const auto* comm = description_of<CommDescription>(state_of<"Comm">(arguments.raw[0]));
  return comm ? own(PyLong_FromLong(comm->*field)) : nb::object();
}

}  // namespace

void bind_comm(nb::module_& module) {
  using Ports = const std::vector<std::array<int, 3>>&;
  nb::class_<CommDescription>(module, "MpiComm")
      .def("__init__", [](CommDescription* self, PlanCache& messages, PlanCache& collectives,
                          nb::dict put_back, std::array<int, 2> local, std::array<int, 2> peers,
                          std::array<int, 2> degrees, Ports sources, Ports destinations) {
        new (self) CommDescription{nb::find(messages),
                                   nb::find(collectives),
                                   put_back,
                                   collectives.rank - local[0],
                                   local[1],
                                   local[0] != peers[0],
                                   collectives.rank,
                                   peers[0],
                                   peers[1],
                                   degrees[0],
                                   degrees[1],
                                   read_ports(sources),
                                   read_ports(destinations)};
      });
  define_handler("rank", get_number<&CommDescription::rank>);
  define_handler("size", get_number<&CommDescription::size>);
}

}  // namespace rankmesh::mpi
