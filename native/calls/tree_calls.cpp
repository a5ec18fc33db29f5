// A blocking all_reduce or reduce of a tree. rankmesh/comm/trees.py has the other calls on trees.
//
// The ranks first gather a "head" from each: a digest of its keys, shapes and dtypes. If the short
// leaves are few they follow the digest, and each rank folds them itself, so a small tree takes one
// collective. Otherwise they are packed into "buckets" of one dtype. A long leaf goes on its own.
//
// Leaves go in the program's own order if all ranks have the same, since their memory mostly lies
// in that order too. Otherwise, and in a head, they are sorted by their paths.
#include "calls/invocation.hpp"
#include "calls/packed_tree.hpp"
#include "calls/small_vector.hpp"
#include "calls/tracers.hpp"
#include "calls/tree.hpp"
#include "calls/tree_leaf.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr i64 kMostBytesOfAllHeads = 16 * kKiB, kMostPrefetchedBytes = 16 * kKiB;

struct TreeHead {
  u64 digest, layout;
};

struct Packing {
  i64 longest_leaf, bucket_bytes;
};
// On one host a copy soon costs more than a collective, and a bucket should stay in the cache.
constexpr Packing kOnOneHost{4 * kKiB, 16 * kKiB}, kAcrossHosts{128 * kKiB, 512 * kKiB};

class TreeReduction {
 public:
  TreeReduction(PlanCache& plans, const Arguments& arguments, Invocation& invocation);

  u64 read(i64 most_bucket_bytes);  // Gives the digest, which is odd.
  // Whether all ranks have that digest. Zero stands for no tree.
  bool compare(u64 digest);
  nb::object reduce();

 private:
  struct Part {
    Tree::Leaf* leaf;
    Operand x;
    const char* data;           // Null if it goes on its own.
    const char* first_element;  // Only to prefetch from.
    Dtype dtype;
    i64 count, first_extent;
    int ndim;

    i64 bytes() const { return count * kItemsize[int(dtype)]; }
  };

  u64 read(Part& part);
  static void sort_by_path(std::span<Part*> parts) {
    std::ranges::sort(parts, {}, [](const Part* part) { return part->leaf->path; });
  }
  void fold_heads();
  void reduce_in_buckets();
  void reduce_one_by_one();
  void reduce_bucket(std::span<Part*> parts);
  nb::object call_plainly(nb::handle x) const;
  template <class Fill>
  void make_result(Part& part, Fill fill);

  PlanCache& plans_;
  const Arguments& arguments_;
  Invocation& invocation_;
  Op op_;
  int root_;  // Negative for all.
  Packing packing_;
  std::optional<Tree> tree_;
  std::vector<Part> parts_;
  std::vector<Part*> short_parts_, long_parts_;
  std::vector<i64> extents_;
  i64 short_bytes_ = 0;
  InlineResult gathered_;
  nb::object plain_call_, gathered_array_;
  std::string_view heads_;
  bool rides_ = false, has_same_layouts_ = true;
};

TreeReduction::TreeReduction(PlanCache& plans, const Arguments& arguments, Invocation& invocation)
    : plans_(plans), arguments_(arguments), invocation_(invocation) {
  invocation.x.array_kind = kTree;
  invocation.plan = plans.find(arguments, invocation.x, Array());
  op_ = invocation.plan->tree_op;
  root_ = invocation.plan->tree_root;
  const bool is_on_one_host = invocation.plan->native_team() && !invocation.plan->span();
  packing_ = is_on_one_host ? kOnOneHost : kAcrossHosts;
}

