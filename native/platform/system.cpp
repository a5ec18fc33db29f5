#include "platform/system.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <ctime>
#include <system_error>
#include <utility>

namespace rankmesh::sys {
namespace {

constexpr i64 kSecond = 1000 * kMillisecond;

[[noreturn]] void fail(const char* what, int code = errno) {
  throw std::system_error(code, std::generic_category(), what);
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

Mapping::Mapping(const SharedFile& file, i64 offset, i64 bytes) : bytes_(bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd(), offset);
  if (data == MAP_FAILED) fail("cannot map shared memory");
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

int usable_cpus() {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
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

std::thread start_thread(const char* name, std::function<void()> body) {
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before;
  } inherited;
  std::thread thread(std::move(body));
  pthread_setname_np(thread.native_handle(), name);
  return thread;
}

}  // namespace rankmesh::sys
