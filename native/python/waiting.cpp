// Starting a collective and waiting a moment for it, which is all that most calls need.
#include "collectives/inline.hpp"
#include "python/handles.hpp"
#include "python/interpreter.hpp"

namespace rankmesh {

OperationHandle start_unless_inline(const std::shared_ptr<Team>& team, Call& call,
                                    InlineResult& result, bool is_async) {
  if (call.wants_counts) result.counts.reserve(team->size());
  // Holding the GIL keeps other threads from issuing.
  const InlineOutcome outcome = run_inline(*team, call, result, is_async);
  if (outcome == InlineOutcome::finished) {
    note_call_ended(team->process());
    team->flush();
    return OperationHandle();
  }
  try {
    auto collective = Collective::make(team, std::move(call));
    collective->out = result.out;
    collective->is_open = outcome == InlineOutcome::opened;
    OperationHandle handle(std::move(collective));
    team->process().streams().count_call();
    handle.start();
    return handle;
  } catch (const std::bad_alloc&) {
    // The peers have seen this rank's first step, and nobody is left to take the others.
    if (outcome == InlineOutcome::opened) team->break_with(-1 - team->rank());
    throw;
  }
}

bool finish_soon(Operation& operation, i64 bytes) {
  Process& process = operation.team().process();
  if (bytes <= kSmallBytes && !operation.done()) {
    operation.advance(operation.team().spins(kSpinsWithGil));
    operation.team().flush();
  }
  if (!operation.has_succeeded()) {
    if (!operation.has_site()) {
      operation.set_site(find_site());
      operation.expose();
    }
    const ReleasedGil released;
    Operation* const waited[] = {&operation};
    process.wait_any(waited, kFirstWait, true);
  }
  note_call_ended(process);
  return operation.has_succeeded();
}

void wait_for_one(std::span<Operation* const> operations, i64 bytes) {
  Team& team = operations[0]->team();
  const auto is_any_done = [&] { return std::ranges::any_of(operations, &Operation::done); };
  if (bytes <= kSmallBytes) {
    operations[0]->advance(team.spins(kSpinsWithGil));
    team.flush();
  }
  if (is_any_done()) return;
  const ReleasedGil released;
  team.process().wait_any(operations, kFirstWait, true);
}

bool is_time_for_whole_poll() {
  static i64 last_tick = 0;
  const i64 tick = sys::coarse_now();
  return std::exchange(last_tick, tick) != tick;
}

void poll_once(Operation& operation, i64 bytes) {
  Process& process = operation.team().process();
  const bool is_alone = process.active_teams() == 0 && !process.link();
  if (bytes <= kSmallBytes && is_alone && !is_time_for_whole_poll())
    return void(operation.advance(0));
  const ReleasedGil released;
  Operation* const polled[] = {&operation};
  process.wait_any(polled, 0, false);
}

void leave_running(Operation& operation) {
  if (operation.has_succeeded()) return;
  if (!operation.has_site()) operation.set_site(find_site());
  if (operation.done()) return;
  operation.expose();
  // A small message arrives unasked, and looking for it now would hold up the caller's own sends.
  const i64 bytes = operation.given_out_bytes;
  const bool is_small = bytes >= 0 && bytes <= kLargestShort;
  if (!(is_small && typeid(operation) == typeid(Receive))) operation.advance(0);
  operation.team().flush();
}

}  // namespace rankmesh
