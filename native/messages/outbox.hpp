// The sending half of a mailbox.
#pragma once

#include <deque>
#include <map>

#include "messages/channel.hpp"
#include "messages/transfers.hpp"

namespace rankmesh {

class Process;

class Outbox {
 public:
  explicit Outbox(Process& process) : process_(process) {}

  void post(Send& send);
  void open(int slot) { destination(slot); }  // After this, `notify` needs no new mapping.
  void notify(int slot, FrameType type, Notice notice);
  void on_accept(int slot, Notice notice);
  void on_help(int slot, u64 id);
  bool advance() { return !busy_.empty() && advance_busy_destinations(); }
  // For a rank that waits: its next message is likely to resemble its last.
  void prepare_next() {
    if (latest_ && !latest_->channel.claim_ahead(latest_bytes_)) latest_ = nullptr;
  }
  void count_fetches();
  void drop(Send& send, Failure failure);
  bool is_accepted(const Send& send);
  std::vector<Send*> pending() const;

 private:
  // Everything bound for one process.
  struct Destination {
    Destination(Segment& segment, int writer, int reader)
        : channel(segment, writer, reader), reader(segment.slot(reader)), slot(reader) {}

    ChannelWriter channel;
    ProcessSlot& reader;
    const int slot;
    Send* helped = nullptr;  // The offered one whose receiver has asked for help.
    std::deque<std::pair<FrameType, Notice>> notices;
    LinkedList<Send> unannounced, flowing;
    std::map<u64, Send*> offered;
    u64 fetches = 0;  // The reader's count, as last seen.
    bool busy = false;
  };

  enum class Announced { no_room, offered, sent };

  Destination& destination(int slot);
  void mark_busy(Destination& destination);
  Announced announce(Destination& destination, Send& send);
  i64 part_bytes(const Destination& destination, i64 payload) const;
  bool fits_now(Destination& destination, i64 head, i64 payload);
  bool help(Destination& destination);
  bool pour(Destination& destination, Send& send);
  bool advance(Destination& destination);
  bool advance_busy_destinations();

  Process& process_;
  std::vector<std::unique_ptr<Destination>> destinations_;  // By slot.
  std::vector<Destination*> busy_;                          // Those with something to write.
  u64 offers_made_ = 0;
  Destination* latest_ = nullptr;
  i64 latest_bytes_ = 0;
};

}  // namespace rankmesh
