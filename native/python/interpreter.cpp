#include "python/interpreter.hpp"

#include <frameobject.h>

#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

namespace rankmesh {
namespace {

// Whose code a frame runs. Reports skip our own, and follow a library's with the program's.
enum class Author { rankmesh, library, program };

struct CodeLine {
  Site site;
  Author author = Author::rankmesh;
};

// Python finds a line by scanning its function's table from the start, and every request needs one.
struct KnownLine {
  PyCodeObject* code = nullptr;  // Owned, so that no other takes its address.
  int instruction = 0;
  CodeLine frame;
};

// All under the GIL, and never destroyed, since operations point into them to the very end.
auto& skipped_directories = *new std::vector<std::string>;
auto& standard_library = *new std::string("?");
auto& file_names = *new std::unordered_set<std::string>;
auto& known_files = *new std::unordered_map<PyObject*, CodeLine>;
auto& joined_names = *new std::map<std::tuple<const char*, int, const char*>, const char*>;
KnownLine known_frames[256];
PyObject *thread_hook = nullptr, *main_thread = nullptr;

void forget_files() {
  for (KnownLine& known : known_frames) known.instruction = INT_MIN;
  for (const auto& [name, file] : known_files) Py_DECREF(name);
  known_files.clear();
}

Author author_of(std::string_view path) {
  const auto is_under = [&](const std::string& directory) { return path.starts_with(directory); };
  if (std::ranges::any_of(skipped_directories, is_under)) return Author::rankmesh;
  const bool is_installed =
      path.find("/site-packages/") != path.npos || path.find("/dist-packages/") != path.npos;
  return is_installed || is_under(standard_library) || path.starts_with("<frozen ")
             ? Author::library
             : Author::program;
}

CodeLine frame_in(PyObject* file) {
  if (const auto known = known_files.find(file); known != known_files.end()) return known->second;
  if (known_files.size() >= 1024) forget_files();  // Programs that compile code as they run.
  const auto encoded = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(file));
  if (!encoded.is_valid()) PyErr_Clear();
  const std::string path = encoded.is_valid() ? encoded.c_str() : "?";
  return known_files[Py_NewRef(file)] = {{file_names.insert(path).first->c_str()}, author_of(path)};
}

CodeLine describe_frame(PyFrameObject* running) {
  PyCodeObject* const code = PyFrame_GetCode(running);
  const int instruction = PyFrame_GetLasti(running);
  KnownLine& known =
      known_frames[(std::uintptr_t(code) / 16 + instruction / 2) % std::size(known_frames)];
  CodeLine frame = known.frame;
  if (known.code != code || known.instruction != instruction) {
    frame = frame_in(code->co_filename);
    frame.site.line = PyFrame_GetLineNumber(running);
  }
  Py_XDECREF(std::exchange(known, {code, instruction, frame}).code);
  return frame;
}

// The program's innermost frame from there outwards. `library` gets the first library's before it.
std::optional<Site> find_program(nb::object frame, std::optional<Site>& library) {
  while (frame.is_valid()) {
    auto* const running = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto [site, author] = describe_frame(running);
    if (author == Author::program) return site;
    if (author == Author::library && !library) library = site;
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(running)));
  }
  return std::nullopt;
}

// A thread of a pool may have none of the program's frames, while the main thread waits for it.
std::optional<Site> find_program_in_main_thread() {
  PyObject* const list_frames = PySys_GetObject("_current_frames");
  if (!main_thread || !list_frames) return std::nullopt;
  const PausedGc paused;
  const nb::object frames = nb::steal(PyObject_CallNoArgs(list_frames));
  if (!frames.is_valid()) return PyErr_Clear(), std::nullopt;
  std::optional<Site> library;
  return find_program(nb::borrow(PyDict_GetItem(frames.ptr(), main_thread)), library);
}

// As a file whose name ends in the library's, so that it reads "train.py:8 via library.py:120".
Site join_sites(Site program, Site library) {
  const char*& name = joined_names[{program.file, program.line, library.file}];
  if (!name) {
    std::string text = program.file;
    text.append(":").append(std::to_string(program.line)).append(" via ").append(library.file);
    name = file_names.insert(text).first->c_str();
  }
  return {name, library.line};
}

}  // namespace

void park_forever() {
  for (std::atomic<u32> never = 0;;) sys::futex_wait(never, 0, 3'600'000 * kMillisecond);
}

Site lasting_site(const char* file, int line) {
  return {file_names.insert(file).first->c_str(), line};
}

Site find_site() {
  if (compiled_site) return *compiled_site;
  std::optional<Site> library;
  std::optional<Site> program =
      find_program(nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame())), library);
  if (!library) return program.value_or(Site{});
  if (!program) program = find_program_in_main_thread();
  return program ? join_sites(*program, *library) : *library;
}

void describe_interpreter(std::string library_directory, nb::int_ main_thread_id) {
  standard_library = std::move(library_directory);
  main_thread = main_thread_id.release().ptr();
  forget_files();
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
