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
  // Opens the span of a traced call. Gives the team on which to start operations, or null if the
  // call is left to Python. `operands` gives what the plan's Python side takes, if that is needed.
  template <class Operands>
  const std::shared_ptr<Team>* begin(Operands operands) {
    if (plan->is_traced || !plan->native_team()) begin_in_python(operands());
    return plan->native_team();
  }
  void start(std::unique_ptr<Operation> operation);
  // False if the collective has finished on the spot. Otherwise it takes over `result`'s block.
  bool start(const std::shared_ptr<Team>& team, Call& call, const Array& result, Block& block);
  void outlive_call();
  // For an error that is being handled, before the call has started. A collective takes its turn
  // all the same, so that the peers hear why. It raises the error again, unless the method
  // declines.
  nb::object refuse(const Arguments& arguments);
  // Waits and gives the result, or gives the request.
  nb::object finish();

  // The rest is for `finish` and for requests.
  std::span<Operation* const> operations() const { return {operations_, size_t(count_)}; }
  bool has_succeeded() const;
  bool finish_soon() const;
  nb::object make_transfer();
  // It may be called again after an interruption. `arrival` is null for native operations.
  nb::object deliver(nb::handle arrival);
  void end_span(nb::handle error);

  // The caller's kind of array, of a result that lies in `block` or in `target`'s holder.
  nb::object fresh_result(Operand& target, const Array& form, Block& block) const;
  // The same for what an engine that is written in Python has made.
  nb::object fresh_result(Operand& target, nb::handle arrival) const;
  // Bytes that can be sliced.
  nb::object pickled_result(nb::handle arrival);
  std::vector<i64> counts(nb::handle arrival) const;

  std::shared_ptr<const Plan> plan;
  Operand x, out;
  std::vector<Operand> slots;  // Of a neighbourhood collective: those received, then those sent.
  nb::object pickler;
  nb::object made;    // An array that the call has made for its result.
  nb::object target;  // The array behind `out`, if the result must be converted on its way there.
  i64 out_length = 0, bytes = 0;
  bool is_async = false;
  Match match;

 private:
  void add(OperationHandle handle);
  void begin_in_python(nb::tuple operands);
  nb::object wait_and_deliver();
  nb::object as_flavor(nb::object array, int ndim, int flavor) const;

  nb::object python_operands_, span_;
  // Last, so that an unfinished operation is stopped before its arrays go.
  int count_ = 0;
  Operation* operations_[2] = {};
  nb::object shared_;  // The list that has taken over the handles, for Python.
  std::optional<OperationHandle> handles_[2];
};

// Each family's `deliver`.
nb::object deliver_arrays(Invocation& invocation, nb::handle arrival);
nb::object deliver_objects(Invocation& invocation, nb::handle arrival);
nb::object deliver_message(Invocation& invocation, nb::handle arrival);
nb::object deliver_from_neighbors(Invocation& invocation, nb::handle arrival);

nb::object make_request(Invocation invocation, nb::object transfer);
nb::object finished_request(nb::object value);

}  // namespace rankmesh
