// Dealing with the interpreter: the GIL, the user's line, and the threads that call in.
#pragma once

#include <nanobind/nanobind.h>

#include "job/operation.hpp"
#include "python/gil_free.hpp"

namespace rankmesh {

namespace nb = nanobind;

// A daemon thread that asks for the GIL during shutdown is ended by unwinding its stack, which C++
// frames do not survive. It is parked instead, as Python itself does from 3.14 on.
[[noreturn]] void park_forever();

template <class Call>
auto guard_shutdown(Call call) {
  try {
    return call();
  } catch (...) {
    park_forever();
  }
}

class ReleasedGil {
 public:
  ReleasedGil() : state_(PyEval_SaveThread()) {}
  ~ReleasedGil() {
    guard_shutdown([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

// For reading other threads' frames. Python 3.11 may collect garbage as it makes an object for one,
// and a finalizer may release the GIL. The frame's thread then frees it, which is a crash, or
// starts or ends a thread, which waits for good for the lock that `sys._current_frames` holds.
class PausedGc {
 public:
  PausedGc() : was_enabled_(PyGC_Disable()) {}
  ~PausedGc() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  bool was_enabled_;
};

// The innermost frame that belongs to the user's program, and the library's if one made the call.
Site find_site();
// While a thread makes a call for compiled code, this is where the call was traced.
inline thread_local const Site* compiled_site = nullptr;
Site lasting_site(const char* file, int line);
void describe_interpreter(std::string library_directory, nb::int_ main_thread_id);
void skip_frames_under(std::string directory);

// Tells Python of a thread's first call, for the deadlock detector's census.
void set_thread_hook(nb::callable hook);
void announce_thread();
inline void note_thread() {
  static thread_local bool announced = false;
  if (gil_free_calls.runs() > 0) [[unlikely]] {
    if (compiled_site) return;  // It acts for the thread that has started the compiled code.
    gil_free_calls.forbid();
  }
  if (!std::exchange(announced, true)) announce_thread();
}

}  // namespace rankmesh
