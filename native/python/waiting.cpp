// Starting a collective and waiting a moment for it, which is all that most calls need.
#include "collectives/inline.hpp"
#include "python/handles.hpp"
#include "python/interpreter.hpp"

namespace rankmesh {
namespace {

// A call this small spins for a few microseconds with the GIL held, which is about what releasing
// the GIL and finding the user's line would cost it.
constexpr i64 kSmallBytes = 128 * kKiB;
constexpr int kSpinsWithGil = 128;

}  // namespace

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

void leave_running(Operation& operation) {
  if (operation.has_succeeded()) return;
  if (!operation.has_site()) operation.set_site(find_site());
  if (operation.done()) return;
  operation.expose();
  // A small message arrives unasked, and looking for it now would hold up the caller's own sends.
  const bool is_small = operation.out && operation.out.bytes() <= kLargestShort;
  if (!(is_small && typeid(operation) == typeid(Receive))) operation.advance(0);
  operation.team().flush();
}

}  // namespace rankmesh
