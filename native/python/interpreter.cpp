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

void forget_files() {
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

}  // namespace

void park_forever() {
  for (std::atomic<u32> never = 0;;) sys::futex_wait(never, 0, 3'600'000 * kMillisecond);
}

Site find_site() {
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
       frame.is_valid();) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    const char* file = user_file(code->co_filename);
    Py_DECREF(code);
    if (file) return {file, PyFrame_GetLineNumber(raw)};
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
