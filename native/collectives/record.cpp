#include "collectives/record.hpp"

namespace rankmesh {

i64 Record::most_words(const Call& call, const Array& out) {
  return 4 + (call.x ? call.x : out).description_words() + call.bounds.size() +
         call.expected.size();
}

i64* Record::write(i64* words, const Call& call, const Array& out, i64 pool_offset) {
  Head head{call.kind, call.purpose, call.op, 0, u16(call.root), i8(call.axis), i8(call.join_axis)};
  if (call.refused) head.flags |= kRefused;
  i64* next = (call.x ? call.x : out).describe(words + 1);
  const auto add = [&](Flag flag, std::span<const i64> values) {
    if (values.empty()) return;
    head.flags |= flag;
    next = std::ranges::copy(values, next).out;
  };
  if (out && is_joined(call.kind)) {
    add(kOutLength, {&out.shape[call.join_axis], 1});
    if (call.wants_counts) head.flags |= kLooseOut;
  }
  if (pool_offset >= 0) add(kDirect, {&pool_offset, 1});
  add(kBounds, call.bounds);
  add(kExpected, call.expected);
  if (call.op == Op::custom) add(kOpName, {&call.op_name, 1});
  std::memcpy(words, &head, sizeof head);
  return next;
}

}  // namespace rankmesh
