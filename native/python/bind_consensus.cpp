#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "job/consensus.hpp"
#include "python/handles.hpp"
#include "python/interpreter.hpp"

namespace rankmesh {

void bind_consensus(nb::module_& module) {
  nb::class_<Consensus>(module, "Consensus")
      .def("__init__", [](Consensus* self, TeamHandle& team) { new (self) Consensus(team.get()); })
      .def_prop_ro("round", &Consensus::round)
      .def("vote", [](Consensus& self, u64 value,
                      nb::bytes site) { self.vote(value, {site.c_str(), site.size()}); })
      .def("vote_of", &Consensus::vote_of)
      .def("site_of",
           [](Consensus& self, int rank) {
             const std::string_view site = self.site_of(rank);
             return nb::bytes(site.data(), site.size());
           })
      .def("has_left", &Consensus::has_left)
      .def("awaited", &Consensus::awaited)
      .def_prop_ro("decision", &Consensus::decision)
      .def("propose", &Consensus::propose)
      .def("wait", [](Consensus& self, double seconds, bool eager) {
        note_thread();
        const ReleasedGil released;
        self.wait(nanoseconds(seconds), eager);
      });
}

}  // namespace rankmesh
