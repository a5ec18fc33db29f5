// One process's connection to the "remote" ranks of its world, through MPI or Gloo.
//
// A subclass only moves packets, in order for each pair of ranks. A packet holds one frame or more,
// in memory of its own. So the library never touches the program's arrays, and any call can be
// given up. Besides the frames of messages there are:
//
// - `credit`: the reader has taken so many bytes, which the writer may send anew.
// - `rows`: a step of a small collective; see span.hpp.
// - `control`: a note from Python to Python, which waits here as "news" for the progress thread.
// - `last`: no frame follows.
#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "arrays/array.hpp"
#include "messages/frame.hpp"
#include "platform/mutex.hpp"

namespace rankmesh {

class Process;
class Span;

struct FrameHead {
  i32 sender;
  FrameType type;
  bool has_next;  // In its packet, for a library that does not say how long that is.
  i64 bytes;      // Of the body, which is padded to whole words.
};

class Packet {
 public:
  static constexpr i64 kMostBytes = kMiB + 64 * kKiB;  // A part, and a row's header.
  static constexpr i64 kMostBody = kMostBytes - sizeof(FrameHead);

  Packet() = default;
  explicit Packet(i64 bytes);
  Packet(Packet&&) = default;
  Packet& operator=(Packet&& other) noexcept {
    std::swap(block_, other.block_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Packet();
  static Packet for_body(i64 bytes) { return Packet(sizeof(FrameHead) + round_up(bytes, 8)); }

  explicit operator bool() const { return bool(block_); }
  char* data() const { return block_.get(); }
  char* body() const { return data() + sizeof(FrameHead); }
  i64 bytes() const { return bytes_; }

 private:
  Block block_;
  i64 bytes_ = 0;
};

class Link {
 public:
  static constexpr int kOwnSpan = -1;  // The sender of news that names a Span that has changed.
  static constexpr int kLibrary = -2;  // That of an error's text.
  struct News {
    int sender;
    std::string text;
  };
  // Deadlocks are found only if no frame is on its way. These counts leave out `control` frames.
  struct Peer {
    std::atomic<i64> frames_sent, frames_received;
    std::atomic<bool> has_finished, is_lost;
    // The rest is under the mailbox's lock.
    i64 debt, owed;            // The credit that this rank has used, and that the peer has.
    bool is_full, knows_full;  // The peer's mailbox, and what the peer was told of this rank's.
  };

  Link(int rank, int size, bool is_polled);
  virtual ~Link() = default;

  const int rank, size;
  const bool is_polled;  // Nothing arrives unless a thread asks, so nobody may sleep for long.
  const i64 window;      // The credit of each writer.
  static i64 cost_of(i64 body_bytes) { return body_bytes + 256; }
  // Of long data in one packet. MPI sends up to 64 KiB unasked, and the go-ahead for more would
  // queue behind the peer's own data. Each of Gloo's packets passes through several threads.
  i64 part_bytes() const { return is_polled ? 60 * kKiB : kMiB; }
  Peer& peer(int slot) { return peers_[slot]; }

  void send(int slot, FrameType type, Packet packet, i64 body_bytes);
  void post(int slot, FrameType type, std::string_view body);
  virtual bool is_busy() { return false; }  // Whether packets need polling to get further.
  // MPI serves other ranks' accesses to a window only while it is polled, and tells of none.
  std::atomic<bool> has_windows = false;
  // For a thread with the GIL. A library that needs that has only queued what was sent so far.
  virtual void flush() {}

  // These are called under the mailbox's lock. `peek` gives only frames of messages. It handles
  // the others itself, and stops after a packet of those that has moved something.
  struct Incoming {
    int sender;
    Frame frame;
  };
  std::optional<Incoming> peek(bool& has_moved);
  void pop(bool is_full);
  bool is_within_packet() const { return bool(current_); }
  virtual bool has_arrivals() { return false; }  // That may be older than news of a lost peer.

  void add(const std::shared_ptr<Span>& span);
  void forget(u64 key);

  void tell(News news);
  void wake();  // Ends a `serve`. A finalizer may call it.
  // Keeps packets moving while the program computes, until there is news or the time is up.
  std::deque<News> serve(Process& process, i64 timeout_ns);

  void finish(int copies);  // Sends everyone so many `last` frames.
  // No frame is to be expected from it, since it has sent its last, or is lost.
  void note_finished(int slot) { open_peers_ -= !peers_[slot].has_finished.exchange(true); }
  void note_lost(int slot) { peers_[slot].is_lost = true, note_finished(slot); }
  int open_peers() const { return open_peers_; }
  virtual void close() = 0;  // The library is never called again.

 protected:
  // Any thread may call these, with `lock_` held.
  virtual void transmit(int slot, Packet packet) = 0;
  virtual Packet receive() = 0;  // Empty if none has come.
  void note_busy();
  bool poll(Process& process);  // For the link's own threads. Whether it has taken a frame.

  sys::Mutex lock_;

 private:
  struct Spanned {
    std::shared_ptr<Span> span;
    std::vector<std::string> early_rows;  // Until this process has made the communicator.
  };
  FrameHead head() const { return read_as<FrameHead>(current_.data() + offset_); }
  void skip();
  void take_rows(std::string_view body);
  void repay(int slot, i64 bytes, bool is_full);

  std::vector<Peer> peers_;
  bool is_finished_ = false;
  std::atomic<int> open_peers_;
  Packet current_;
  i64 offset_ = 0;
  std::atomic<i64> frames_taken_ = 0;

  std::mutex spans_lock_;
  std::unordered_map<u64, Spanned> spans_;

  std::mutex news_lock_;
  std::deque<News> news_;
  std::atomic<u32> gate_ = 0;
  std::atomic<bool> is_woken_ = false, is_parked_ = false;
  i64 attentive_until_ = 0;
};

class RemoteWriter final : public FrameWriter {
 public:
  RemoteWriter(Link& link, int slot) : link_(link), peer_(link.peer(slot)), slot_(slot) {}

  i64 capacity() const override { return link_.window; }
  char* reserve(i64 bytes) override;
  void commit(FrameType type, i64 bytes) override;
  bool takes(i64 frames, i64 bytes, i64) override {
    return peer_.debt + bytes + frames * Link::cost_of(0) <= capacity();
  }
  bool is_reader_full() const override { return peer_.is_full; }
  i64 part_bytes(i64) const override { return link_.part_bytes(); }

 private:
  Link& link_;
  Link::Peer& peer_;
  const int slot_;
  Packet packet_;
};

}  // namespace rankmesh
