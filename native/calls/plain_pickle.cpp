#include "calls/plain_pickle.hpp"

#include "calls/operand.hpp"
#include "python/callbacks.hpp"

namespace rankmesh {
namespace {

constexpr int kLongestPlainPickle = 2048, kMostMemoized = 128, kTallestStack = 256;
constexpr int kPickleHeadBytes = 11, kShortestFrame = 4;

// As the module pickletools names them.
enum Opcode : u8 {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kShortBinBytes = 'C',
  kBinFloat = 'G',
  kBinInt = 'J',
  kBinInt1 = 'K',
  kBinInt2 = 'M',
  kNone = 'N',
  kEmptyList = ']',
  kAppend = 'a',
  kAppends = 'e',
  kBinGet = 'h',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProto = 0x80,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kNewTrue = 0x88,
  kNewFalse = 0x89,
  kLong1 = 0x8a,
  kShortBinUnicode = 0x8c,
  kMemoize = 0x94,
  kFrame = 0x95,
};

class PickleWriter {
 public:
  PickleWriter() {}  // Not zeroed.

  nb::object run(PyObject* object);

 private:
  bool write(PyObject* object, int depth);
  void write_integer(i64 value);
  bool write_text(Opcode opcode, const void* text, Py_ssize_t length);
  bool write_items(PyObject* sequence, int depth);
  bool write_dict(PyObject* dict, int depth);
  bool put(u8 byte) { return *next_++ = char(byte), true; }
  void put_bytes(const void* from, size_t bytes) {
    std::memcpy(std::exchange(next_, next_ + bytes), from, bytes);
  }
  bool memoize(PyObject* object) {
    if (memoized_ == kMostMemoized) return false;
    memo_[memoized_++] = object;
    return put(kMemoize);
  }
  bool is_memoized(PyObject* object) const {
    return std::find(memo_, memo_ + memoized_, object) != memo_ + memoized_;
  }

  static constexpr int kDeepest = 16;
  char buffer_[kLongestPlainPickle + 256 + 4 * kDeepest + 16];  // With room for what is begun.
  char* next_ = buffer_ + kPickleHeadBytes;
  PyObject* memo_[kMostMemoized];
  int memoized_ = 0;
};

void PickleWriter::write_integer(i64 value) {
  const int bytes = 0 <= value && value < 0x10000 ? 1 + (value >= 0x100)
                    : value == i32(value) ? 4
                                          : std::bit_width(u64(value < 0 ? ~value : value)) / 8 + 1;
  put(bytes == 1 ? kBinInt1 : bytes == 2 ? kBinInt2 : bytes == 4 ? kBinInt : kLong1);
  if (bytes > 4) put(bytes);
  put_bytes(&value, bytes);
}

bool PickleWriter::write_text(Opcode opcode, const void* text, Py_ssize_t length) {
  if (length > 0xff) return false;
  put(opcode);
  put(length);
  put_bytes(text, length);
  return true;
}

bool PickleWriter::write_items(PyObject* sequence, int depth) {
  PyObject** const items = PySequence_Fast_ITEMS(sequence);
  return std::all_of(items, items + PySequence_Fast_GET_SIZE(sequence),
                     [&](PyObject* item) { return write(item, depth + 1); });
}

bool PickleWriter::write_dict(PyObject* dict, int depth) {
  const Py_ssize_t length = PyDict_GET_SIZE(dict);
  if (length > 1) put(kMark);
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
    if (!write(key, depth + 1) || !write(value, depth + 1)) return false;
  }
  return length == 0 || put(length > 1 ? kSetItems : kSetItem);
}

bool PickleWriter::write(PyObject* object, int depth) {
  if (next_ - buffer_ > kLongestPlainPickle || depth > kDeepest) return false;
  if (object == Py_None) return put(kNone);
  if (PyBool_Check(object)) return put(object == Py_True ? kNewTrue : kNewFalse);
  if (i64 value; PyLong_CheckExact(object)) {
    return read_integer(object, value) && (write_integer(value), true);
  }
  if (PyFloat_CheckExact(object)) {
    const u64 big_endian = __builtin_bswap64(std::bit_cast<u64>(PyFloat_AS_DOUBLE(object)));
    return put(kBinFloat), put_bytes(&big_endian, sizeof big_endian), true;
  }
  if (PyObject** const known = std::find(memo_, memo_ + memoized_, object);
      known != memo_ + memoized_) {
    return put(kBinGet), put(known - memo_);
  }
  if (PyUnicode_CheckExact(object)) {
    return PyUnicode_IS_ASCII(object) &&
           write_text(kShortBinUnicode, PyUnicode_DATA(object), PyUnicode_GET_LENGTH(object)) &&
           memoize(object);
  }
  if (PyBytes_CheckExact(object)) {
    return write_text(kShortBinBytes, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object)) &&
           memoize(object);
  }
  if (PyDict_CheckExact(object))
    return put(kEmptyDict) && memoize(object) && write_dict(object, depth);
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) return false;
  const Py_ssize_t length = PySequence_Fast_GET_SIZE(object);
  if (length >= kTallestStack) return false;
  if (PyList_CheckExact(object)) {
    return put(kEmptyList) && memoize(object) && (length < 2 || put(kMark)) &&
           write_items(object, depth) && (length == 0 || put(length > 1 ? kAppends : kAppend));
  }
  if (length == 0) return put(kEmptyTuple);
  // A tuple that has been memoized meanwhile holds itself.
  return (length < 4 || put(kMark)) && write_items(object, depth) && !is_memoized(object) &&
         put(length < 4 ? kTuple1 + length - 1 : +kTuple) && memoize(object);
}

