// Reading mpi4py's buffer specifications, as far as they are plainly right.
//
// rankmesh/MPI/buffers/specs.py has the rules. Whatever gives false here is left to it.
#pragma once

#include "calls/invocation.hpp"
#include "calls/small_vector.hpp"
#include "mpi/datatype.hpp"
#include "mpi/entry.hpp"
#include "python/numpy.hpp"

namespace rankmesh::mpi {

// Null unless the handle is that of a committed datatype.
const Shared<Datatype>* datatype_of(PyObject* handle);

// How a specification gives a block for each of n peers. As in rankmesh/MPI/collectives/edges.py.
enum class Blocks : u8 { repeated, equal, vector, mixed };

// What an operation needs of the array that stands for a region.
enum class Form : u8 { strided, one_axis, copy };

using Regions = SmallVector<Region, 8>;

class Buffer {
 public:
  explicit Buffer(bool outlives_call = true) : outlives_call_(outlives_call) {}

  // One region over `n` equal blocks. A count in `spec` is that of one block.
  bool read(PyObject* spec, bool writable, Region& region, int n = 1);
  bool read_blocks(PyObject* spec, bool writable, Blocks blocks, int n, Regions& all);

  // Each makes `array` stand for a region that was read here, and `operand` keep its memory. Data
  // that does not have the form is packed, or unpacked once the invocation has succeeded.
  void as_source(const Region& region, Form form, Operand& operand, Array& array) const {
    if (!lend_dense(region, form, operand, array)) as_any_source(region, form, operand, array);
  }
  void as_target(const Region& region, Form form, Operand& operand, Array& array,
                 Invocation& invocation) const {
    if (!lend_dense(region, form, operand, array))
      as_any_target(region, form, operand, array, invocation);
  }

  bool is_writable() const { return memory_.is_writable; }

 private:
  struct Fields {
    PyObject *buffer, *count = Py_None, *displacement = Py_None, *datatype = Py_None;
  };

  bool lend_dense(const Region& region, Form form, Operand& operand, Array& array) const {
    if (!region.type->is_dense || form == Form::copy) return false;
    region.lay_over(region.origin + region.type->offset, array);
    operand.take_part(object_, holder_);
    return true;
  }
  void as_any_source(const Region& region, Form form, Operand& operand, Array& array) const;
  void as_any_target(const Region& region, Form form, Operand& operand, Array& array,
                     Invocation& invocation) const;
  static bool split(PyObject* spec, bool takes_list_as_pair, Fields& fields);
  bool open(PyObject* buffer, bool writable);
  bool open_other(PyObject* buffer);
  const Shared<Datatype>* find_type(PyObject* given) const;
  bool place(const Shared<Datatype>& type, i64 offset, i64 count, Region& region) const;
  bool read_vector(const Fields& fields, int n, Regions& all) const;
  bool read_mixed(const Fields& fields, int n, Regions& all) const;

  bool outlives_call_;          // If so, the program may give a tensor other memory meanwhile.
  nb::object object_, holder_;  // The second has the memory, where the first does not.
  Memory memory_;
};

inline nb::object new_scratch(i64 bytes) { return own(PyBytes_FromStringAndSize(nullptr, bytes)); }

// Whether a buffer argument is IN_PLACE, or None, which means the same.
inline bool is_in_place(PyObject* spec) {
  return spec == Py_None || from_adapter<"IN_PLACE">().is(spec);
}

}  // namespace rankmesh::mpi
