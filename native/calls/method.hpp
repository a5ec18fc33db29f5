// A communicator's method, entered with no Python frame. Its Python body is the validator, which
// runs only when the call's plan is not known yet. See rankmesh/core/methods.py.
#pragma once

#include "calls/plan.hpp"

namespace rankmesh {

// The arguments that native code reads itself.
enum class Role : u8 {
  x,
  out,
  counts,
  recv_counts,
  tag,
  async_op,
  pickler,
  op,
  root,
  dest,
  kind,
  purpose,
  count,
};

constexpr int kMostParameters = 12;
constexpr int kMostByValue = 8;

struct Method {
  bool has(Role role) const { return place_of[int(role)] != kMostParameters; }

  PyObject_HEAD vectorcallfunc entry;
  PyObject *body, *attributes, *weak_references;
  Family family;
  bool is_from_root, takes_trees, takes_known_trees;
  bool declines;  // It gives NotImplemented in place of an error in its arguments.
  // The parameters that may be passed by position come first, and constants last.
  int positional, declared, count;
  u32 required, by_value;  // A bit for each parameter.
  PyObject *names[kMostParameters], *defaults[kMostParameters + 1];
  u8 place_of[int(Role::count)];  // kMostParameters if it has no such argument.
  // Of a front end's method: what it runs, and which of that handler's calls it is.
  nb::object (*handler)(const Arguments&);
  int variant;
};

struct Arguments {
  Arguments(const Method& method, PyObject* const* raw, size_t flagged_count, PyObject* keywords)
      : method(method), raw(raw), flagged_count(flagged_count), keywords(keywords) {}

  PyObject* at(int place) const { return (passed >> place & 1 ? values : method.defaults)[place]; }
  // None if the method has no such argument.
  PyObject* operator[](Role role) const { return at(method.place_of[int(role)]); }
  bool is_async() const;
  nb::object call_body() const;

  const Method& method;
  PyObject* const* raw;  // As Python passed them, the communicator first.
  size_t flagged_count;
  PyObject* keywords;
  mutable bool has_called_body = false;
  u32 passed = 0;  // A bit for each parameter.
  PyObject* values[kMostParameters];
};

// Methods belong to classes, and like them last as long as the process.
nb::object new_method(nb::callable body, vectorcallfunc entry, nb::tuple names, int positional,
                      nb::dict defaults, nb::dict constants);
bool is_method(nb::handle object);
bool bind_arguments(Arguments& arguments);  // False if Python would refuse the call too.

// The exception that is being handled, as Python's.
nb::python_error current_error();

}  // namespace rankmesh
