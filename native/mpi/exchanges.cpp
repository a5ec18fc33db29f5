// The handler of the adapter's collectives that are lists of sends and receives: the "v" and "w"
// forms, and those along a topology. rankmesh/MPI/collectives/edges.py has the same patterns.
#include "mpi/buffers.hpp"
#include "mpi/comm.hpp"
#include "mpi/requests.hpp"

namespace rankmesh::mpi {
namespace {

enum class Pattern : u8 { gather, scatter, everyone, neighbors };

// Packed by `exchange_variants` in rankmesh/MPI/collectives/methods.py.
struct ExchangeVariant {
  explicit ExchangeVariant(int word)
      : purpose(u8(word)),
        is_async(word >> 8 & 1),
        pattern(Pattern(word >> 10 & 3)),
        sent(Blocks(word >> 12 & 3)),
        received(Blocks(word >> 14 & 3)) {}

  u8 purpose;
  bool is_async;
  Pattern pattern;
  Blocks sent, received;
};

// A buffer, its blocks, and the peers that they go to or come from.
struct Side {
  bool read(PyObject* spec, bool writable, Blocks how, int n) {
    return buffer.read_blocks(spec, writable, how, n, blocks);
  }

  Buffer buffer;
  Regions blocks;
  const std::vector<Port>* ports = nullptr;  // If not, block i is for the i-th rank from `first`.
  int first = 0, skipped = -1;
};

class Edges {
 public:
  Edges(const Arguments& arguments, const Comm& comm)
      : arguments_(arguments), comm_(comm), variant_(arguments.method.variant) {}

  bool read();
  bool run(Invocation& invocation);

 private:
  bool read_rooted(bool gathers);
  bool read_everyone();
  bool add(const Side& side, bool is_send, Invocation& invocation,
           std::vector<Exchange::End>& ends);

  const Arguments& arguments_;
  const Comm& comm_;
  const ExchangeVariant variant_;
  Side sends_, receives_;
  Form sent_form_ = Form::strided;
};

bool Edges::read_rooted(bool gathers) {
  i64 root;
  if (!read_plain_integer(arguments_.at(2), root) || root >= comm_->peers) return false;
  if (root < 0 && !(comm_->is_inter && (root == kRoot || root == kProcNull))) return false;
  Side &of_root = gathers ? receives_ : sends_, &own = gathers ? sends_ : receives_;
  PyObject* const own_spec = arguments_.at(!gathers);
  if (comm_->is_inter ? root == kRoot : root == comm_->rank) {
    const Blocks how = gathers ? variant_.received : variant_.sent;
    if (!of_root.read(arguments_.at(gathers), gathers, how, comm_->peers)) return false;
    of_root.first = comm_->first_peer;
    if (!comm_->is_inter && is_in_place(own_spec)) return of_root.skipped = int(root), true;
  }
  own.first = comm_->first_peer + int(root);
  return root < 0 || own.read(own_spec, !gathers, Blocks::repeated, 1);
}

bool Edges::read_everyone() {
  sends_.first = receives_.first = comm_->first_peer;
  if (!receives_.read(arguments_.at(1), true, variant_.received, comm_->peers)) return false;
  if (comm_->is_inter || !is_in_place(arguments_.at(0))) {
    return sends_.read(arguments_.at(0), false, variant_.sent, comm_->peers);
  }
  receives_.skipped = comm_->rank;
  sends_.skipped = comm_->rank;
  sends_.buffer = receives_.buffer;
  sends_.blocks.make(comm_->peers);
  const bool repeats = variant_.sent == Blocks::repeated;
  for (int peer = 0; peer < comm_->peers; ++peer) {
    sends_.blocks[peer] = receives_.blocks[repeats ? comm_->rank : peer];
  }
  if (!repeats) sent_form_ = Form::copy;
  return true;
}

bool Edges::read() {
  if (variant_.pattern == Pattern::everyone) return read_everyone();
  if (variant_.pattern != Pattern::neighbors)
    return read_rooted(variant_.pattern == Pattern::gather);
  sends_.ports = &comm_->destinations;
  receives_.ports = &comm_->sources;
  return sends_.read(arguments_.at(0), false, variant_.sent, comm_->outdegree) &&
         receives_.read(arguments_.at(1), true, variant_.received, comm_->indegree);
}

bool Edges::add(const Side& side, bool is_send, Invocation& invocation,
                std::vector<Exchange::End>& ends) {
  const int count = int(side.ports ? side.ports->size() : side.blocks.size());
  const size_t first_end = ends.size();
  for (int index = 0; index < count; ++index) {
    const Port port = side.ports ? (*side.ports)[index] : Port{side.first + index, 0, index};
    const Region& region = side.blocks[port.block];
    if (index == side.skipped || region.bytes() == 0) continue;
    if (region.bytes() > comm_.max_bytes()) return false;
    Exchange::End& end = ends.emplace_back(port.peer, port.k, is_send);
    Operand& operand = invocation.ports.emplace_back();
    if (!is_send) {
      side.buffer.as_target(region, Form::strided, operand, end.array, invocation);
    } else if (variant_.sent == Blocks::repeated && ends.size() > first_end + 1) {
      end.array = ends[first_end].array;  // So that it is packed and published once.
      operand = invocation.ports[first_end];
    } else {
      side.buffer.as_source(region, sent_form_, operand, end.array);
    }
  }
  return true;
}

bool Edges::run(Invocation& invocation) {
  invocation.plan = comm_.find_plan(Family::exchange, {variant_.purpose}, [&] {
    return call_python(from_adapter<"plan_exchange">(), comm_.context, variant_.purpose);
  });
  if (!invocation.plan) return false;
  std::vector<Exchange::End> ends;
  ends.reserve(sends_.blocks.size() + receives_.blocks.size());
  invocation.ports.reserve(ends.capacity());
  if (!add(sends_, true, invocation, ends) || !add(receives_, false, invocation, ends) ||
      !has_room_for(*invocation.plan, ends)) {
    return false;
  }
  start_exchange(invocation, std::move(ends));
  return true;
}

nb::object exchange(const Arguments& arguments) {
  const Comm comm(arguments.raw[0]);
  if (!comm) return {};
  comm.prepare_collective();
  Edges edges(arguments, comm);
  return run_collective(
      comm.context, ExchangeVariant(arguments.method.variant).is_async,
      [&](Invocation& invocation) { return edges.read() && edges.run(invocation); });
}

}  // namespace

void define_exchanges() { define_handler("exchange", exchange); }

}  // namespace rankmesh::mpi
