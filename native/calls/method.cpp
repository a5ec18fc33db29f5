#include "calls/method.hpp"

#include <nanobind/stl/string.h>
#include <structmember.h>

#include <system_error>

#include "calls/invocation.hpp"
#include "calls/tracers.hpp"
#include "python/callbacks.hpp"

namespace rankmesh {
namespace {

int find_parameter(const Method& method, PyObject* name) {
  for (int index = 0; index < method.declared; ++index) {
    if (method.names[index] == name) return index;
  }
  // Names that a program has computed are not interned.
  for (int index = 0; index < method.declared; ++index) {
    if (PyUnicode_Compare(method.names[index], name) == 0) return index;
  }
  return -1;
}

// Straight from the communicator's slot, which is quicker than looking the attribute up.
nb::object plans_of(PyObject* communicator) {
  static PyObject *cache_type = nullptr, *checked_type = nullptr;  // The last that had the slot.
  static Py_ssize_t offset = 0;
  if (const nb::handle type = nb::handle(communicator).type(); !type.is(checked_type)) {
    auto* slot = reinterpret_cast<PyMemberDescrObject*>(from_callbacks<"PLANS_SLOT">().ptr());
    if (!PyObject_TypeCheck(communicator, PyDescr_TYPE(slot))) {
      throw nb::type_error("expected a communicator");
    }
    cache_type = nb::type<PlanCache>().ptr();
    offset = slot->d_member->offset;
    Py_XSETREF(checked_type, type.inc_ref().ptr());  // A class dies only in a collection.
  }
  auto* const cache = read_as<PyObject*>(reinterpret_cast<char*>(communicator) + offset);
  if (!cache || !nb::handle(cache).type().is(cache_type)) {
    throw nb::type_error("expected a communicator");
  }
  return nb::borrow(cache);
}

nb::object invoke(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  switch (arguments.method.family) {
    case Family::arrays:
      return call_on_arrays(plans, arguments, invocation);
    case Family::objects:
      return call_on_objects(plans, arguments, invocation);
    case Family::messages:
      return call_message(plans, arguments, invocation);
    case Family::exchange:
      return call_exchange(plans, arguments, invocation);
    default:
      return call_on_neighbors(plans, arguments, invocation);
  }
}

PyObject* enter(PyObject* self, PyObject* const* raw, size_t flagged_count, PyObject* keywords) {
  Arguments arguments(*reinterpret_cast<Method*>(self), raw, flagged_count, keywords);
  try {
    if (!bind_arguments(arguments)) {
      arguments.call_body();  // For Python's own wording.
      throw nb::type_error("the communicator must be passed by position");
    }
    const nb::object cache = plans_of(raw[0]);
    if (is_jax_imported()) [[unlikely]] {
      if (nb::object traced = call_if_traced(arguments)) return traced.release().ptr();
    }
    PlanCache& plans = *nb::inst_ptr<PlanCache>(cache);
    if (arguments.method.family != Family::messages) plans.prepare_collective();
    note_thread();
    if (!arguments.is_async()) {
      Invocation invocation(false);
      return invoke(plans, arguments, invocation).release().ptr();
    }
    auto invocation = Shared<Invocation>::make(true);
    nb::object transfer = invoke(plans, arguments, *invocation);
    if (transfer.is_valid() && !invocation->plan) return transfer.release().ptr();  // Python's own.
    if (transfer.is(Py_NotImplemented)) return transfer.release().ptr();
    return make_request(std::move(invocation), std::move(transfer)).release().ptr();
  } catch (const std::exception&) {
    current_error().restore();
    return nullptr;
  }
}

// A plain `Request.wait()`. Its Python body takes over if that is not soon done.
PyObject* enter_wait(PyObject* self, PyObject* const* raw, size_t flagged_count,
                     PyObject* keywords) {
  const Arguments arguments(*reinterpret_cast<Method*>(self), raw, flagged_count, keywords);
  try {
    nb::object result;
    if (PyVectorcall_NARGS(flagged_count) == 1 && !keywords) result = wait_briefly(raw[0]);
    return (result.is_valid() ? result : arguments.call_body()).release().ptr();
  } catch (const std::exception&) {
    current_error().restore();
    return nullptr;
  }
}

PyObject* bind_to_instance(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// `method[a, b]` is `method(a, b)`, but Python runs no signal handler when it returns.
PyObject* call_by_subscript(PyObject* self, PyObject* arguments) {
  const bool are_several = PyTuple_CheckExact(arguments);
  return reinterpret_cast<Method*>(self)->entry(
      self, are_several ? PySequence_Fast_ITEMS(arguments) : &arguments,
      are_several ? PyTuple_GET_SIZE(arguments) : 1, nullptr);
}

PyTypeObject* method_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, entry), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Method, attributes), READONLY, nullptr},
      {"__weaklistoffset__", T_PYSSIZET, offsetof(Method, weak_references), READONLY, nullptr},
      {}};
  // Like a function, it is pickled and copied by its name.
  static PyMethodDef methods[] = {
      {"__reduce__",
       [](PyObject* self, PyObject*) { return PyObject_GetAttrString(self, "__qualname__"); },
       METH_NOARGS, nullptr},
      {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_descr_get, reinterpret_cast<void*>(bind_to_instance)},
                                {Py_mp_subscript, reinterpret_cast<void*>(call_by_subscript)},
                                {Py_tp_members, members},
                                {Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {}};
  static PyType_Spec spec{"rankmesh._native.Method", sizeof(Method), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL |
                              Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_IMMUTABLETYPE |
                              Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          slots};
  static PyObject* const type = PyType_FromSpec(&spec);
  return reinterpret_cast<PyTypeObject*>(type);
}

