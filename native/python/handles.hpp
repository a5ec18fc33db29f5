// The objects through which Python holds a team and an operation.
#pragma once

#include <nanobind/nanobind.h>

#include "collectives/collective.hpp"
#include "collectives/inline.hpp"
#include "job/process.hpp"
#include "messages/transfers.hpp"

namespace rankmesh {

namespace nb = nanobind;

// The team outlives `release` for as long as operations on it do.
struct TeamHandle {
  std::shared_ptr<Team> team;

  explicit TeamHandle(std::shared_ptr<Team> team) : team(std::move(team)) {}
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
  explicit OperationHandle(std::unique_ptr<Operation> made = {}) : operation(std::move(made)) {}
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
    if (operation->out) operation->given_out_bytes = operation->out.bytes();
    operation->start();
    started = true;
    operation->team().flush();
  }
  template <class Derived>
  Derived& as() const {
    auto* derived = dynamic_cast<Derived*>(operation.get());
    if (!derived) throw nb::type_error("not that kind of operation");
    return *derived;
  }

  nb::object arrays;  // Whatever owns their memory.
  nb::object result;  // The array that has taken over the operation's block.
  std::unique_ptr<Operation> operation;
  bool started = false;
};

template <class Derived>
std::unique_ptr<Derived> addressed(const std::shared_ptr<Team>& team, int peer, i64 tag,
                                   u8 subcontext) {
  auto transfer = std::make_unique<Derived>(team);
  transfer->peer = peer;
  transfer->tag = tag;
  transfer->subcontext = subcontext;
  return transfer;
}

inline void note_call_ended(Process& process) {
  process.slot().last_call.store(sys::coarse_now(), std::memory_order_relaxed);
}

// A call this small spins for a few microseconds with the GIL held, which is about what releasing
// the GIL and finding the user's line would cost it.
constexpr i64 kSmallBytes = 128 * kKiB;
constexpr int kSpinsWithGil = 128;
constexpr i64 kFirstWait = 10 * kMillisecond;
// Waits as long as a call may without Python's help. True if the operation has succeeded.
bool finish_soon(Operation& operation, i64 bytes);
// Likewise, until one of them is done.
void wait_for_one(std::span<Operation* const> operations, i64 bytes);
void poll_once(Operation& operation, i64 bytes);
// True once in each tick of the coarse clock. A loop of polls then does a whole wait's other work,
// such as looking for lost ranks and taking messages in.
bool is_time_for_whole_poll();
// Lets an operation that has been started go on while its caller does.
void leave_running(Operation& operation);
// Starts a collective. Gives no operation if it has finished on the spot.
OperationHandle start_unless_inline(const std::shared_ptr<Team>& team, Call& call,
                                    InlineResult& result, bool is_async);

void read_call(nb::handle source, Call& call, Array& out);  // From a rankmesh Call.

inline Identity read_identity(nb::bytes name) {
  if (name.size() != sizeof(Identity)) throw nb::value_error("an identity has 32 bytes");
  return read_as<Identity>(name.c_str());
}

inline i64 nanoseconds(double seconds) { return i64(std::clamp(seconds, 0.0, 1e6) * 1e9); }

void bind_consensus(nb::module_& module);
void bind_job(nb::module_& module);
void bind_link(nb::module_& module);
void bind_records(nb::module_& module);
void bind_operation(nb::module_& module);
void bind_team(nb::module_& module);
void bind_methods(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_request(nb::module_& module);

}  // namespace rankmesh