// Gives a hash of its shape and dtype.
u64 TreeReduction::read(Part& part) {
  nb::object& value = part.leaf->value;
  if (PyBool_Check(value.ptr()) && op_ == Op::sum) value = nb::int_(int(value.is(Py_True)));
  Array array;
  part.x.read(value, plans_.array_limits, array);
  const bool has_kernel = op_ != Op::custom && array.dtype != Dtype::opaque;
  if (has_kernel && !kernels.find_fold(array.dtype, op_)) {
    throw nb::type_error("op does not take the dtype of a leaf");
  }
  const bool is_short = has_kernel && array.bytes() <= packing_.longest_leaf;
  if (is_short && part.x.array_kind == kCuda) part.x.read(value, plans_.limits, array);
  if (is_short && !View(array).contiguous()) {
    const nb::object whole = own(PyBytes_FromStringAndSize(nullptr, array.bytes()));
    View(array).read(0, array.bytes(), PyBytes_AS_STRING(whole.ptr()));
    array.data = PyBytes_AS_STRING(whole.ptr());
    part.x.take_part(part.x.given, whole);
  }
  part.data = !is_short ? nullptr : array.data ? array.data : "";
  part.first_element = array.data;
  part.dtype = array.dtype;
  part.count = array.count();
  part.ndim = array.ndim;
  part.first_extent = extents_.size();
  extents_.insert(extents_.end(), array.shape, array.shape + array.ndim);
  if (is_short) short_bytes_ += round_up(part.bytes(), 8);
  u64 hash = mix(part.leaf->path, u64(array.dtype) << 8 | array.ndim);
  if (array.dtype == Dtype::opaque) hash = mix(hash, std::hash<std::string>{}(array.text));
  for (int axis = 0; axis < array.ndim; ++axis) hash = mix(hash, array.shape[axis]);
  return mix(mix(hash, 0), 0);
}

u64 TreeReduction::read(i64 most_bucket_bytes) {
  const i64 limit = plans_.limits.max_bytes;
  packing_.bucket_bytes = std::min({packing_.bucket_bytes, most_bucket_bytes, limit});
  Tree& tree = tree_.emplace(arguments_[Role::x]);
  parts_.reserve(tree.leaves.size());
  extents_.reserve(2 * tree.leaves.size());
  u64 digest = tree.hollows;
  for (Tree::Leaf& leaf : tree.leaves) {
    Part& part = parts_.emplace_back(&leaf);
    digest += read(part);
    std::vector<Part*>& parts = part.data ? short_parts_ : long_parts_;
    if (parts.empty()) parts.reserve(tree.leaves.size());
    parts.push_back(&part);
  }
  tree.require_distinct_paths();
  const i64 most_bytes =
      std::min(kMostBytesOfAllHeads, limit - i64(sizeof(TreeHead)) * plans_.size);
  rides_ = short_bytes_ * plans_.size <= most_bytes;
  if (rides_) sort_by_path(short_parts_);
  return mix(digest, u64(op_) << 32 | u32(root_)) | 1;
}

bool TreeReduction::compare(u64 digest) {
  const TreeHead own_head{digest, digest ? tree_->layout : 0};
  const bool has_leaves = digest && rides_;
  const i64 bytes = sizeof(TreeHead) + (has_leaves ? short_bytes_ : 0);
  const nb::object head = own(PyBytes_FromStringAndSize(nullptr, bytes));
  char* next = PyBytes_AS_STRING(head.ptr());
  std::memcpy(std::exchange(next, next + sizeof(TreeHead)), &own_head, sizeof(TreeHead));
  for (const Part* part : has_leaves ? short_parts_ : std::span<Part*>()) {
    const i64 padded = round_up(part->bytes(), 8);
    if (padded > part->bytes()) std::memset(next + padded - 8, 0, 8);
    copy_bytes(std::exchange(next, next + padded), part->data, part->bytes());
  }
  Call call;
  invocation_.plan->fill(call);
  invocation_.x.array_kind = kNumpy;
  invocation_.x.take_pickle(head, call.x);
  invocation_.bytes = bytes;
  start_on_arrays(invocation_, call, gathered_);
  if (invocation_.is_immediate()) {
    heads_ = invocation_.pickled_result({});
  } else {
    Memory memory;
    read_memory(gathered_array_ = invocation_.finish(), memory);
    heads_ = {memory.data, size_t(memory.bytes)};
  }
  if (std::ssize(heads_) != bytes * plans_.size) return false;
  for (int rank = 0; rank < plans_.size; ++rank) {
    const auto theirs = read_as<TreeHead>(heads_.data() + rank * bytes);
    if (theirs.digest != digest) return false;
    has_same_layouts_ &= theirs.layout == own_head.layout;
  }
  return digest != 0;
}

