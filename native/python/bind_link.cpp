#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <thread>

#include "network/mpi_link.hpp"
#include "python/callbacks.hpp"
#include "python/handles.hpp"
#include "python/interpreter.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

// A link on a torch process group, which can be called only with the GIL. Packets wait in a queue
// until their thread has it, or else for a thread that does nothing but send.
class TorchLink final : public Link {
 public:
  // `send` is the group's. Each Work is added to `works[peer]`, for Python to wait for.
  TorchLink(int rank, int size, nb::object from_numpy, nb::object send, nb::list works)
      : Link(rank, size, false),
        from_numpy_(std::move(from_numpy)),
        send_(std::move(send)),
        works_(std::move(works)) {}

  // It runs no Python code, and so no signal's handler.
  void flush() override {
    if (!has_outgoing_ || is_flushing_.exchange(true)) return;
    try {
      while (std::optional<Outgoing> next = take_outgoing()) send_now(std::move(*next));
    } catch (const std::exception& error) {
      tell({kLibrary, error.what()});
    }
    is_flushing_ = false;
    if (has_outgoing_) call_sender();  // A thread without the GIL has just added one.
  }

  void send_until_closed() {
    while (true) {
      const u32 calls = sender_calls_;
      flush();
      if (is_closed_) return;
      const ReleasedGil released;
      sys::futex_wait(sender_calls_, calls, 3'600'000 * kMillisecond);
    }
  }

  // Whether the packet has the sender's last frame.
  bool put(Process& process, const char* data) {
    const ReleasedGil released;
    i64 bytes = 0;
    for (bool has_next = true; has_next;) {
      const auto head = read_as<FrameHead>(data + bytes);
      bytes += sizeof head + round_up(head.bytes, 8);
      has_next = head.has_next;
    }
    while (!try_to_queue(data, bytes)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    while (has_arrivals() && poll(process)) continue;
    process.slot().wake();
    return read_as<FrameHead>(data).type == FrameType::last;
  }

  bool is_busy() override { return has_outgoing_ || is_flushing_; }
  bool has_arrivals() override {
    std::lock_guard lock(lock_);
    return !incoming_.empty();
  }

  void close() override {
    {
      std::lock_guard lock(lock_);
      is_closed_ = true;
      outgoing_.clear();
    }
    call_sender();
    from_numpy_ = send_ = works_ = nb::object();
  }

 private:
  static constexpr i64 kMostJoinedBytes = 512 * kKiB;
  struct Outgoing {
    int slot;
    Packet packet;
  };

  bool try_to_queue(const char* data, i64 bytes) try {
    Packet packet(bytes);
    copy_bytes(packet.data(), data, bytes);
    std::lock_guard lock(lock_);
    incoming_.push_back(std::move(packet));
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }

  void transmit(int slot, Packet packet) override {
    if (is_closed_) return;
    outgoing_.push_back({slot, std::move(packet)});
    has_outgoing_ = true;
    if (!PyGILState_Check()) call_sender();
  }

  Packet receive() override {
    if (has_outgoing_ && !is_flushing_) call_sender();
    if (incoming_.empty()) return {};
    Packet packet = std::move(incoming_.front());
    incoming_.pop_front();
    return packet;
  }

  void call_sender() {
    ++sender_calls_;
    sys::futex_wake(sender_calls_);
  }

  // Each send costs Gloo a round trip, so those that wait for one peer are joined.
  std::optional<Outgoing> take_outgoing() {
    std::lock_guard lock(lock_);
    if (!(has_outgoing_ = !outgoing_.empty())) return std::nullopt;
    const int slot = outgoing_.front().slot;
    const auto is_last = [](const Outgoing& each) {
      return read_as<FrameHead>(each.packet.data()).type == FrameType::last;
    };
    i64 bytes = outgoing_.front().packet.bytes();
    auto end = outgoing_.begin() + 1;
    for (; end != outgoing_.end() && end->slot == slot && !is_last(*end) &&
           bytes + end->packet.bytes() <= kMostJoinedBytes;
         ++end) {
      bytes += end->packet.bytes();
    }
    const bool is_alone = end == outgoing_.begin() + 1;
    Packet joined = is_alone ? std::move(outgoing_.front().packet) : Packet(bytes);
    char* to = joined.data();
    for (auto each = outgoing_.begin(); !is_alone && each != end; ++each) {
      copy_bytes(to, each->packet.data(), each->packet.bytes());
      reinterpret_cast<FrameHead*>(to)->has_next = each + 1 != end;
      to += each->packet.bytes();
    }
    outgoing_.erase(outgoing_.begin(), end);
    return Outgoing{slot, std::move(joined)};
  }

  void send_now(Outgoing outgoing) {
    const nb::object from_numpy = from_numpy_, send = send_, works = works_;
    auto* const packet = new Packet(std::move(outgoing.packet));
    const nb::capsule owner(packet, [](void* each) noexcept { delete static_cast<Packet*>(each); });
    nb::list tensors;
    tensors.append(call_python(from_numpy, wrap_bytes(packet->data(), packet->bytes(), owner)));
    try {
      nb::borrow<nb::list>(works[outgoing.slot])
          .append(call_python(send, tensors, outgoing.slot, 0));
    } catch (const nb::python_error& error) {  // The peer is lost, as its listener will say.
      if (!error.matches(PyExc_RuntimeError)) throw;
    }
  }

  nb::object from_numpy_, send_, works_;
  std::deque<Outgoing> outgoing_;
  std::deque<Packet> incoming_;
  std::atomic<bool> has_outgoing_ = false, is_flushing_ = false, is_closed_ = false;
  std::atomic<u32> sender_calls_ = 0;
};

std::shared_ptr<Link> make_mpi_link(int rank, int size, std::array<std::uintptr_t, 5> functions,
                                    MpiApi::Handle comm, MpiApi::Handle byte, int any_source,
                                    int source_index, std::vector<int> loss_codes) {
  const auto [isend, improbe, imrecv, test, get_count] = functions;
  const MpiApi api{reinterpret_cast<decltype(api.isend)>(isend),
                   reinterpret_cast<decltype(api.improbe)>(improbe),
                   reinterpret_cast<decltype(api.imrecv)>(imrecv),
                   reinterpret_cast<decltype(api.test)>(test),
                   reinterpret_cast<decltype(api.get_count)>(get_count),
                   comm,
                   byte,
                   any_source,
                   source_index,
                   std::move(loss_codes)};
  sys::Mutex::lock_without_gil = [](sys::Mutex& mutex) {
    std::optional<ReleasedGil> released;
    if (PyGILState_Check()) released.emplace();
    mutex.lock_however_long();
  };
  return std::make_shared<MpiLink>(rank, size, api);
}

nb::list serve(Link& self, Process& process, double seconds) {
  std::deque<Link::News> all;
  {
    const ReleasedGil released;
    all = self.serve(process, i64(seconds * 1e9));
  }
  nb::list listed;
  for (const auto& [sender, text] : all) {
    listed.append(nb::make_tuple(sender, nb::bytes(text.data(), text.size())));
  }
  return listed;
}

// Of the peers that there has been traffic with.
nb::dict count_frames(Link& self) {
  nb::dict counts;
  for (int slot = 0; slot < self.size; ++slot) {
    const i64 sent = self.peer(slot).frames_sent, received = self.peer(slot).frames_received;
    if (sent || received) counts[nb::int_(slot)] = nb::make_tuple(sent, received);
  }
  return counts;
}

TorchLink& as_torch_link(Link& link) { return dynamic_cast<TorchLink&>(link); }

void bind_span(nb::module_& module) {
  nb::class_<Span> span(module, "Span");
  span.def_ro("blocking_calls", &Span::blocking_calls)
      .def_prop_ro("is_closed", &Span::is_closed)
      .def_prop_ro("broken", &Span::broken)
      .def_prop_ro("issued", &Span::issued)
      .def("break_with", &Span::break_with)
      .def("note_departure", &Span::note_departure, nb::arg(), nb::arg().none());
  span.attr("MOST_MEMBERS") = Span::kMostMembers;
  span.attr("MOST_HOSTS") = Span::kMostHosts;
}

}  // namespace

