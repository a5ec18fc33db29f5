// The objects through which Python holds a team and an operation.
#pragma once

#include <nanobind/nanobind.h>

#include "collectives/collective.hpp"
#include "job/process.hpp"
#include "messages/transfers.hpp"

namespace rankmesh {

namespace nb = nanobind;

// The team outlives `release` for as long as operations on it do.
struct TeamHandle {
  std::shared_ptr<Team> team;
  i64 max_message_bytes;
  bool only_starts = false;  // Its shortcuts serve asynchronous calls.

  TeamHandle(std::shared_ptr<Team> team, i64 max_message_bytes)
      : team(std::move(team)), max_message_bytes(max_message_bytes) {}
  TeamHandle(const TeamHandle&) = delete;
  ~TeamHandle() { release(); }

  void release() {
    if (team) std::exchange(team, nullptr)->drop_user();
  }
  const std::shared_ptr<Team>& get() const {
    if (!team) throw nb::value_error("the communicator has been freed");
    return team;
  }
};

// Keeps the arrays alive while the engine uses them, and stops the engine before letting them go.
struct OperationHandle {
  explicit OperationHandle(std::unique_ptr<Operation> made) : operation(std::move(made)) {}
  OperationHandle(OperationHandle&&) = default;
  ~OperationHandle() {
    if (!operation) return;
    if (operation->team().process().forked()) {
      static_cast<void>(operation.release());
    } else if (started && !operation->done()) {
      operation->abandon();
    }
  }

  void start() {
    operation->start();
    started = true;
  }
  template <class Derived>
  Derived& as() const {
    auto* derived = dynamic_cast<Derived*>(operation.get());
    if (!derived) throw nb::type_error("not that kind of operation");
    return *derived;
  }

  nb::object x, out;
  std::unique_ptr<Operation> operation;
  bool started = false;
};

// Waits as long as a call may without Python's help. True if the operation has succeeded.
bool finish_soon(Operation& operation, i64 bytes);
// Lets an operation that has been started go on while its caller does.
void leave_running(Operation& operation);

void read_call(nb::handle source, Call& call, Array& out);  // From a rankmesh Call.

void bind_job(nb::module_& module);
void bind_records(nb::module_& module);
void bind_operation(nb::module_& module);
void bind_team(nb::module_& module);
void bind_shortcuts(nb::module_& module, nb::class_<TeamHandle>& team);

}  // namespace rankmesh
