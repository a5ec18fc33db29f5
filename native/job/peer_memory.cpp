#include "job/peer_memory.hpp"

namespace rankmesh {

void PeerMemory::announce(int own_slot) {
  ProcessSlot& own = segment_.slot(own_slot);
  own.token = token_ = u64(sys::now()) * kMaxSlots + own_slot;
  own.token_address = is_enabled_ ? reinterpret_cast<std::intptr_t>(&token_) : 0;
}

// In another namespace, a peer's process id means some other process. Only the peer has its token.
bool PeerMemory::is_reachable(int slot) {
  if (!is_enabled_) return false;
  std::lock_guard lock(lock_);
  const auto [known, is_new] = is_reachable_.try_emplace(slot);
  if (const ProcessSlot& peer = segment_.slot(slot); is_new && peer.token_address) {
    u64 token = 0;
    known->second =
        sys::read_process(peer.pid, peer.token_address, reinterpret_cast<char*>(&token), 8) &&
        token == peer.token;
  }
  return known->second;
}

// Once the peer is gone, its id may come to mean another process.
bool PeerMemory::read(int slot, i64 address, char* to, i64 bytes) {
  ProcessSlot& peer = segment_.slot(slot);
  return is_reachable(slot) && sys::read_process(peer.pid, address, to, bytes) &&
         !peer.check_gone();
}

bool PeerMemory::write(int slot, const sys::RemoteRange* to, const char* from, i64 bytes) {
  ProcessSlot& peer = segment_.slot(slot);
  return is_reachable(slot) && !peer.check_gone() && sys::write_process(peer.pid, to, from, bytes);
}

}  // namespace rankmesh