void bind_link(nb::module_& module) {
  bind_span(module);
  nb::class_<Link> link(module, "Link");
  link.def_static("on_mpi", &make_mpi_link)
      .def_static(
          "on_torch",
          [](int rank, int size, nb::object from_numpy, nb::object send, nb::list works) {
            return std::shared_ptr<Link>(new TorchLink(rank, size, from_numpy, send, works));
          })
      .def("post",
           [](Link& self, int slot, nb::bytes text) {
             if (slot < 0 || slot >= self.size || i64(text.size()) > Packet::kMostBody) {
               throw nb::value_error("no such rank, or too long a frame");
             }
             self.post(slot, FrameType::control, {text.c_str(), text.size()});
             self.flush();
           })
      .def("serve", &serve)
      .def("wake", &Link::wake)
      .def("count_frames", &count_frames)
      .def("forget",
           [](Link& self, Process& process, u64 key) {
             self.forget(key | Span::kKeyBit);
             process.mailbox().request_sweep(key | Span::kKeyBit);
           })
      .def("finish", [](Link& self, int copies) { self.finish(copies), self.flush(); })
      .def_prop_ro("is_busy", &Link::is_busy)
      .def("note_windows",
           [](Link& self, bool has_any) { self.has_windows = has_any, self.wake(); })
      .def("note_lost", &Link::note_lost)
      .def_prop_ro("open_peers", &Link::open_peers)
      .def("close", &Link::close)
      .def("send_until_closed", [](Link& self) { as_torch_link(self).send_until_closed(); })
      .def("put", [](Link& self, Process& process, std::uintptr_t address) {
        return as_torch_link(self).put(process, reinterpret_cast<const char*>(address));
      });
  link.attr("MOST_PACKET_BYTES") = Packet::kMostBytes;
  link.attr("OWN_SPAN") = Link::kOwnSpan;
  link.attr("LIBRARY") = Link::kLibrary;
}

}  // namespace rankmesh