// `fill` writes the result's elements.
template <class Fill>
void TreeReduction::make_result(Part& part, Fill fill) {
  Array result;
  result.dtype = folded_dtype(part.dtype, op_);
  result.itemsize = kItemsize[int(result.dtype)];
  result.ndim = part.ndim;
  result.array_kind = part.x.array_kind;
  std::copy_n(extents_.data() + part.first_extent, part.ndim, result.shape);
  invocation_.x = std::move(part.x);
  part.leaf->value = make_leaf(invocation_, result, fill);
}

void TreeReduction::fold_heads() {
  const int size = plans_.size;
  SmallVector<const char*, 16> sources;
  sources.make(size);
  for (int rank = 0; rank < size; ++rank) {
    sources[rank] = heads_.data() + rank * (sizeof(TreeHead) + short_bytes_) + sizeof(TreeHead);
  }
  for (Part* each : short_parts_) {
    Part& part = *each;
    make_result(part, [&](char* to) {
      if (part.count > 0)
        kernels.find_fold(part.dtype, op_)(to, sources.begin(), size, 0, part.count);
    });
    for (const char*& source : sources) source += round_up(part.bytes(), 8);
  }
}

nb::object TreeReduction::call_plainly(nb::handle x) const {
  const nb::handle op = arguments_[Role::op];
  return root_ < 0 ? call_python(plain_call_, x, op) : call_python(plain_call_, x, op, root_);
}

void TreeReduction::reduce_bucket(std::span<Part*> parts) {
  Array bucket;
  bucket.dtype = parts[0]->dtype;
  bucket.ndim = 1;
  bucket.shape[0] = 0;
  for (const Part* part : parts) bucket.shape[0] += part->count;
  const nb::object packed = make_ndarray(dtype_of(bucket), bucket);
  for (char* next = bucket.data; const Part* part : parts) {
    copy_bytes(std::exchange(next, next + part->bytes()), part->data, part->bytes());
  }
  const nb::object reduced = call_plainly(packed);
  if (reduced.is_none()) return;
  read_array(reduced, bucket);
  for (const char* next = bucket.data; Part* part : parts) {
    const i64 bytes = part->count * bucket.itemsize;
    make_result(*part, [&](char* to) { copy_bytes(to, std::exchange(next, next + bytes), bytes); });
  }
}

void TreeReduction::reduce_in_buckets() {
  if (!has_same_layouts_) sort_by_path(short_parts_);
  if (!std::ranges::is_sorted(short_parts_, {}, &Part::dtype)) {
    std::ranges::stable_sort(short_parts_, {}, &Part::dtype);
  }
  for (auto first = short_parts_.begin(), end = short_parts_.end(); first != end;) {
    auto beyond = first + 1;
    for (i64 bytes = (*first)->bytes(); beyond != end && (*beyond)->dtype == (*first)->dtype &&
                                        (bytes += (*beyond)->bytes()) <= packing_.bucket_bytes;) {
      ++beyond;
    }
    reduce_bucket({std::exchange(first, beyond), beyond});
  }
}

// Fetching the next leaf meanwhile makes up for the time that it took to read the tree.
void TreeReduction::reduce_one_by_one() {
  if (!has_same_layouts_) sort_by_path(long_parts_);
  for (auto each = long_parts_.begin(); each != long_parts_.end();) {
    nb::object& value = (*each)->leaf->value;
    if (++each != long_parts_.end() && (*each)->bytes() <= kMostPrefetchedBytes) {
      const Part& next = **each;
      for (i64 at = 0; at < next.bytes(); at += kLine)
        __builtin_prefetch(next.first_element + at, 0, 2);
    }
    value = call_plainly(value);
  }
}

