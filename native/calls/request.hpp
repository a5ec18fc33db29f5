// The state of a rankmesh.Request. It changes only here, where no signal handler can come between.
//
// A request whose operations are native has no Python transfer until something needs one: a long
// wait, a failure, a cancellation, or being dropped unfinished.
#pragma once

#include "calls/invocation.hpp"

namespace rankmesh {

class RequestState {
 public:
  RequestState() = default;
  // For a call that Python has started itself. `finish` makes the result from the transfer's.
  RequestState(nb::object transfer, nb::object finish, nb::object end_span)
      : transfer_(std::move(transfer)), finish_(std::move(finish)), end_span_(std::move(end_span)) {
    callback<"keep_transfer">(transfer_);
  }
  RequestState(const RequestState&) = delete;
  ~RequestState() { unlist(); }

  void begin(Shared<Invocation> invocation, nb::object transfer);
  void end_with(nb::object value, nb::object error = {});

  // Whether it is done, after a wait that is short enough to need none of Python's services.
  bool finish_soon();
  Poll
  poll();  // Advances everything once. `unknown` if only the transfer can tell whether it is done.
  nb::object transfer();  // None once it has ended, or if it was done at once.
  void settle();          // Its transfer, or all of its operations, must be done.
  // Settles it, unless that only unpickles, which may raise.
  void fill_out() {
    if (!invocation_ || invocation_->plan->family != Family::objects) settle();
  }
  bool has_failed();
  nb::object result();
  nb::object status() const { return match_.status(); }
  void set_match(Match match) { match_ = std::move(match); }
  bool is_unfinished() const {
    return transfer_.is_valid() || (invocation_ && !has_ended_ && !has_succeeded());
  }

  static int first_done(nb::list requests, bool may_wait);
  static nb::list with_no_transfer();
  static inline void (*make_all_requests)() = nullptr;  // Of a front end that makes them late.
  static int traverse(PyObject* self, visitproc visit, void* arg);
  static int clear(PyObject* self);

 private:
  bool is_native() const { return invocation_ && !transfer_.is_valid() && !is_inherited(); }
  bool is_inherited() const { return fork_depth_ != sys::fork_depth; }
  bool has_succeeded() const { return is_native() && invocation_->has_succeeded(); }
  void end_with_outcome();
  void unlist();

  // Shared with the threads that wait for it, since another may end the request meanwhile.
  Shared<Invocation> invocation_;
  nb::object transfer_, finish_, end_span_, value_, error_;
  Match match_;
  bool has_ended_ = false;
  int fork_depth_ = sys::fork_depth;
  unsigned long settler_ = 0;  // The thread that is making the result.

  // Those with operations and no transfer, which the process must see through before it ends.
  static inline RequestState* first_ = nullptr;
  RequestState *next_ = nullptr, **link_ = nullptr;
};

nb::object new_core_request();  // `begin` comes next.
nb::object received_request(nb::object value, Match match);

}  // namespace rankmesh
