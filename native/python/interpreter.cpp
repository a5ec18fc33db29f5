#include "python/interpreter.hpp"

#include <frameobject.h>

#include <unordered_map>
#include <unordered_set>

namespace rankmesh {
namespace {

// All under the GIL, and never destroyed, since operations point into them to the very end.
auto& skipped_directories = *new std::vector<std::string>;
auto& file_names = *new std::unordered_set<std::string>;
auto& known_files = *new std::unordered_map<PyObject*, const char*>;  // Null for our own.
PyObject* thread_hook = nullptr;

// Python finds a line by scanning its function's table from the start, and every request needs one.
struct KnownSite {
  PyCodeObject* code = nullptr;  // Owned, so that no other takes its address.
  int instruction = 0;
  Site site;
};
KnownSite known_sites[256];

void forget_files() {
  for (KnownSite& known : known_sites) known.instruction = INT_MIN;
  for (const auto& [name, file] : known_files) Py_DECREF(name);
  known_files.clear();
}

const char* user_file(PyObject* name) {
  if (const auto known = known_files.find(name); known != known_files.end()) return known->second;
  if (known_files.size() >= 1024) forget_files();  // Programs that compile code as they run.
  const auto encoded = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(name));
  if (!encoded.is_valid()) PyErr_Clear();
  const std::string path = encoded.is_valid() ? encoded.c_str() : "?";
  const bool ours = std::ranges::any_of(skipped_directories, [&](const std::string& directory) {
    return path.starts_with(directory);
  });
  return known_files[Py_NewRef(name)] = ours ? nullptr : file_names.insert(path).first->c_str();
}

// The file is null if it is one of ours.
Site site_of(PyFrameObject* frame) {
  PyCodeObject* const code = PyFrame_GetCode(frame);
  const int instruction = PyFrame_GetLasti(frame);
  KnownSite& known =
      known_sites[(std::uintptr_t(code) / 16 + instruction / 2) % std::size(known_sites)];
  const bool is_known = known.code == code && known.instruction == instruction;
  const Site site =
      is_known ? known.site : Site{user_file(code->co_filename), PyFrame_GetLineNumber(frame)};
  Py_XDECREF(std::exchange(known, {code, instruction, site}).code);
  return site;
}

}  // namespace

void park_forever() {
  for (std::atomic<u32> never = 0;;) sys::futex_wait(never, 0, 3'600'000 * kMillisecond);
}

Site find_site() {
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
       frame.is_valid();) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (const Site site = site_of(raw); site.file) return site;
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return {};
}

void skip_frames_under(std::string directory) {
  skipped_directories.push_back(std::move(directory));
  forget_files();
}

void set_thread_hook(nb::callable hook) { thread_hook = hook.release().ptr(); }

void announce_thread() {
  if (!thread_hook) return;
  PyObject* result = guard_shutdown([] { return PyObject_CallNoArgs(thread_hook); });
  if (!result) throw nb::python_error();
  Py_DECREF(result);
}

}  // namespace rankmesh
