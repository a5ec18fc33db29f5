// Records for Python: the generic collectives exchange them, and reports are written from them.
#include <nanobind/stl/vector.h>

#include "python/handles.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

Record open_record(const nb::bytes& bytes, int size) {
  return Record(static_cast<const i64*>(bytes.data()), size);
}

nb::bytes write_record(nb::handle source) {
  Call call;
  Array out;
  read_call(source, call, out);
  std::vector<i64> words(Record::most_words(call, out));
  const i64* end = Record::write(words.data(), call, out, Source());
  return nb::bytes(words.data(), 8 * (end - words.data()));
}

nb::tuple read_record(const nb::bytes& bytes, int size) {
  const Record record = open_record(bytes, size);
  const auto optional = [](const i64* values, int count) {
    return values ? std::vector<i64>(values, values + count) : std::vector<i64>();
  };
  const Record::Head& head = record.head;
  return nb::make_tuple(head.kind, head.purpose, head.op, head.root, int(head.axis),
                        int(head.join_axis), record.has(Record::kRefused), spec_of(record.array),
                        record.out_length ? nb::cast(*record.out_length) : nb::none(),
                        optional(record.bounds, size + 1), optional(record.expected, size));
}

// The verdict, and for a collective that moves data the spec of `rank`'s result and its counts.
nb::tuple compare_records(const std::vector<nb::bytes>& encoded, int rank) {
  std::vector<Record> records;
  for (const nb::bytes& each : encoded) records.push_back(open_record(each, int(encoded.size())));
  const Failure failure = agree(records);
  const Kind kind = records.at(rank).head.kind;
  Array result;
  std::vector<i64> counts;
  const bool receives = failure.outcome != Outcome::mismatch && kind != Kind::barrier &&
                        !is_reduction(kind) && find_result_spec(records, rank, result);
  if (receives && is_joined(kind)) {
    for (const Record& sender : records) counts.push_back(joined_length(sender, rank));
  }
  return nb::make_tuple(failure.outcome, failure.rank,
                        receives ? nb::object(spec_of(result)) : nb::none(), counts);
}

}  // namespace

void read_call(nb::handle source, Call& call, Array& out) {
  // In the order of the tuple's fields.
  call.kind = nb::cast<Kind>(source[0]);
  call.purpose = nb::cast<u8>(source[1]);
  read_buffer(source[2], call.x);
  read_buffer(source[3], out);
  call.op = nb::cast<Op>(source[4]);
  call.root = nb::cast<int>(source[5]);
  call.axis = nb::cast<int>(source[6]);
  call.join_axis = nb::cast<int>(source[7]);
  call.bounds = nb::cast<std::vector<i64>>(source[8]);
  call.expected = nb::cast<std::vector<i64>>(source[9]);
  call.wants_counts = nb::cast<bool>(source[10]);
  call.refused = nb::cast<bool>(source[11]);
  const auto note = nb::cast<nb::bytes>(source[12]);
  call.note.assign(note.c_str(), note.size());
  call.op_name = nb::cast<i64>(source[13]);
}

void bind_records(nb::module_& module) {
  module.def("write_record", &write_record);
  module.def("read_record", &read_record);
  module.def("compare_records", &compare_records);
}

}  // namespace rankmesh
