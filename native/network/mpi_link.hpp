// A link on whichever MPI mpi4py has loaded. Only non-blocking calls are made.
//
// rankmesh is not built against MPI, so Python hands over the functions and the constants. A handle
// is an int in MPICH and a pointer in Open MPI, and either travels as a word.
#pragma once

#include "network/link.hpp"

namespace rankmesh {

struct MpiApi {
  using Handle = std::uintptr_t;

  int (*isend)(const void*, int, Handle, int, int, Handle, Handle*);
  int (*improbe)(int, int, Handle, int*, Handle*, void*);
  int (*imrecv)(void*, int, Handle, Handle*, Handle*);
  int (*test)(Handle*, int*, void*);
  int (*get_count)(const void*, Handle, int*);
  Handle comm, byte;
  int any_source;
  int source_index;  // Among the ints of an MPI_Status.
  std::vector<int>
      loss_codes;  // The errors by which a fault-tolerant MPI says that a peer is lost.
};

class MpiLink final : public Link {
 public:
  MpiLink(int rank, int size, MpiApi api) : Link(rank, size, true), api_(std::move(api)) {}

  bool is_busy() override { return under_way_.load(std::memory_order_relaxed) || has_windows; }
  void close() override;

 private:
  struct Request {
    MpiApi::Handle handle = 0;
    Packet packet;
    int peer = 0;
    bool has_ended = false, is_lost = false;
  };

  void transmit(int slot, Packet packet) override;
  Packet receive() override;
  bool succeeds(int code, const char* function);
  bool succeeds(int code, const char* function, Request& request);
  bool test(Request& request);
  bool begin_receive();
  Packet take_received();

  const MpiApi api_;
  std::deque<Request> sends_, receives_;
  std::vector<bool> has_gap_ = std::vector<bool>(size);  // By sender: one of its packets is lost.
  // By peer. Open MPI 5.0 may crash in a send to one that it has already failed to reach.
  std::vector<bool> is_unreachable_ = std::vector<bool>(size);
  std::optional<MpiApi::Handle> probed_;  // A message for which there was no memory.
  alignas(8) int probe_status_[16], status_[16];
  std::atomic<bool> under_way_ = false;
  bool is_closed_ = false;
};

}  // namespace rankmesh
