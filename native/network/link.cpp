#include "network/link.hpp"

#include <span>
#include <utility>

#include "job/process.hpp"
#include "network/span.hpp"

namespace rankmesh {
namespace {

// malloc gives large blocks back to the system, and each page would be faulted in again.
struct Spares {
  i64 bytes;
  std::span<std::atomic<char*>> blocks;
};
std::atomic<char*> medium_blocks[64], large_blocks[8];

Spares spares_for(i64 bytes) {
  if (bytes < 48 * kKiB) return {bytes, {}};
  return bytes <= 68 * kKiB ? Spares{68 * kKiB, medium_blocks}
                            : Spares{Packet::kMostBytes, large_blocks};
}

constexpr i64 kBusyNap = 500 * kMicrosecond;
// A thread that still naps needs no waking, which would cost the next send a system call.
constexpr i64 kAttentiveTime = 5 * kMillisecond;

struct Credit {
  i64 bytes, is_full;
};

}  // namespace

Packet::Packet(i64 bytes) : bytes_(bytes) {
  const Spares spares = spares_for(bytes);
  for (std::atomic<char*>& spare : spares.blocks) {
    if (spare.load(std::memory_order_relaxed)) block_.reset(spare.exchange(nullptr));
    if (block_) return;
  }
  if (!(block_ = allocate_block(spares.bytes))) throw std::bad_alloc();
}

Packet::~Packet() {
  for (std::atomic<char*>& spare : spares_for(bytes_).blocks) {
    if (!block_) return;
    if (!spare.load(std::memory_order_relaxed)) block_.reset(spare.exchange(block_.release()));
  }
}

Link::Link(int rank, int size, bool is_polled)
    : rank(rank),
      size(size),
      is_polled(is_polled),
      window(std::clamp(128 * kMiB / size, 512 * kKiB, 4 * kMiB)),
      peers_(size),
      open_peers_(size - 1) {}

void Link::send(int slot, FrameType type, Packet packet, i64 body_bytes) {
  std::memset(packet.data(), 0, sizeof(FrameHead));
  new (packet.data()) FrameHead{rank, type, false, body_bytes};
  std::lock_guard lock(lock_);
  if ((is_finished_ && type != FrameType::last) || peers_[slot].is_lost) return;
  if (type < FrameType::control) ++peers_[slot].frames_sent;
  transmit(slot, std::move(packet));
}

void Link::post(int slot, FrameType type, std::string_view body) {
  Packet packet = Packet::for_body(body.size());
  body.copy(packet.body(), body.size());
  send(slot, type, std::move(packet), body.size());
}

void Link::finish(int copies) {
  {
    std::lock_guard lock(lock_);
    is_finished_ = true;
  }
  for (int slot = 0; slot < size; ++slot) {
    for (int copy = 0; slot != rank && copy < copies; ++copy) post(slot, FrameType::last, {});
  }
}

// If handling a frame throws, it stays the current one.
std::optional<Link::Incoming> Link::peek(bool& has_moved) {
  while (true) {
    if (!current_) {
      if (has_moved) return std::nullopt;
      std::lock_guard lock(lock_);
      if (!(current_ = receive())) return std::nullopt;
    }
    const auto [sender, type, has_next, bytes] = head();
    const std::string_view body(current_.body() + offset_, bytes);
    if (type < FrameType::credit) return Incoming{sender, {type, body.data(), bytes}};
    if (type == FrameType::credit) {
      const auto credit = read_as<Credit>(body.data());
      peers_[sender].debt -= credit.bytes;
      peers_[sender].is_full = credit.is_full;
    } else if (type == FrameType::rows) {
      take_rows(body);
    } else if (type == FrameType::control) {
      tell({sender, std::string(body)});
    } else {
      note_finished(sender);
    }
    has_moved |= type < FrameType::control;
    skip();
  }
}

void Link::pop(bool is_full) {
  const FrameHead taken = head();
  skip();
  repay(taken.sender, cost_of(taken.bytes), is_full);
}

void Link::skip() {
  const auto [sender, type, has_next, bytes] = head();
  if (type < FrameType::control) ++peers_[sender].frames_received;
  frames_taken_.store(frames_taken_ + 1, std::memory_order_relaxed);
  offset_ += sizeof(FrameHead) + round_up(bytes, 8);
  if (offset_ < current_.bytes()) return;
  const Packet used = std::move(current_);
  offset_ = 0;
}

void Link::repay(int slot, i64 bytes, bool is_full) {
  Peer& peer = peers_[slot];
  peer.owed += bytes;
  if (peer.owed < window / 4 && peer.knows_full == is_full) return;
  const Credit credit{peer.owed, is_full};
  post(slot, FrameType::credit, {reinterpret_cast<const char*>(&credit), sizeof credit});
  peer.owed = 0;
  peer.knows_full = is_full;
}

void Link::take_rows(std::string_view body) {
  std::lock_guard lock(spans_lock_);
  Spanned& spanned = spans_[read_as<u64>(body.data())];
  spanned.span ? spanned.span->deposit(body) : void(spanned.early_rows.emplace_back(body));
}

void Link::add(const std::shared_ptr<Span>& span) {
  std::lock_guard lock(spans_lock_);
  Spanned& spanned = spans_[span->key];
  spanned.span = span;
  for (const std::string& body : std::exchange(spanned.early_rows, {})) span->deposit(body);
}

void Link::forget(u64 key) {
  std::lock_guard lock(spans_lock_);
  spans_.erase(key);
}

void Link::tell(News news) {
  {
    std::lock_guard lock(news_lock_);
    news_.push_back(std::move(news));
  }
  wake();
}

void Link::wake() {
  if (is_woken_.exchange(true)) return;
  ++gate_;
  sys::futex_wake(gate_);
}

void Link::note_busy() {
  if (!is_parked_ || !is_parked_.exchange(false)) return;
  ++gate_;
  sys::futex_wake(gate_);
}

bool Link::poll(Process& process) try {
  const i64 before = frames_taken_;
  return !process.poll_link().contended && frames_taken_ != before;
} catch (const std::exception&) {
  return false;  // Out of memory. The frame stays, and a call that needs it meets the same error.
}

std::deque<Link::News> Link::serve(Process& process, i64 timeout_ns) {
  for (const i64 deadline = sys::now() + timeout_ns;;) {
    const u32 gate = gate_;
    // One probe may only make MPI notice a packet, which the next then finds.
    const bool has_taken = !process.streams().has_visitors() && (poll(process) || poll(process));
    const i64 now = sys::now();
    if (is_woken_.exchange(false) || now >= deadline) break;
    if (has_taken) {
      attentive_until_ = now + kAttentiveTime;
      continue;
    }
    is_parked_ = now >= attentive_until_;
    if (is_busy()) {
      attentive_until_ = now + kAttentiveTime;
      is_parked_ = false;
    }
    const bool has_parked = is_parked_;
    sys::futex_wait(gate_, gate, has_parked ? deadline - now : std::min(deadline - now, kBusyNap));
    if (has_parked && !is_parked_.exchange(false)) attentive_until_ = sys::now() + kAttentiveTime;
  }
  std::lock_guard lock(news_lock_);
  return std::exchange(news_, {});
}

char* RemoteWriter::reserve(i64 bytes) {
  if (!takes(1, bytes, bytes)) return nullptr;
  packet_ = Packet::for_body(bytes);
  return packet_.body();
}

void RemoteWriter::commit(FrameType type, i64 bytes) {
  peer_.debt += Link::cost_of(bytes);
  link_.send(slot_, type, std::move(packet_), bytes);
}

}  // namespace rankmesh
