// Every system call of the native core.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <thread>

namespace rankmesh {

using i8 = std::int8_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

constexpr i64 kKiB = 1024;
constexpr i64 kMiB = 1024 * kKiB;
constexpr i64 kLine = 64;
constexpr i64 kLargestPage = 64 * kKiB;  // Of ordinary pages, on any kernel.
constexpr i64 kHugePage = 2 * kMiB;
constexpr i64 kMicrosecond = 1000;
constexpr i64 kMillisecond = 1000 * kMicrosecond;

constexpr i64 round_up(i64 value, i64 unit) { return (value + unit - 1) / unit * unit; }
constexpr i64 divide_up(i64 value, i64 unit) { return (value + unit - 1) / unit; }

// Adds a word to a hash.
constexpr u64 mix(u64 hash, u64 word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}

template <class T>
T read_as(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

namespace sys {

// An anonymous sparse file. Pages are taken when touched and vanish with the last holder.
class SharedFile {
 public:
  explicit SharedFile(i64 bytes);
  struct Adopt {};
  SharedFile(Adopt, int fd);  // Works on its own duplicate of `fd`.
  SharedFile(const SharedFile&) = delete;
  ~SharedFile();

  int fd() const { return fd_; }
  void discard(i64 offset, i64 bytes) const;

 private:
  int fd_;
};

class Mapping {
 public:
  Mapping() = default;
  // `purpose` completes "cannot map 4 MiB for ...". An `alignment` of zero is the page's.
  Mapping(const SharedFile& file, i64 offset, i64 bytes, const char* purpose, i64 alignment = 0);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  char* data() const { return data_; }

 private:
  char* data_ = nullptr;
  i64 bytes_ = 0;
};

// A lock in shared memory that the kernel releases when its holder dies.
class RobustMutex {
 public:
  void init();
  void lock();
  void unlock();
  bool held();

 private:
  pthread_mutex_t mutex_;
};

// Sleeps while `word` is `seen`. False if a signal cut the sleep short.
bool futex_wait(std::atomic<u32>& word, u32 seen, i64 timeout_ns);
void futex_wake(std::atomic<u32>& word);

i64 now();         // Nanoseconds on the host's monotonic clock.
i64 coarse_now();  // The same, a few milliseconds stale and several times cheaper.
void yield();
int current_cpu();
int process_id();
int thread_id();
int usable_cpus();
i64 address_space_limit();  // INT64_MAX if there is none.
i64 last_level_cache_bytes();
void advise_huge_pages(char* data, i64 bytes);
// For shared memory, which most systems never give huge pages unasked. It keeps its contents.
// Both the address and its offset in the file must be multiples of kHugePage.
void move_to_huge_page(char* data);

// Asks that the whole pages among these, when first touched, come from that NUMA node.
void prefer_node(char* data, i64 bytes, int node);

// An iovec that another process may change.
struct RemoteRange {
  std::atomic<i64> address, bytes;
};
// Both are false unless all bytes were copied.
bool read_process(int pid, i64 address, char* to, i64 bytes);
bool write_process(int pid, const RemoteRange* to, const char* from, i64 bytes);
// Bytes at a distance from some base.
struct Run {
  i64 start, bytes;
};
// Between `flat` and runs of another process's memory. Gives zero, or the system's error number.
int copy_runs(int pid, i64 base, std::span<const Run> runs, char* flat, bool is_write);
// Whether /proc is there, and knows threads by the ids that this process uses.
bool can_watch_threads();
bool is_thread_running(int id);  // Not if it has ended, sleeps, or is suspended or frozen.

// The thread takes no signals, so that they interrupt the waits of the user's threads.
// `purpose` completes "cannot start a thread to ...".
std::thread start_thread(const char* name, const char* purpose, std::function<void()> body);

// Counts the forks between the first process and this one.
extern int fork_depth;

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");
#endif
}

// Starts bringing memory into the cache. Any address is harmless.
inline void fetch_ahead(const char* from, i64 bytes) {
  for (i64 at = 0; at < bytes; at += kLine) __builtin_prefetch(from + at);
}

// Starts taking a line from other cores' caches, in order to write it.
inline void claim_line(char* line) {
#if defined(__x86_64__)
  asm("prefetchw (%0)" : : "r"(line));
#else
  __builtin_prefetch(line, 1);
#endif
}

// Orders an earlier store before a later load, which is what a sleeper and its waker need.
inline void full_fence() {
#if defined(__SANITIZE_THREAD__)
  static thread_local std::atomic<int> word;  // ThreadSanitizer has no fences.
  word.fetch_add(1);
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

// Orders an earlier load before later loads and stores.
inline void acquire_fence() {
#if !defined(__SANITIZE_THREAD__)
  std::atomic_thread_fence(std::memory_order_acquire);
#endif
}

}  // namespace sys
}  // namespace rankmesh
