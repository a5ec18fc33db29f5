// What the handlers need to know of one of the adapter's communicators. See Context in
// rankmesh/MPI/context.py.
#pragma once

#include "calls/invocation.hpp"
#include "mpi/entry.hpp"

namespace rankmesh::mpi {

// One end of an edge: the k-th between this rank and the peer, for that block of a buffer.
struct Port {
  int peer, k, block;
};

struct CommDescription {
  nb::object message_plans, collective_plans;  // The PlanCaches of `core` and of `whole`.
  nb::object put_back;
  int rank, size;  // On its own side.
  bool is_inter;
  int whole_rank, first_peer, peers;
  int indegree, outdegree;
  std::vector<Port> sources, destinations;  // Those of its neighbours that exist.
};

// Keeps the communicator for the length of a call, whatever other threads do with its handle.
class Comm {
 public:
  explicit Comm(PyObject* handle)
      : context(nb::borrow(state_of<"Comm">(handle))),
        description_(description_of<CommDescription>(context.ptr())) {}

  explicit operator bool() const { return description_ != nullptr; }
  const CommDescription* operator->() const { return description_; }

  // The plan for `key`, which tells the call from all others on this communicator. The first time,
  // `make` gives what a validator would, or None to decline.
  template <class Make>
  Shared<Plan> find_plan(Family family, std::initializer_list<u64> key, Make make) const {
    const nb::handle cache =
        family == Family::messages ? description_->message_plans : description_->collective_plans;
    return nb::inst_ptr<PlanCache>(cache)->find(family, key, make);
  }
  void prepare_collective() const {
    nb::inst_ptr<PlanCache>(description_->collective_plans)->prepare_collective();
  }
  i64 max_bytes() const {
    return nb::inst_ptr<PlanCache>(description_->message_plans)->limits.max_bytes;
  }

  const nb::object context;

 private:
  const CommDescription* const description_;
};

}  // namespace rankmesh::mpi
