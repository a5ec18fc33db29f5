#include "collectives/record.hpp"

namespace rankmesh {

i64 Record::most_words(const Call& call, const Array& out) {
  return 4 + (call.x ? call.x : out).description_words() + call.bounds.size() +
         call.expected.size();
}

i64* Record::write(i64* words, const Call& call, const Array& out, Source source) {
  Head head{call.kind, call.purpose, call.op, 0, u16(call.root), i8(call.axis), i8(call.join_axis)};
  if (call.refused) head.flags |= kRefused;
  i64* next = (call.x ? call.x : out).describe(words + 1);
  if (out && is_joined(call.kind)) {
    head.flags |= call.wants_counts ? kOutLength | kLooseOut : kOutLength;
    *next++ = out.shape[call.join_axis];
  }
  if (source) {
    head.flags |= kDirect;
    *next++ = source.word();
  }
  if (!call.bounds.empty()) {
    head.flags |= kBounds;
    next = std::ranges::copy(call.bounds, next).out;
  }
  if (!call.expected.empty()) {
    head.flags |= kExpected;
    next = std::ranges::copy(call.expected, next).out;
  }
  if (call.op == Op::custom) {
    head.flags |= kOpName;
    *next++ = call.op_name;
  }
  std::memcpy(words, &head, sizeof head);
  return next;
}

}  // namespace rankmesh
