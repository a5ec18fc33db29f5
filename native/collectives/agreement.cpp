#include "collectives/agreement.hpp"

namespace rankmesh {
namespace {

constexpr int kNoAxis = -1;

// The one axis along which the ranks' arrays may differ.
int free_axis(const Record::Head& head) {
  return is_joined(head.kind) ? head.join_axis : head.kind == Kind::scatter ? head.axis : kNoAxis;
}

bool same_spec(Description a, Description b, int free_axis) {
  if (a.dtype() != b.dtype() || a.ndim() != b.ndim() || a.text() != b.text()) return false;
  for (int axis = 0; axis < a.ndim(); ++axis) {
    if (axis != free_axis && a.shape()[axis] != b.shape()[axis]) return false;
  }
  return true;
}

bool same_cut(const Record& a, const Record& b, int size) {
  if (!a.bounds && !b.bounds) return true;
  for (int index = 1; index <= size; ++index) {
    if (a.bound(index) != b.bound(index)) return false;
  }
  return true;
}

bool matches(const Record& record, int rank, const Record& model, int size) {
  const Record::Head &head = record.head, &wanted = model.head;
  // A rank with no array cannot resolve a negative axis by itself.
  const int axis = head.axis < 0 ? head.axis + model.array.ndim() : head.axis;
  if (record.has(Record::kRefused) || head.kind != wanted.kind || head.purpose != wanted.purpose ||
      head.op != wanted.op || head.root != wanted.root || axis != wanted.axis ||
      head.join_axis != wanted.join_axis || (record.op_name && *record.op_name != *model.op_name)) {
    return false;
  }
  if (record.has_array() && !same_spec(record.array, model.array, free_axis(wanted))) return false;
  if (head.kind == Kind::scatter) {
    if (record.bounds && !same_cut(record, model, size)) return false;
    return rank == head.root || !record.has_array() ||
           record.array.shape()[axis] == model.piece_length(rank);
  }
  const bool cut_alike = head.kind == Kind::reduce_scatter ||
                         (head.kind == Kind::all_to_all && head.axis != head.join_axis);
  return !cut_alike || same_cut(record, model, size);
}

i64 total_length(Records records, int receiver) {
  i64 total = 0;
  for (const Record& sender : records) total += joined_length(sender, receiver);
  return total;
}

Failure check_joins(Records records) {
  const int size = int(records.size());
  const Record& first = records[0];
  const int axis = first.head.join_axis;
  // These two cases keep the usual calls linear in the rank count.
  const bool same_for_all = first.head.kind != Kind::all_to_all || first.head.axis != axis;
  const bool even = !same_for_all && std::ranges::all_of(records, [&](const Record& record) {
    return !record.bounds && record.array.shape()[axis] == first.array.shape()[axis];
  });
  const i64 common = same_for_all ? total_length(records, 0) : 0;
  for (int rank = 0; rank < size; ++rank) {
    const Record& record = records[rank];
    const i64 even_length = even && record.expected ? first.piece_length(rank) : 0;
    for (int sender = 0; record.expected && sender < size; ++sender) {
      if (record.expected[sender] != (even ? even_length : joined_length(records[sender], rank))) {
        return {Outcome::mismatch};
      }
    }
    if (!record.out_length) continue;
    const i64 total = same_for_all ? common
                      : even       ? size * first.piece_length(rank)
                                   : total_length(records, rank);
    if (record.has(Record::kLooseOut) ? *record.out_length < total : *record.out_length != total) {
      return {Outcome::size_mismatch, rank};
    }
  }
  return {};
}

}  // namespace

Failure agree(Records records) {
  const int size = int(records.size());
  const Record::Head& first = records[0].head;
  const int leader = is_from_root(first.kind) ? first.root : 0;
  const Record& model = records[leader];
  // The leader goes first: until it is known to be the root, its array cannot be relied on.
  if (model.head.root != first.root || model.head.kind != first.kind ||
      model.has(Record::kRefused)) {
    return {Outcome::mismatch};
  }
  for (int rank = 0; rank < size; ++rank) {
    if (rank != leader && !matches(records[rank], rank, model, size)) return {Outcome::mismatch};
  }
  return is_joined(first.kind) ? check_joins(records) : Failure{};
}

i64 joined_length(const Record& sender, int receiver) {
  const Record::Head& head = sender.head;
  return head.kind == Kind::all_to_all && head.axis == head.join_axis
             ? sender.piece_length(receiver)
             : sender.array.shape()[head.join_axis];
}

bool find_result_spec(Records records, int rank, Array& result) {
  const Record::Head& head = records[rank].head;
  if (head.kind == Kind::gather && rank != head.root) return false;
  const Record& model = records[is_from_root(head.kind) ? head.root : rank];
  result.take_spec(model.array);
  if (is_cut(head.kind)) result.shape[model.head.axis] = model.piece_length(rank);
  if (is_joined(head.kind)) result.shape[head.join_axis] = total_length(records, rank);
  return true;
}

}  // namespace rankmesh
