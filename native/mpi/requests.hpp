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

// For an error that is being handled before a collective has started. The collective takes its turn
// all the same, so that the peers hear why. Then it raises the error again.
[[noreturn]] void refuse(nb::handle context);

// `start(invocation)` reads the arguments and starts the call, or gives false to decline.
template <class Start>
nb::object run_collective(nb::handle context, bool is_async, Start start) {
  const auto begin = [&](Invocation& invocation) {
    try {
      return start(invocation);
    } catch (const std::exception&) {
      refuse(context);
    }
  };
  if (is_async) {
    auto invocation = Shared<Invocation>::make(true);
    return begin(*invocation) ? start_request(std::move(invocation), kWrites) : nb::object();
  }
  Invocation invocation(false);
  if (!begin(invocation)) return {};
  if (!invocation.is_immediate() || !invocation.unpackers.empty()) invocation.finish();
  catch_up();
  return nb::none();
}

}  // namespace rankmesh::mpi
