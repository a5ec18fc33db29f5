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
  void open(int seat) { route(seat); }  // After this, `notify` needs no new mapping.
  void notify(int seat, FrameType type, Notice notice);
  void on_accept(int seat, Notice notice);
  bool advance() { return !busy_.empty() && advance_busy_routes(); }
  void drop(Send& send, Failure failure);
  bool is_accepted(const Send& send);
  std::vector<Send*> pending() const;

 private:
  // Everything bound for one process.
  struct Route {
    Route(Segment& segment, int writer, int reader)
        : channel(segment, writer, reader), reader(segment.seat(reader)) {}

    ChannelWriter channel;
    Seat& reader;
    std::deque<std::pair<FrameType, Notice>> notices;
    LinkedList<Send> unannounced, flowing;
    std::map<u64, Send*> offered;
    bool busy = false;
  };

  enum class Announced { no_room, offered, sent };

  Route& route(int seat);
  void mark_busy(Route& route);
  Announced announce(Route& route, Send& send);
  i64 part_bytes(const Route& route, i64 payload) const;
  bool fits_now(Route& route, i64 head, i64 payload);
  bool pour(Route& route, Send& send);
  bool advance(Route& route);
  bool advance_busy_routes();

  Process& process_;
  std::vector<std::unique_ptr<Route>> routes_;  // By seat.
  std::vector<Route*> busy_;                    // Those with something to write.
  u64 offers_made_ = 0;
};

}  // namespace rankmesh
