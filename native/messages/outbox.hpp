// The sending half of a mailbox.
#pragma once

#include <deque>
#include <map>

#include "arrays/view.hpp"
#include "messages/channel.hpp"
#include "messages/transfers.hpp"

namespace rankmesh {

class Process;

class Outbox {
 public:
  explicit Outbox(Process& process) : process_(process) {}

  void post(Send& send);
  bool send_short(const Team& team, const Envelope& envelope, const Array& x, i64 bytes,
                  const ChannelWriter*& channel);
  bool is_idle() const { return busy_.empty(); }
  void open(Route route) { destination(route); }  // After this, `notify` needs no new mapping.
  void notify(Route route, FrameType type, Notice notice);
  void on_accept(Route route, Notice notice);
  void on_help(Route route, u64 id);
  bool advance() { return !busy_.empty() && advance_busy_destinations(); }
  // For a rank that waits: its next message is likely to resemble its last.
  void prepare_next() {
    if (latest_ && !latest_->claim_ahead(latest_bytes_)) latest_ = nullptr;
  }
  void count_fetches();
  void disconnect(int slot);  // Of a process that has died.
  void drop(Send& send, Failure failure);
  bool is_accepted(const Send& send);
  std::vector<Send*> pending() const;

 private:
  // Everything bound for one process.
  struct Destination {
    std::unique_ptr<FrameWriter> writer;
    ChannelWriter* channel = nullptr;  // The same, unless the process is remote.
    int slot = 0;
    Send* helped = nullptr;  // The offered one whose receiver has asked for help.
    std::deque<std::pair<FrameType, Notice>> notices;
    LinkedList<Send> unannounced, flowing;
    std::map<u64, Send*> offered;
    u64 fetches = 0;  // The reader's count, as last seen.
    bool busy = false;
  };

  enum class Announced { no_room, offered, sent };

  Destination& destination(Route route);
  void copy_in(Destination& destination, const View& from, i64 offset, i64 bytes, char* to,
               bool from_memory);
  void mark_busy(Destination& destination);
  bool write_frame(Destination& destination, const Envelope& envelope, const Array& x, i64 payload,
                   const Offer* offer);
  bool may_be_eager(Destination& destination, const Array& x, i64 payload);
  Announced announce(Destination& destination, Send& send);
  i64 part_bytes(const Destination& destination, i64 payload) const;
  bool fits_now(Destination& destination, i64 head, i64 payload);
  bool help(Destination& destination);
  bool pour(Destination& destination, Send& send);
  bool advance(Destination& destination);
  bool advance_busy_destinations();

  Process& process_;
  std::vector<std::unique_ptr<Destination>> destinations_;  // By slot, near and then remote.
  std::vector<Destination*> busy_;                          // Those with something to write.
  std::vector<std::unique_ptr<FrameWriter>> discarded_;     // Plans may still point to them.
  u64 offers_made_ = 0;
  ChannelWriter* latest_ = nullptr;
  i64 latest_bytes_ = 0;
};

}  // namespace rankmesh
