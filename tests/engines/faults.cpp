// Preloaded by test_limits.py, which sets and reads these variables through ctypes.
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <new>

extern "C" {

long refused_bytes = 0;  // The next `new` of at least so many fails.
long refuses_holes = 0;
long collapses = 0, misaligned_collapses = 0;
// The next collapse writes a byte to this pipe, and then waits a while for the flag to be set.
long collapse_pipe = 0, collapse_saw_flag = 0;
volatile char* collapse_flag = nullptr;

int madvise(void* start, size_t bytes, int advice) {
  constexpr int kCollapse = 25;
  if (advice == kCollapse) {
    ++collapses;
    misaligned_collapses += reinterpret_cast<size_t>(start) % bytes != 0;
    if (collapse_pipe && write(int(collapse_pipe), "x", 1) == 1) {
      collapse_pipe = 0;
      for (int turn = 0; turn < 5000 && !*collapse_flag; ++turn) usleep(1000);
      collapse_saw_flag = *collapse_flag;
    }
  }
  return int(syscall(SYS_madvise, start, bytes, advice));
}

int fallocate(int fd, int mode, off_t offset, off_t bytes) {
  if (!refuses_holes) return int(syscall(SYS_fallocate, fd, mode, offset, bytes));
  errno = EOPNOTSUPP;
  return -1;
}
}

void* operator new(size_t bytes) {
  if (refused_bytes && long(bytes) >= refused_bytes) {
    refused_bytes = 0;
    throw std::bad_alloc();
  }
  if (void* block = std::malloc(bytes)) return block;
  throw std::bad_alloc();
}