nb::object PickleWriter::run(PyObject* object) {
  if (!write(object, 0)) return {};
  put(kStop);
  const u64 framed = next_ - buffer_ - kPickleHeadBytes;
  char* const start = framed < kShortestFrame ? buffer_ + kPickleHeadBytes - 2 : buffer_;
  if (start == buffer_) {
    start[2] = char(kFrame);
    std::memcpy(start + 3, &framed, sizeof framed);
  }
  start[0] = char(kProto);
  start[1] = 5;
  return own(PyBytes_FromStringAndSize(start, next_ - start));
}

class PickleReader {
 public:
  explicit PickleReader(std::string_view data) : next_(data.begin()), end_(data.end()) {}
  ~PickleReader() {
    drop_above(0);
    while (memoized_ > 0) Py_DECREF(memo_[--memoized_]);
  }

  nb::object run();

 private:
  bool step(Opcode opcode);
  bool read_integer(int bytes, bool is_signed);
  bool make_tuple(int first);
  bool add_items(int first, bool to_dict);
  const char* take(Py_ssize_t bytes) {  // Null past the end.
    return bytes <= end_ - next_ ? std::exchange(next_, next_ + bytes) : nullptr;
  }
  int take_byte() { return next_ < end_ ? u8(*next_++) : kLongestPlainPickle * 2; }
  int pop_mark() { return marked_ > 0 ? marks_[--marked_] : -1; }
  bool push(PyObject* made) {
    if (!made) return PyErr_Clear(), false;  // The pickle module will meet the same error.
    return stack_[height_++] = made, true;
  }
  void drop_above(int height) {
    while (height_ > height) Py_DECREF(stack_[--height_]);
  }

  const char *next_, *const end_;
  PyObject *stack_[kTallestStack], *memo_[kMostMemoized];
  int marks_[kMostMemoized];
  int height_ = 0, memoized_ = 0, marked_ = 0;
};

bool PickleReader::read_integer(int bytes, bool is_signed) {
  const char* const from = 0 < bytes && bytes <= 8 ? take(bytes) : nullptr;
  if (!from) return false;
  i64 value = is_signed && i8(from[bytes - 1]) < 0 ? -1 : 0;
  std::memcpy(&value, from, bytes);
  return push(PyLong_FromLongLong(value));
}

