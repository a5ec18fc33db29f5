// Drives the channels and the collectives from many threads, for ThreadSanitizer: `make tsan`.
//
// Each rank is a Process of its own within this one program, with several threads that each use a
// team of their own, and with streams for the asynchronous calls.
#include <sys/mman.h>

#include <cstdio>
#include <numeric>
#include <random>

#include "collectives/collective.hpp"
#include "collectives/inline.hpp"
#include "job/process.hpp"
#include "messages/transfers.hpp"

// The sanitizer tells memory apart by address, so all ranks must see the shared file at the same
// one. The linker sends the engine's mmap calls here, where they get parts of two mappings:
// one of what lies before the notes, and one of what lies after them.
extern "C" void* __real_mmap(void*, size_t, int, int, int, off_t);
extern "C" void* __wrap_mmap(void*, size_t bytes, int protection, int flags, int fd, off_t offset) {
  if (flags & MAP_ANONYMOUS) return __real_mmap(nullptr, bytes, protection, flags, fd, offset);
  constexpr size_t kAll = size_t{8} << 30;
  const auto map = [&](off_t start) {
    return static_cast<char*>(__real_mmap(nullptr, kAll, protection, flags, fd, start));
  };
  static char* const before = map(0);
  static char* const after = map(rankmesh::kNotesBytes);
  char* const all = offset < rankmesh::kNotesBytes ? before : after;
  offset %= rankmesh::kNotesBytes;
  return all != MAP_FAILED && offset + bytes <= kAll ? all + offset : MAP_FAILED;
}
extern "C" int __wrap_munmap(void*, size_t) { return 0; }

namespace rankmesh {
namespace {

constexpr int kThreadsPerRank = 2;
constexpr i64 kLongest = 20'000;

void require(bool holds, const char* what, int step) {
  if (holds) return;
  std::fprintf(stderr, "%s at step %d\n", what, step);
  std::_Exit(1);
}

i64 value(int rank, int step, i64 index) { return (rank + 1) * 1'000'003 + step * 7919 + index; }

void lay(Array& array, i64* data, i64 length) {
  array.dtype = Dtype::int64;
  array.itemsize = 8;
  array.ndim = 1;
  array.shape[0] = length;
  array.lay_over(reinterpret_cast<char*>(data));
}

class Worker {
 public:
  Worker(std::shared_ptr<Process> process, int size, int thread)
      : process_(std::move(process)),
        rank_(process_->slot_index()),
        size_(size),
        thread_(thread),
        plan_(size * 100 + thread),
        own_(size * 100 + thread + 1000 * (rank_ + 1)),
        pooled_(reinterpret_cast<i64*>(process_->pool().allocate(8 * kLongest * size))) {}

