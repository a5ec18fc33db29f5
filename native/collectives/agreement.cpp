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

bool holds(const Record& record, i64 total) {
  if (!record.out_length) return true;
  return record.has(Record::kLooseOut) ? *record.out_length >= total : *record.out_length == total;
}

bool expects_what_is_sent(Records records, int rank) {
  const i64* const expected = records[rank].expected;
  for (size_t sender = 0; expected && sender < records.size(); ++sender) {
    if (expected[sender] != joined_length(records[sender], rank)) return false;
  }
  return true;
}

}  // namespace

Failure check_joins(Records records) {
  const int size = int(records.size());
  const Record& first = records[0];
  if (!is_joined(first.head.kind)) return {};
  const int axis = first.head.join_axis;
  // These two cases keep the usual calls linear in the rank count.
  const bool same_for_all = first.head.kind != Kind::all_to_all || first.head.axis != axis;
  const bool even = !same_for_all && std::ranges::all_of(records, [&](const Record& record) {
    return !record.bounds && record.array.shape()[axis] == first.array.shape()[axis];
  });
  const i64 common = same_for_all ? total_length(records, 0) : 0;
  for (int rank = 0; rank < size; ++rank) {
    if (!expects_what_is_sent(records, rank)) return {Outcome::mismatch};
    if (!records[rank].out_length) continue;
    const i64 total = same_for_all ? common
                      : even       ? size * first.piece_length(rank)
                                   : total_length(records, rank);
    if (!holds(records[rank], total)) return {Outcome::size_mismatch, rank};
  }
  return {};
}

bool are_joins_quadratic(Records records) {
  return records[0].head.kind == Kind::all_to_all &&
         std::ranges::any_of(records,
                             [](const Record& each) { return each.expected || each.out_length; });
}

bool check_join(Records records, int rank) {
  return expects_what_is_sent(records, rank) && holds(records[rank], total_length(records, rank));
}

bool matches_itself(const Record& record) {
  const Record::Head& head = record.head;
  if (record.has(Record::kRefused) || head.kind == Kind::scatter) return false;
  if (!is_joined(head.kind)) return true;
  if (head.kind == Kind::all_to_all &&
      (record.bounds || record.array.shape()[head.axis] % record.size() != 0)) {
    return false;
  }
  const i64 length = joined_length(record, 0);
  const auto is_sent = [&](i64 expected) { return expected == length; };
  return holds(record, length * record.size()) &&
         (!record.expected ||
          std::all_of(record.expected, record.expected + record.size(), is_sent));
}

bool do_calls_match(Records records) {
  const int size = int(records.size());
  const Record::Head& first = records[0].head;
  const int leader = is_from_root(first.kind) ? first.root : 0;
  const Record& model = records[leader];
  // The leader goes first: until it is known to be the root, its array cannot be relied on.
  if (model.head.root != first.root || model.head.kind != first.kind ||
      model.has(Record::kRefused)) {
    return false;
  }
  for (int rank = 0; rank < size; ++rank) {
    if (rank != leader && !matches(records[rank], rank, model, size)) return false;
  }
  return true;
}

Failure agree(Records records) {
  return do_calls_match(records) ? check_joins(records) : Failure{Outcome::mismatch};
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