nb::object TreeReduction::reduce() {
  const bool receives = root_ < 0 || root_ == plans_.rank;
  if (!rides_ || !long_parts_.empty()) {
    const nb::handle comm = arguments_.raw[0];
    plain_call_ = root_ < 0 ? attribute<"all_reduce">(comm) : attribute<"reduce">(comm);
  }
  try {
    if (!rides_) reduce_in_buckets();
    reduce_one_by_one();
  } catch (const std::exception&) {
    nb::python_error error = current_error();
    // All ranks refuse a leaf alike. After anything else, they would not be in step.
    if (!error.matches(PyExc_TypeError)) call_method<"_break">(arguments_.raw[0], error.value());
    throw error;
  }
  if (!receives) return nb::none();
  if (rides_) fold_heads();
  return tree_->rebuild();
}

nb::object leave_to_python(const Arguments& arguments, const Invocation& invocation,
                           nb::handle error) {
  const auto at = [&](Role role) { return nb::handle(arguments[role]); };
  return callback<"call_on_tree">(nb::handle(arguments.raw[0]), at(Role::kind), at(Role::x),
                                  at(Role::op), at(Role::root), at(Role::out), invocation.is_async,
                                  error);
}

bool may_be_traced(const Tree& tree) {
  return is_jax_imported() && !std::ranges::all_of(tree.leaves, [](const Tree::Leaf& leaf) {
           PyObject* const value = leaf.value.ptr();
           return PyFloat_CheckExact(value) || PyLong_Check(value) || is_ndarray(value) ||
                  is_numpy_scalar(value);
         });
}

}  // namespace

nb::object call_on_tree(PlanCache& plans, const Arguments& arguments, Invocation& invocation) {
  const nb::handle comm = arguments.raw[0], x = arguments[Role::x], op = arguments[Role::op];
  if (invocation.is_async || arguments[Role::out] != Py_None)
    return leave_to_python(arguments, invocation, {});
  std::optional<TreeReduction> reduction;
  u64 digest;
  try {
    digest = reduction.emplace(plans, arguments, invocation).read(INT64_MAX);
  } catch (const std::exception&) {
    return leave_to_python(arguments, invocation, current_error().value());
  }
  if (!reduction->compare(digest))
    callback<"report_trees">(comm, x, op, nb::handle(arguments[Role::root]));
  return reduction->reduce();
}

nb::object call_on_known_tree(PlanCache& plans, const Arguments& arguments,
                              Invocation& invocation) {
  TreeReduction reduction(plans, arguments, invocation);
  u64 digest = 0;
  if (arguments[Role::x] != Py_NotImplemented) try {
      digest = reduction.read(nb::cast<i64>(nb::handle(arguments[Role::counts])));
    } catch (const std::exception&) {
      if (nb::python_error error = current_error(); !error.matches(PyExc_Exception)) throw error;
    }
  if (arguments[Role::tag] == Py_None) return nb::int_(digest);
  const bool is_known = digest == nb::cast<u64>(nb::handle(arguments[Role::tag]));
  return reduction.compare(is_known ? digest : 0) ? reduction.reduce()
                                                  : nb::borrow(Py_NotImplemented);
}

nb::object pack_for_broadcast(PlanCache& plans, const Arguments& arguments, Invocation& invocation,
                              nb::object& packed) {
  const nb::handle x = arguments[Role::x];
  if (arguments[Role::out] == Py_None) try {
      auto tree = std::make_shared<Tree>(x);
      if (!may_be_traced(*tree) || callback<"is_traced_tree">(x).is(Py_False)) {
        i64 root;
        const bool is_root = read_integer(arguments[Role::root], root) && root == plans.rank;
        packed = is_root ? pack_tree(*tree, plans.limits) : nb::none();
        if (!invocation.is_async) invocation.tree = std::move(tree);
        return {};
      }
    } catch (const std::exception&) {
      return leave_to_python(arguments, invocation, current_error().value());
    }
  return leave_to_python(arguments, invocation, {});
}

}  // namespace rankmesh
