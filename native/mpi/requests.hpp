// The adapter's requests, for as long as native code alone deals with them.
#pragma once

#include "calls/invocation.hpp"
#include "mpi/entry.hpp"

namespace rankmesh::mpi {

// What a request is for.
enum Traits : u8 {
  kWrites = 1,    // To the program's memory.
  kReceives = 2,  // Its status describes a message.
  kUnpacks = 4,
  kUnpickles = 8,
  kHasNoPeer = 16,
};

// The state of a request for an asynchronous invocation that has been started. `put_back` is the
// communicator's, for a receive of an object.
nb::object start_request(Shared<Invocation> invocation, u8 traits, nb::handle put_back = {});
nb::object request_for(nb::object core_request, u8 traits, nb::handle put_back);
nb::object finished_request(u8 traits = 0);
// Withdraws the receive of a request that the program will not get, since the error that is being
// handled ends its call. Then it raises that again.
[[noreturn]] void retract(nb::handle request);

// An MPI library writes a receive's buffer during any call, whatever has become of its request. So
// every call that can tell a rank that a message has come ends with this.
void catch_up(bool has_polled = false);

nb::object unpickle_message(nb::handle data);  // From an array, or from bytes.

// Runs `body(invocation)`, which gives false to decline, as a blocking or as an immediate call.
template <class Body>
nb::object run_collective(bool is_async, Body body) {
  if (is_async) {
    auto invocation = Shared<Invocation>::make(true);
    return body(*invocation) ? start_request(std::move(invocation), kWrites) : nb::object();
  }
  Invocation invocation(false);
  if (!body(invocation)) return {};
  catch_up();
  return nb::none();
}

}  // namespace rankmesh::mpi
