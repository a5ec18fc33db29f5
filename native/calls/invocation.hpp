// One run of a plan, from its start until it has given its result.
//
// The shared-memory engine runs it as native operations. Python is asked only if they take long or
// fail, since it has the timeouts, the search for deadlocks and the wording of errors. Any other
// engine gets the operands through the plan's Python side, and answers with an Arrival.
#pragma once

#include <functional>
#include <optional>

#include "calls/method.hpp"
#include "collectives/algorithms/exchange.hpp"
#include "python/callbacks.hpp"

namespace rankmesh {

class Tree;

enum class Poll { pending, done, unknown };

struct Found {
  int source;
  i64 tag, bytes;
};

// What a receive has matched, from which its Status is made if somebody asks.
struct Match {
  explicit operator bool() const { return arrival.is_valid() || bytes >= 0; }
  nb::object status() const;  // None if there was no message.
  Found found() const;        // There was one.

  int source = kAnyRank;
  i64 tag = kAnyTag, bytes = -1;
  std::vector<i64> description;
  nb::object arrival;  // In their place, with its plan, from an engine that is written in Python.
};

class Invocation {
 public:
  explicit Invocation(bool is_async) : is_async(is_async) {}

  // Opens the span of a traced call. Gives the team on which to start operations, or null if the
  // call is left to Python. `operands` gives what the plan's Python side takes, if that is needed.
  template <class Operands>
  const std::shared_ptr<Team>* begin(Operands operands, bool needs_python = false) {
    const auto* team = plan->native_team();
    if (team && !plan->is_traced && !needs_python && !(is_async && may_defer)) return team;
    begin_in_python(operands());
    return needs_python ? nullptr : plan->native_team();
  }
  void start(std::unique_ptr<Operation> operation);
  // `result` has the `out`, and must last until `finish` has returned.
  void start(const std::shared_ptr<Team>& team, Call& call, InlineResult& result);
  // The call has been carried out already, and `result` holds what it gives.
  void take_result(InlineResult& result) {
    point_to(result);
    has_finished_ = true;
  }
  // Whether it needs no `finish`.
  bool is_immediate() const { return has_finished_ && !is_async && !span_.is_valid(); }
  void skip() { has_finished_ = true; }  // It has no peer, or is done already.
  nb::tuple array_operands(const Call& call, const Array& result, nb::handle op) const;
  void outlive_call();
  // For an error that is being handled, before the call has started. A collective takes its turn
  // all the same, so that the peers hear why. It raises the error again, unless the method
  // declines.
  nb::object refuse(const Arguments& arguments);
  // Waits and gives the result. An asynchronous call gives its transfer, or null if it needs none.
  nb::object finish();

  // The rest is for `finish` and for requests.
  std::span<Operation* const> operations() const { return {operations_, size_t(count_)}; }
  bool has_started() const { return count_ > 0 || has_finished_; }  // If not, Python is to.
  bool has_succeeded() const;
  bool has_failed() const;
  bool is_deferred() const {  // Its result then comes from Python.
    return count_ > 0 && operations_[0]->done() &&
           operations_[0]->failure().outcome == Outcome::deferred;
  }
  bool finish_soon() const;
  // Whether it has succeeded, or `unknown` if only Python can tell. `poll` first advances
  // everything.
  Poll look() const;
  Poll poll() const;
  int traverse(visitproc visit, void* arg) const;  // For the collector of cycles.
  nb::object make_transfer();
  // It may be called again after an interruption. `arrival` is null for native operations.
  nb::object deliver(nb::handle arrival);
  void end_span(nb::handle error) {
    if (span_.is_valid()) call_python(std::exchange(span_, {}), error);
  }

  // The caller's kind of array, of a result that lies in `block` or in `target`'s holder.
  nb::object fresh_result(Operand& target, const Array& spec, Block& block) const;
  // The same for what an engine that is written in Python has made.
  nb::object fresh_result(Operand& target, nb::handle arrival) const;
  std::string_view pickled_result(nb::handle arrival) const;
  const std::vector<i64>& counts(nb::handle arrival);

