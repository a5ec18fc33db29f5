// The function that XLA calls, and its bindings.
//
// Its first argument is `x`, and its first result `out`, where the call has those. The last of each
// is the token that keeps calls in order. The one attribute is the number of a CompiledCall.
#include <nanobind/stl/vector.h>

#include "xla/abi.hpp"
#include "xla/compiled_call.hpp"

namespace rankmesh::xla {
namespace {

// The little that we use is the same in every minor version, and some of XLA's releases take no
// other than their own.
void describe_handler(const Api* api, Metadata& metadata) {
  const int minor = api ? api->version.minor_version : kOldestMinorVersion;
  metadata.version = {{sizeof(Version), nullptr}, kMajorVersion, minor};
  metadata.traits = 0;
}

Error* make_error(const CallFrame& frame, const char* message) {
  NewError error{{offsetof(NewError, code) + sizeof(int), nullptr}, message, kUnknownError};
  return frame.api->make_error(&error);
}

char* first_array(const Buffers& buffers) {
  return buffers.count > 1 ? static_cast<char*>(buffers.items[0]->data) : nullptr;
}

Error* handle(CallFrame* frame) try {
  for (Extension* each = frame->head.extensions; each; each = each->next) {
    if (each->type != kMetadataExtension) continue;
    describe_handler(frame->api, *reinterpret_cast<MetadataExtension*>(each)->metadata);
    return nullptr;
  }
  if (frame->head.struct_size < sizeof(CallFrame) || frame->attributes.count != 1) {
    return make_error(*frame, "rankmesh does not know this version of XLA's calls");
  }
  const auto* const number = static_cast<const Scalar*>(frame->attributes.items[0]);
  CompiledCall* const call = CompiledCall::find(*static_cast<const i64*>(number->value));
  if (!call) return make_error(*frame, "this call of rankmesh was compiled by another process");
  const auto failure = call->run(first_array(frame->arguments), first_array(frame->results));
  return failure ? make_error(*frame, failure->c_str()) : nullptr;
} catch (const std::exception& error) {
  return make_error(*frame, error.what());
}

// Here, so that no signal's handler can come between the count and the call.
nb::object run_compiled(nb::handle function, nb::tuple arguments) {
  note_thread();
  gil_free_calls.begin_run();
  PyObject* const result =
      guard_shutdown([&] { return PyObject_Call(function.ptr(), arguments.ptr(), nullptr); });
  gil_free_calls.end_run();
  return own(result);
}

}  // namespace

void bind_xla(nb::module_& module) {
  nb::class_<CompiledCall>(module, "CompiledCall")
      .def(
          "__init__",
          [](CompiledCall* self, nb::object python, nb::object plans, nb::handle x, nb::handle out,
             std::vector<i64> bounds, std::vector<i64> expected, i64 tag, nb::bytes file,
             int line) {
            new (self) CompiledCall(python, plans, x, out, std::move(bounds), std::move(expected),
                                    tag, lasting_site(file.c_str(), line));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg(), nb::arg())
      .def_ro("number", &CompiledCall::number);
  module.def("xla_handler",
             [] { return own(PyCapsule_New(reinterpret_cast<void*>(handle), nullptr, nullptr)); });
  module.def("run_compiled", &run_compiled);
}

}  // namespace rankmesh::xla