bool PickleReader::make_tuple(int first) {
  PyObject* const tuple = 0 <= first && first <= height_ ? PyTuple_New(height_ - first) : nullptr;
  for (; tuple && height_ > first; --height_)
    PyTuple_SET_ITEM(tuple, height_ - 1 - first, stack_[height_ - 1]);
  return push(tuple);
}

bool PickleReader::add_items(int first, bool to_dict) {
  if (first < 1 || first > height_) return false;
  PyObject* const target = stack_[first - 1];
  if (to_dict ? !PyDict_CheckExact(target) || (height_ - first) % 2 : !PyList_CheckExact(target))
    return false;
  for (int at = first; at < height_; at += 1 + to_dict) {
    const int failed = to_dict ? PyDict_SetItem(target, stack_[at], stack_[at + 1])
                               : PyList_Append(target, stack_[at]);
    if (failed) return PyErr_Clear(), false;
  }
  drop_above(first);
  return true;
}

bool PickleReader::step(Opcode opcode) {
  switch (opcode) {
    case kProto:
      return take_byte() <= 5;
    case kFrame: {
      const char* const length = take(8);
      return length && read_as<i64>(length) == end_ - next_;
    }
    case kMark:
      return marked_ < kMostMemoized && (marks_[marked_++] = height_, true);
    case kMemoize:
      return height_ > 0 && memoized_ < kMostMemoized &&
             (memo_[memoized_++] = Py_NewRef(stack_[height_ - 1]));
    case kBinGet: {
      const int index = take_byte();
      return index < memoized_ && push(Py_NewRef(memo_[index]));
    }
    case kNone:
      return push(Py_NewRef(Py_None));
    case kNewTrue:
    case kNewFalse:
      return push(PyBool_FromLong(opcode == kNewTrue));
    case kBinInt1:
    case kBinInt2:
      return read_integer(1 + (opcode == kBinInt2), false);
    case kBinInt:
    case kLong1:
      return read_integer(opcode == kBinInt ? 4 : take_byte(), true);
    case kBinFloat: {
      const char* const from = take(8);
      return from &&
             push(PyFloat_FromDouble(std::bit_cast<double>(__builtin_bswap64(read_as<u64>(from)))));
    }
    case kShortBinUnicode:
    case kShortBinBytes: {
      const int length = take_byte();
      const char* const text = take(length);
      const auto make =
          opcode == kShortBinBytes ? PyBytes_FromStringAndSize : PyUnicode_FromStringAndSize;
      return text && push(make(text, length));
    }
    case kEmptyList:
      return push(PyList_New(0));
    case kEmptyDict:
      return push(PyDict_New());
    case kEmptyTuple:
      return make_tuple(height_);
    case kTuple1:
    case kTuple2:
    case kTuple3:
      return make_tuple(height_ - 1 - (opcode - kTuple1));
    case kTuple:
      return make_tuple(pop_mark());
    case kAppend:
    case kAppends:
      return add_items(opcode == kAppend ? height_ - 1 : pop_mark(), false);
    case kSetItem:
    case kSetItems:
      return add_items(opcode == kSetItem ? height_ - 2 : pop_mark(), true);
    default:
      return false;
  }
}

nb::object PickleReader::run() {
  while (next_ < end_ && height_ < kTallestStack) {
    const auto opcode = Opcode(*next_++);
    if (opcode == kStop) return height_ == 1 && marked_ == 0 ? nb::borrow(stack_[0]) : nb::object();
    if (!step(opcode)) break;
  }
  return {};
}

}  // namespace

nb::object write_plain_pickle(nb::handle object) { return PickleWriter().run(object.ptr()); }

nb::object read_plain_pickle(std::string_view data) {
  return data.size() <= kLongestPlainPickle ? PickleReader(data).run() : nb::object();
}

}  // namespace rankmesh