// By Role.
constexpr std::string_view kRoleNames[] = {"x",    "out",      "counts",  "recv_counts",
                                           "tag",  "async_op", "pickler", "op",
                                           "root", "dest",     "kind",    "purpose"};
constexpr Role kFirstByValue = Role::op;

nb::object make_method(nb::callable validator, Family family, nb::tuple names, int positional,
                       nb::dict defaults, nb::dict constants, bool declines) {
  const nb::object made = new_method(validator, enter, names, positional, defaults, constants);
  Method& method = *reinterpret_cast<Method*>(made.ptr());
  method.family = family;
  method.declines = declines;
  if (std::popcount(method.by_value) > kMostByValue) throw nb::value_error("the key is too long");
  if (family != Family::arrays) return made;
  const Kind kind = nb::cast<Kind>(constants["kind"]);
  method.is_from_root = is_from_root(kind);
  method.takes_trees =
      !declines && (kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::broadcast);
  method.takes_known_trees = constants.contains("knows_tree");
  return made;
}

}  // namespace

nb::object new_method(nb::callable body, vectorcallfunc entry, nb::tuple names, int positional,
                      nb::dict defaults, nb::dict constants) {
  const nb::object made = own(PyType_GenericAlloc(method_type(), 0));
  Method& method = *reinterpret_cast<Method*>(made.ptr());
  method.entry = entry;
  method.body = body.release().ptr();
  method.positional = positional;
  method.declared = int(names.size());
  method.defaults[kMostParameters] = Py_None;
  std::ranges::fill(method.place_of, kMostParameters);
  const auto add = [&](nb::handle key, PyObject* fallback) {
    if (method.count == kMostParameters) throw nb::value_error("too many parameters");
    const int index = method.count++;
    const std::string name = nb::cast<std::string>(key);
    method.names[index] = PyUnicode_InternFromString(name.c_str());
    method.defaults[index] = Py_XNewRef(fallback);
    method.required |= u32(!fallback) << index;
    const bool is_x = name == "obj" || name == "objects" || name == "xs";
    const Role role = is_x ? Role::x : Role(std::ranges::find(kRoleNames, name) - kRoleNames);
    if (role < Role::count) method.place_of[int(role)] = index;
    method.by_value |= u32(role >= kFirstByValue) << index;
  };
  for (nb::handle name : names) add(name, PyDict_GetItem(defaults.ptr(), name.ptr()));
  for (const auto [name, value] : constants) add(name, value.ptr());
  return made;
}

bool is_method(nb::handle object) { return Py_IS_TYPE(object.ptr(), method_type()); }

bool bind_arguments(Arguments& arguments) {
  const Method& method = arguments.method;
  const Py_ssize_t count = PyVectorcall_NARGS(arguments.flagged_count) - 1;
  if (count < 0 || count > method.positional) return false;
  PyObject* const* given = arguments.raw + 1;
  for (int index = 0; index < count; ++index) arguments.values[index] = given[index];
  u32 passed = (1u << count) - 1;
  PyObject* const keywords = arguments.keywords;
  for (Py_ssize_t at = 0; keywords && at < PyTuple_GET_SIZE(keywords); ++at) {
    const int index = find_parameter(method, PyTuple_GET_ITEM(keywords, at));
    if (index < 0 || passed >> index & 1) return false;
    arguments.values[index] = given[count + at];
    passed |= 1u << index;
  }
  arguments.passed = passed;
  return (method.required & ~passed) == 0;
}

bool Arguments::is_async() const {
  PyObject* const flag = (*this)[Role::async_op];
  const int truth = flag == Py_False ? 0 : PyObject_IsTrue(flag);
  if (truth < 0) throw nb::python_error();
  return truth;
}

[[gnu::noinline]] nb::object Arguments::call_body() const {
  has_called_body = true;
  return own(guard_shutdown(
      [&] { return PyObject_Vectorcall(method.body, raw, flagged_count, keywords); }));
}

[[gnu::noinline]] nb::python_error current_error() {
  try {
    throw;
  } catch (const nb::python_error& error) {
    return error;
  } catch (const nb::builtin_exception& error) {
    const bool is_type = error.type() == nb::exception_type::type_error;
    PyErr_SetString(is_type ? PyExc_TypeError : PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nb::python_error();
}

void bind_methods(nb::module_& module) {
  nb::enum_<Family>(module, "Family")
      .value("arrays", Family::arrays)
      .value("objects", Family::objects)
      .value("messages", Family::messages)
      .value("neighbors", Family::neighbors)
      .value("exchange", Family::exchange);
  module.def("make_method", &make_method);
  module.def("set_python_getter", [](nb::callable getter) {
    // Past setattr, which would replace the slot too.
    PyDict_SetItemString(method_type()->tp_dict, "__get__", getter.ptr());
    PyType_Modified(method_type());
  });
  module.def("make_wait_method", [](nb::callable body) {
    nb::object made = own(PyType_GenericAlloc(method_type(), 0));
    Method& method = *reinterpret_cast<Method*>(made.ptr());
    method.entry = enter_wait;
    method.body = body.release().ptr();
    return made;
  });
}

}  // namespace rankmesh