  void run(int steps) {
    for (step_ = 0; step_ < steps; ++step_) {
      if (step_ % 100 == 0) renew_team();
      length_ = plan_() % (plan_() % 8 == 0 ? kLongest : 40);
      x_ = own_() % 2 ? pooled_ : private_.data();
      for (i64 i = 0; i < length_ * size_; ++i) x_[i] = value(rank_, step_, i);
      const int choice = plan_() % 10, peer = plan_() % size_;
      if (choice < 3) {
        pass_around(peer);
      } else {
        constexpr Kind kKinds[] = {Kind::barrier,       Kind::broadcast, Kind::all_gather,
                                   Kind::all_to_all,    Kind::scan,      Kind::all_reduce,
                                   Kind::reduce_scatter};
        collective(kKinds[choice - 3], peer);
      }
      if (own_() % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
  }

 private:
  void renew_team() {
    std::vector<int> slots(size_);
    std::iota(slots.begin(), slots.end(), 0);
    team_ = std::make_shared<Team>(process_, Identity{u8(thread_), u8(step_ / 100)}, slots);
  }

  void start(Operation& operation) {
    operation.set_site({__FILE__, __LINE__});
    operation.start();
    operation.expose();
  }

  // Half of the time a stream does the work, and this thread only looks on.
  void finish(Operation& operation) {
    const i64 deadline = sys::now() + 60'000 * kMillisecond;
    const bool in_background = own_() % 2;
    if (in_background) process_->streams().adopt(operation);
    for (Operation* const waited[] = {&operation}; !operation.done();) {
      require(sys::now() < deadline, "a hang", step_);
      if (in_background) {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      } else {
        process_->wait_any(waited, 100 * kMillisecond, own_() % 2);
      }
    }
    require(!operation.failure(), "a failure", step_);
  }

  i64 expected(Kind kind, int root, i64 i) const {
    const auto sum = [&](int ranks, i64 index) {
      i64 total = 0;
      for (int rank = 0; rank < ranks; ++rank) total += value(rank, step_, index);
      return total;
    };
    switch (kind) {
      case Kind::broadcast:
        return value(root, step_, i);
      case Kind::all_gather:
        return value(i / length_, step_, i % length_);
      case Kind::all_to_all:
        return value(i / length_, step_, rank_ * length_ + i % length_);
      case Kind::scan:
        return sum(rank_ + 1, i);
      case Kind::reduce_scatter:
        return sum(size_, rank_ * length_ + i);
      default:
        return sum(size_, i);
    }
  }

  void collective(Kind kind, int root) {
    Call call;
    call.kind = kind;
    call.op = is_reduction(kind) ? Op::sum : Op::none;
    InlineResult at_once;
    const i64 in = is_cut(kind) ? length_ * size_ : length_;
    const i64 out = kind == Kind::barrier ? 0 : is_joined(kind) ? length_ * size_ : length_;
    i64* const result = in == out && own_() % 2 ? x_ : result_.data();
    if (kind == Kind::broadcast) call.root = root;
    if (kind != Kind::barrier) {
      if (kind != Kind::broadcast || rank_ == root) lay(call.x, x_, in);
      lay(at_once.out, result, out);
    }
    const InlineOutcome outcome =
        own_() % 2 ? run_inline(*team_, call, at_once) : InlineOutcome::unsuited;
    if (outcome != InlineOutcome::finished) {
      const auto operation = Collective::make(team_, std::move(call));
      operation->out = at_once.out;
      operation->is_open = outcome == InlineOutcome::opened;
      start(*operation);
      finish(*operation);
    }
    for (i64 i = 0; i < out; ++i) require(result[i] == expected(kind, root, i), "a result", step_);
  }

  void pass_around(int distance) {
    Send send(team_);
    send.peer = (rank_ + distance) % size_;
    send.tag = step_;
    lay(send.x, x_, length_);
    Receive receive(team_);
    const int source = (rank_ + size_ - distance) % size_;
    receive.tag = step_;
    if (own_() % 2) receive.peer = source;
    if (own_() % 2) lay(receive.out, result_.data(), length_);
    const bool receive_first = own_() % 2;
    if (receive_first) start(receive);
    start(send);
    finish(send);
    if (!receive_first) start(receive);
    finish(receive);
    const auto* result = reinterpret_cast<const i64*>(receive.out.data);
    require(receive.out.count() == length_ && receive.found_source == source, "a status", step_);
    for (i64 i = 0; i < length_; ++i) {
      require(result[i] == value(source, step_, i), "a message", step_);
    }
  }

  const std::shared_ptr<Process> process_;
  const int rank_, size_, thread_;
  std::mt19937 plan_, own_;
  i64* const pooled_;
  std::vector<i64> private_ = std::vector<i64>(kLongest * size_), result_ = private_;
  std::shared_ptr<Team> team_;
  int step_ = 0;
  i64 length_ = 0;
  i64* x_ = nullptr;
};

void stress(int size, int cores, Algorithm algorithm, int steps) {
  Segment segment(size, sys::usable_cpus());
  const Options options{.chunk_bytes = 16 * kKiB,
                        .pool_bytes = 16 * kMiB,
                        .cores = cores,
                        .algorithm = algorithm,
                        .topology = {2, 3}};
  std::vector<std::shared_ptr<Process>> processes;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    processes.push_back(Process::join(segment.file().fd(), rank, options));
    for (int thread = 0; thread < kThreadsPerRank; ++thread) {
      threads.emplace_back(
          [=, process = processes.back()] { Worker(process, size, thread).run(steps); });
    }
  }
  for (std::thread& thread : threads) thread.join();
  for (const auto& process : processes) process->close();
  std::printf("%d ranks on %d cores, algorithm %d, %d steps a thread: no fault\n", size, cores,
              int(algorithm), steps);
}

}  // namespace
}  // namespace rankmesh

// One job a run, since the mappings are made once: stress RANKS CORES ALGORITHM STEPS
int main(int count, char** arguments) {
  if (count != 5) return 2;
  const auto number = [&](int index) { return std::atoi(arguments[index]); };
  rankmesh::stress(number(1), number(2), rankmesh::Algorithm(number(3)), number(4));
}