  Shared<Plan> plan;
  Operand x, out;
  std::vector<Operand> ports;  // Of a collective that has an array for each peer.
  std::shared_ptr<Tree> tree;  // Of a broadcast, if `x` has been taken apart already.
  nb::object pickler;
  nb::object made;    // An array that the call has made for its result.
  nb::object target;  // The array behind `out`, if the result must be converted on its way there.
  i64 out_length = 0, bytes = 0;
  const bool is_async;
  const int fork_depth = sys::fork_depth;
  bool may_defer = false;  // Set before `begin`; see network/span.hpp.
  Match match;
  bool keeps_match = false;  // Whatever its plan says.
  // For a front end whose `out` stands in for other memory. Each gets the most bytes that came.
  std::vector<std::function<void(i64)>> unpackers;
  // Where native code has put the result.
  Array* result_spec = nullptr;
  Block* result_block = nullptr;

 private:
  void point_to(auto& result) {
    result_spec = &result.out;
    result_block = &result.block;
    if constexpr (requires { result.counts; }) result_counts_ = &result.counts;
  }
  void add(OperationHandle handle);
  void begin_in_python(nb::tuple operands);
  nb::object start_in_python() const;
  void share_operations();
  nb::object carry_on();
  nb::object as_array_kind(nb::object array, int ndim, int array_kind) const;

  nb::object python_operands_, span_;
  const std::vector<i64>* result_counts_ = nullptr;
  std::vector<i64> arrived_counts_;
  bool has_finished_ = false;
  std::optional<InlineResult> kept_result_;  // Of a request that was done at once.
  // Last, so that an unfinished operation is stopped before its arrays go.
  int count_ = 0;
  Operation* operations_[2] = {};
  nb::object shared_;  // The list that has taken over the handles, for Python.
  std::optional<OperationHandle> handles_[2];
};

// Each takes a call from its arguments to what `finish` gives.
nb::object call_on_arrays(PlanCache& plans, const Arguments& arguments, Invocation& invocation);
nb::object call_on_objects(PlanCache& plans, const Arguments& arguments, Invocation& invocation);
nb::object call_message(PlanCache& plans, const Arguments& arguments, Invocation& invocation);
nb::object call_on_neighbors(PlanCache& plans, const Arguments& arguments, Invocation& invocation);
nb::object deliver_exchange(Invocation& invocation, nb::handle arrivals);
nb::object call_exchange(PlanCache& plans, const Arguments& arguments, Invocation& invocation);

// Of an `x` that is a tree.
nb::object call_on_tree(PlanCache& plans, const Arguments& arguments, Invocation& invocation);
nb::object call_on_known_tree(PlanCache& plans, const Arguments& arguments, Invocation& invocation);
// Gives the result if Python has made the call. If not, it sets `packed`, to None but on the root.
nb::object pack_for_broadcast(PlanCache& plans, const Arguments& arguments, Invocation& invocation,
                              nb::object& packed);

// For a front end, which has found the plan and read the operands itself. `finish` comes next.
void start_on_arrays(Invocation& invocation, Call& call, InlineResult& result);
// It sends nothing without an `x`. False if a probe that must not wait has found nothing.
bool start_message(Invocation& invocation, const Array& x, i64 send_tag, const Array& out,
                   i64 receive_tag);
bool has_room_for(const Plan& plan, const std::vector<Exchange::End>& ends);
void start_exchange(Invocation& invocation, std::vector<Exchange::End> ends);
// These need no invocation. They give false or `unknown` where one is needed after all.
bool send_at_once(const Plan& plan, const Array& x, i64 tag);
bool receive_at_once(const Plan& plan, i64 tag, ShortTaker& taker, Found& found);
Poll peek_at_once(const Plan& plan, i64 tag, Found& found);

void fold_by_function(Invocation& invocation, const std::shared_ptr<Team>& team, const Call& call,
                      const Array& out, nb::handle function);

// Each family's `deliver`.
nb::object deliver_arrays(Invocation& invocation, nb::handle arrival);
nb::object deliver_objects(Invocation& invocation, nb::handle arrival);
nb::object deliver_message(Invocation& invocation, nb::handle arrival);
nb::object deliver_from_neighbors(Invocation& invocation, nb::handle arrival);

// For the Python side of these collectives' plans.
nb::tuple exchange_operands(const Invocation& invocation, const std::vector<Exchange::End>& ends);
nb::tuple neighbor_operands(const Invocation& invocation, const std::vector<Array>& sends,
                            const std::vector<NeighborExchange::Received>& receives);

// Waits as long as a call may without Python's help, or until one of their operations is done.
void await_first(std::span<Invocation* const> invocations);

nb::object make_request(Shared<Invocation> invocation, nb::object transfer);
// Of a rankmesh.Request: its result if it is done soon, and otherwise null.
nb::object wait_briefly(nb::handle request);

}  // namespace rankmesh
