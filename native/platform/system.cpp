#include "platform/system.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <ctime>
#include <string>
#include <system_error>
#include <utility>

namespace rankmesh::sys {
namespace {

constexpr i64 kSecond = 1000 * kMillisecond;

[[noreturn]] void fail(const std::string& what, int code = errno) {
  throw std::system_error(code, std::generic_category(), what);
}

std::string name_size(i64 bytes) {
  return bytes < 4 * kMiB ? std::to_string(divide_up(bytes, kKiB)) + " KiB"
                          : std::to_string(divide_up(bytes, kMiB)) + " MiB";
}

std::string name_address_space() {
  const i64 limit = address_space_limit();
  return limit == INT64_MAX ? "unlimited" : name_size(limit);
}

[[noreturn]] void fail_to_map(i64 bytes, const char* purpose, int code) {
  const std::string what = "cannot map " + name_size(bytes) + " for " + purpose;
  if (code != ENOMEM) fail(what, code);
  fail(what + (address_space_limit() == INT64_MAX
                   ? " (a process may have only vm.max_map_count mappings)"
                   : " (`ulimit -v` limits the address space to " + name_address_space() + ")"),
       code);
}

// Inaccessible addresses that start at a multiple of `alignment`, or MAP_FAILED.
void* reserve_aligned(i64 bytes, i64 alignment) {
  const i64 length = round_up(bytes, sysconf(_SC_PAGESIZE));
  void* const wide =
      mmap(nullptr, length + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (wide == MAP_FAILED) return wide;
  const i64 lead = -reinterpret_cast<std::uintptr_t>(wide) % alignment;
  char* const start = static_cast<char*>(wide) + lead;
  if (lead > 0) munmap(wide, lead);
  munmap(start + length, alignment - lead);
  return start;
}

i64 read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { ++fork_depth; });

}  // namespace

int fork_depth = 0;

SharedFile::SharedFile(i64 bytes) : fd_(memfd_create("rankmesh", MFD_CLOEXEC)) {
  if (fd_ < 0) fail("cannot create shared memory");
  if (ftruncate(fd_, bytes) != 0) {
    const int code = errno;
    close(fd_);
    fail("cannot size shared memory, a sparse file that needs `ulimit -f unlimited`", code);
  }
}

SharedFile::SharedFile(Adopt, int fd) : fd_(fcntl(fd, F_DUPFD_CLOEXEC, 3)) {
  if (fd_ < 0) fail("cannot open the job's shared memory");
}

SharedFile::~SharedFile() { close(fd_); }

void SharedFile::discard(i64 offset, i64 bytes) const {
  // A failure only leaves the pages to go when the job does.
  [[maybe_unused]] int status =
      fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

Mapping::Mapping(const SharedFile& file, i64 offset, i64 bytes, const char* purpose, i64 alignment)
    : bytes_(bytes) {
  void* const place = alignment > 0 ? reserve_aligned(bytes, alignment) : nullptr;
  if (place == MAP_FAILED) fail_to_map(bytes, purpose, errno);
  void* const data = mmap(place, bytes, PROT_READ | PROT_WRITE,
                          MAP_SHARED | (place ? MAP_FIXED : 0), file.fd(), offset);
  if (data == MAP_FAILED) {
    const int code = errno;
    if (place) munmap(place, bytes);
    fail_to_map(bytes, purpose, code);
  }
  madvise(data, bytes, MADV_DONTDUMP);  // A core dump would fill every hole.
  data_ = static_cast<char*>(data);
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

Mapping::~Mapping() {
  if (data_) munmap(data_, bytes_);
}

void RobustMutex::init() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int code = pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (code != 0) fail("cannot create a robust mutex", code);
}

void RobustMutex::lock() {
  if (pthread_mutex_lock(&mutex_) == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
}

void RobustMutex::unlock() { pthread_mutex_unlock(&mutex_); }

bool RobustMutex::held() {
  const int code = pthread_mutex_trylock(&mutex_);
  if (code == EBUSY) return true;
  if (code == EOWNERDEAD) pthread_mutex_consistent(&mutex_);
  unlock();
  return false;
}

bool futex_wait(std::atomic<u32>& word, u32 seen, i64 timeout_ns) {
  const timespec timeout{timeout_ns / kSecond, timeout_ns % kSecond};
  return syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0) == 0 || errno != EINTR;
}

void futex_wake(std::atomic<u32>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

i64 now() { return read_clock(CLOCK_MONOTONIC); }
i64 coarse_now() { return read_clock(CLOCK_MONOTONIC_COARSE); }
void yield() { sched_yield(); }
int process_id() { return getpid(); }
int thread_id() { return int(syscall(SYS_gettid)); }
int current_cpu() { return std::max(sched_getcpu(), 0); }

int usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

i64 address_space_limit() {
  rlimit limit;
  getrlimit(RLIMIT_AS, &limit);
  return i64(std::min<rlim_t>(limit.rlim_cur, INT64_MAX));
}

i64 last_level_cache_bytes() {
  i64 reported = 0;
#ifdef _SC_LEVEL3_CACHE_SIZE
  reported = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
  // Chiplet processors report the sum over the socket, of which one core reaches a part.
  return reported > 0 ? std::min(reported, 32 * kMiB) : 32 * kMiB;
}

void advise_huge_pages(char* data, i64 bytes) {
  static const i64 page = sysconf(_SC_PAGESIZE);
  const i64 lead = -reinterpret_cast<std::uintptr_t>(data) % page;
  madvise(data + lead, bytes - lead, MADV_HUGEPAGE);
}

void move_to_huge_page(char* data) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1. Where it fails, small pages serve.
  madvise(data, kHugePage, kCollapse);
}

void prefer_node(char* data, i64 bytes, int node) {
  static const i64 page = sysconf(_SC_PAGESIZE);
  const i64 lead = -reinterpret_cast<std::uintptr_t>(data) % page;
  unsigned long nodes[1024 / 64] = {};
  if (bytes - lead < page || node >= 1024) return;
  nodes[node / 64] = 1ul << node % 64;
  // Where it is refused, pages come from the node of whoever touches them first: mostly the same.
  syscall(SYS_mbind, data + lead, (bytes - lead) / page * page, MPOL_PREFERRED, nodes, 1024 + 1, 0);
}

bool read_process(int pid, i64 address, char* to, i64 bytes) {
  const iovec local{to, size_t(bytes)}, remote{reinterpret_cast<void*>(address), size_t(bytes)};
  return process_vm_readv(pid, &local, 1, &remote, 1, 0) == bytes;
}

bool write_process(int pid, const RemoteRange* to, const char* from, i64 bytes) {
  static_assert(sizeof(RemoteRange) == sizeof(iovec));
  const iovec local{const_cast<char*>(from), size_t(bytes)};
  return syscall(SYS_process_vm_writev, pid, &local, 1, to, 1, 0) == bytes;
}

int copy_runs(int pid, i64 base, std::span<const Run> runs, char* flat, bool is_write) {
  constexpr i64 kMostBytes = 1024 * kMiB;  // One call moves less than 2 GiB.
  iovec remote[256];
  for (i64 done = 0; !runs.empty();) {  // `done` bytes of the first run.
    size_t count = 0;
    i64 bytes = 0;
    while (!runs.empty() && count < std::size(remote) && bytes < kMostBytes) {
      const i64 piece = std::min(runs[0].bytes - done, kMostBytes - bytes);
      remote[count++] = {reinterpret_cast<void*>(base + runs[0].start + done), size_t(piece)};
      bytes += piece;
      if ((done += piece) == runs[0].bytes) done = 0, runs = runs.subspan(1);
    }
    const iovec local{flat, size_t(bytes)};
    const i64 moved =
        (is_write ? process_vm_writev : process_vm_readv)(pid, &local, 1, remote, count, 0);
    if (moved != bytes) return moved < 0 ? errno : EFAULT;
    flat += bytes;
  }
  return 0;
}

bool can_watch_threads() {
  static const bool can = [] {
    char listed[16] = {};
    return readlink("/proc/self", listed, sizeof listed - 1) > 0 && std::atoi(listed) == getpid();
  }();
  return can;
}

bool is_thread_running(int id) {
  const int fd = open(("/proc/" + std::to_string(id) + "/stat").c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return kill(id, 0) == 0;
  char text[128] = {};
  const bool is_read = read(fd, text, sizeof text - 1) > 0;
  close(fd);
  const char* const name_end = is_read ? std::strrchr(text, ')') : nullptr;
  return name_end && std::strchr("RD", name_end[2]);
}

std::thread start_thread(const char* name, const char* purpose, std::function<void()> body) {
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } inherited;
  try {
    std::thread thread(std::move(body));
    pthread_setname_np(thread.native_handle(), name);
    return thread;
  } catch (const std::system_error& error) {
    fail(std::string("cannot start a thread to ") + purpose +
             " (it counts against `ulimit -u`, and its stack against `ulimit -v`, which is " +
             name_address_space() + ")",
         error.code().value());
  }
}

}  // namespace rankmesh::sys
