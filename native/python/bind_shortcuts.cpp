#include "python/doors.hpp"
#include "python/shortcuts.hpp"

namespace rankmesh {
namespace {

nb::handle lane_of(nb::handle owner) {
  static PyObject* const name = PyUnicode_InternFromString("_lane");
  return nb::getattr(owner, name);  // A member of an enum, which keeps it alive.
}

nb::object door_for(nb::callable method, nb::dict defaults) {
  static PyObject* any = nullptr;
  const auto door = [&](int positional, std::initializer_list<const char*> names, Entrance way) {
    return make_door(method, way, positional, names, defaults);
  };
  using namespace shortcut;
  using Team = TeamHandle&;
  using Owner = nb::handle;
  using Values = PyObject* const*;
  const std::string name = nb::str(method.attr("__name__")).c_str();
  if (name == "barrier") return door(0, {}, [](Team t, Owner o, Values) { return barrier(t, o); });
  if (name == "all_reduce") {
    return door(2, {"x", "op", "out"},
                [](Team t, Owner o, Values v) { return all_reduce(t, o, v[0], v[1], v[2]); });
  }
  if (name == "reduce_scatter") {
    return door(2, {"x", "op", "out", "counts"}, [](Team t, Owner o, Values v) {
      return reduce_scatter(t, o, v[0], v[1], v[2], v[3]);
    });
  }
  if (name == "broadcast") {
    return door(2, {"x", "root", "out"},
                [](Team t, Owner o, Values v) { return broadcast(t, o, v[0], v[1], v[2]); });
  }
  if (name == "all_gather") {
    return door(1, {"x", "out"},
                [](Team t, Owner o, Values v) { return all_gather(t, o, v[0], v[1]); });
  }
  if (name == "all_to_all") {
    return door(1, {"x", "out", "counts", "recv_counts"},
                [](Team t, Owner o, Values v) { return all_to_all(t, o, v[0], v[1], v[2], v[3]); });
  }
  if (name == "send") {
    return door(3, {"x", "dest", "tag"}, [](Team t, Owner o, Values v) {
      return shortcut::send(t, o, v[0], v[1], v[2], lane_of(o));
    });
  }
  if (name != "recv") throw nb::value_error("no shortcut has that name");
  any = nb::object(defaults["source"]).release().ptr();
  return door(2, {"source", "tag", "out"}, [](Team t, Owner o, Values v) {
    return shortcut::recv(t, o, v[0], v[1], v[2], any, lane_of(o));
  });
}

}  // namespace

void bind_shortcuts(nb::module_& module, nb::class_<TeamHandle>& team) {
  module.def("set_tensor_hook", &set_tensor_hook);
  module.def("make_door", &door_for);
  using namespace shortcut;
  const auto arg = nb::arg().none();
  team.def("barrier", &barrier)
      .def("all_reduce", &all_reduce, arg, arg, arg, arg)
      .def("reduce", &reduce, arg, arg, arg, arg, arg)
      .def("reduce_scatter", &reduce_scatter, arg, arg, arg, arg, arg)
      .def("all_gather", &all_gather, arg, arg, arg)
      .def("gather", &gather, arg, arg, arg, arg)
      .def("all_to_all", &all_to_all, arg, arg, arg, arg, arg)
      .def("broadcast", &broadcast, arg, arg, arg, arg)
      .def("scatter", &scatter, arg, arg, arg, arg)
      .def("send", &shortcut::send, arg, arg, arg, arg, arg)
      .def("recv", &shortcut::recv, arg, arg, arg, arg, arg, arg);
}

}  // namespace rankmesh
