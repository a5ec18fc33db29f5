// What we use of XLA's foreign function interface, so that building needs no jaxlib.
//
// XLA's structs begin with their size and only grow at the end, so these are prefixes of them.
// tests/comm/test_jit_abi.py compares them with the header of the installed jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rankmesh::xla {

constexpr int kMajorVersion = 0;
constexpr int kOldestMinorVersion = 1;
constexpr int kMetadataExtension = 1;
constexpr int kUnknownError = 2;

struct Extension {
  std::size_t struct_size;
  int type;
  Extension* next;
};

struct Head {
  std::size_t struct_size;
  Extension* extensions;
};

struct Version {
  Head head;
  int major_version, minor_version;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

struct MetadataExtension {
  Extension base;
  Metadata* metadata;
};

struct Error;

struct NewError {
  Head head;
  const char* message;
  int code;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*make_error)(NewError*);
};

struct Buffer {
  Head head;
  int dtype;
  void* data;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* types;
  Buffer** items;
};

struct Scalar {
  int dtype;
  void* value;
};

struct Attributes {
  Head head;
  std::int64_t count;
  const int* types;
  const void* names;
  void** items;
};

struct CallFrame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace rankmesh::xla
