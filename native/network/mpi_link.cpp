#include "network/mpi_link.hpp"

#include <algorithm>

namespace rankmesh {
namespace {

constexpr int kFrameTag = 0;

}  // namespace

// After an error a frame is missing, so nothing later can be trusted.
bool MpiLink::succeeds(int code, const char* function) {
  if (code == 0 || std::ranges::count(api_.loss_codes, code)) return code == 0;
  is_closed_ = true;
  tell({kLibrary, std::string(function) + " gave error " + std::to_string(code)});
  return false;
}

bool MpiLink::succeeds(int code, const char* function, Request& request) {
  if (succeeds(code, function)) return true;
  if (!is_closed_) is_unreachable_[request.peer] = request.has_ended = request.is_lost = true;
  return false;
}

bool MpiLink::test(Request& request) {
  int flag = 0;
  if (!request.has_ended &&
      succeeds(api_.test(&request.handle, &flag, status_), "MPI_Test", request)) {
    request.has_ended = flag;
  }
  return request.has_ended;
}

void MpiLink::transmit(int slot, Packet packet) {
  if (is_closed_ || is_unreachable_[slot]) return;
  Request& request = sends_.emplace_back(0, std::move(packet), slot);
  const int code = api_.isend(request.packet.data(), int(request.packet.bytes()), api_.byte, slot,
                              kFrameTag, api_.comm, &request.handle);
  succeeds(code, "MPI_Isend", request);
  if (!is_closed_ && test(request)) return sends_.pop_back();
  under_way_ = true;
  note_busy();
}

// A receive from any source is not posted ahead, since MPICH 5.0 on UCX loses messages that way.
bool MpiLink::begin_receive() {
  if (!probed_) {
    int flag = 0;
    MpiApi::Handle message = 0;
    const int code =
        api_.improbe(api_.any_source, kFrameTag, api_.comm, &flag, &message, probe_status_);
    if (!succeeds(code, "MPI_Improbe") || !flag) return false;
    probed_ = message;
  }
  int bytes = 0;
  api_.get_count(probe_status_, api_.byte, &bytes);
  Request& request = receives_.emplace_back(0, Packet(bytes), probe_status_[api_.source_index]);
  MpiApi::Handle message = *probed_;
  probed_.reset();
  return succeeds(api_.imrecv(request.packet.data(), bytes, api_.byte, &message, &request.handle),
                  "MPI_Imrecv", request);
}

// The oldest of any one sender, so that a suspended rank holds up no other.
Packet MpiLink::take_received() {
  for (auto each = receives_.begin(); each != receives_.end(); ++each) {
    if (std::ranges::find(receives_.begin(), each, each->peer, &Request::peer) != each) continue;
    if (!test(*each)) continue;
    if (each->is_lost) has_gap_[each->peer] = true;
    Packet packet = has_gap_[each->peer] ? Packet() : std::move(each->packet);
    receives_.erase(each);
    return packet;
  }
  return {};
}

Packet MpiLink::receive() {
  if (is_closed_) return {};
  while (!sends_.empty() && test(sends_.front())) sends_.pop_front();
  if (sends_.size() > 1) {  // The others may have ended.
    sends_.push_back(std::move(sends_.front()));
    sends_.pop_front();
  }
  Packet packet = take_received();
  if (!packet && begin_receive()) {
    // A large packet comes only when it is asked for, so those behind it are asked for too.
    while (!test(receives_.back()) && !is_closed_ && begin_receive()) continue;
    packet = take_received();
  }
  under_way_.store(!is_closed_ && !(sends_.empty() && receives_.empty()),
                   std::memory_order_relaxed);
  return packet;
}

void MpiLink::close() {
  std::lock_guard lock(lock_);
  is_closed_ = true;
  under_way_ = false;
  // The library may still be using their memory.
  if (!sends_.empty()) new std::deque<Request>(std::move(sends_));
  if (!receives_.empty()) new std::deque<Request>(std::move(receives_));
  sends_.clear();
  receives_.clear();
}

}  // namespace rankmesh
