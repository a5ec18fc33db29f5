// One run of a plan, from its start until it has given its result.
//
// The shared-memory engine runs it as native operations. Python is asked only if they take long or
// fail, since it has the timeouts, the search for deadlocks and the wording of errors. Any other
// engine gets the operands through the plan's Python side, and answers with an Arrival.
#pragma once

#include <optional>

#include "calls/method.hpp"
#include "python/callbacks.hpp"

namespace rankmesh {

// What a receive has matched, from which its Status is made if somebody asks.
struct Match {
  nb::object status() const;  // None if there was no message.

  int source = kAnyRank;
  i64 tag = kAnyTag;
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
  void skip() { has_finished_ = true; }  // It has no peer.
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
  bool has_succeeded() const;
  bool has_failed() const;
  bool is_deferred() const {  // Its result then comes from Python.
    return count_ > 0 && operations_[0]->done() &&
           operations_[0]->failure().outcome == Outcome::deferred;
  }
  bool finish_soon() const;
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
  std::vector<Operand> ports;  // Of a neighbourhood collective: those received, then those sent.
  nb::object pickler;
  nb::object made;    // An array that the call has made for its result.
  nb::object target;  // The array behind `out`, if the result must be converted on its way there.
  i64 out_length = 0, bytes = 0;
  const bool is_async;
  bool may_defer = false;  // Set before `begin`; see network/span.hpp.
  Match match;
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
void fold_by_function(Invocation& invocation, const std::shared_ptr<Team>& team, const Call& call,
                      const Array& out, nb::handle function);

// Each family's `deliver`.
nb::object deliver_arrays(Invocation& invocation, nb::handle arrival);
nb::object deliver_objects(Invocation& invocation, nb::handle arrival);
nb::object deliver_message(Invocation& invocation, nb::handle arrival);
nb::object deliver_from_neighbors(Invocation& invocation, nb::handle arrival);

// Of a neighbourhood collective, for its plan's Python side.
nb::tuple neighbor_operands(const Invocation& invocation, const std::vector<Array>& sends,
                            const std::vector<NeighborExchange::Received>& receives);

nb::object make_request(Shared<Invocation> invocation, nb::object transfer);
// Of a rankmesh.Request: its result if it is done soon, and otherwise null.
nb::object wait_briefly(nb::handle request);

}  // namespace rankmesh
