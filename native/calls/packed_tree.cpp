#include "calls/packed_tree.hpp"

#include "calls/pickling.hpp"
#include "calls/plain_pickle.hpp"
#include "calls/small_vector.hpp"
#include "calls/tree_leaf.hpp"

namespace rankmesh {
namespace {

constexpr i64 kLongestCopiedLeaf = 4 * kKiB;  // A longer one is a view of what has arrived.
constexpr i64 kViewAlignment = 16;
constexpr size_t kFewLeaves = 16;

struct PackedHead {
  u64 digest;
  i64 leaves, pickle_bytes;
};

// Where one leaf lies, as offsets. Its path is the word at `start`, and its description follows.
struct LeafExtent {
  LeafExtent() {}
  LeafExtent(i64 start, Description description)
      : start(start),
        bytes(description.bytes()),
        is_view(bytes > kLongestCopiedLeaf || description.dtype() == Dtype::opaque),
        data(round_up(start + 8 + description.words().size_bytes(), is_view ? kViewAlignment : 8)) {
  }

  i64 end() const { return round_up(data + bytes, 8); }

  i64 start, bytes;
  bool is_view;
  i64 data;
};

i64 start_of_leaves(const PackedHead& head) { return round_up(sizeof head + head.pickle_bytes, 8); }

u64 digest_of_keys(const Tree& tree) {
  u64 digest = tree.hollows + (tree.is_plain ? 0 : tree.hash_static_data());
  for (const Tree::Leaf& leaf : tree.leaves) digest += leaf.path;
  return digest;
}

// It is empty if the containers cannot be pickled, since the receivers may have their own. A loop
// sends the same few sets of keys, so short pickles are kept.
nb::object pickle_containers(const Tree& tree) {
  static std::pair<u64, PyObject*> kept[16];  // Under the GIL.
  auto& [layout, pickle] = kept[tree.layout % std::size(kept)];
  if (tree.is_plain && pickle && layout == tree.layout) return nb::borrow(pickle);
  const nb::object containers = tree.rebuild(nb::int_(0));
  const nb::object plain = write_plain_pickle(containers);
  if (!plain.is_valid()) return callback<"pickle_containers">(containers);
  if (tree.is_plain) {
    layout = tree.layout;
    Py_XSETREF(pickle, plain.inc_ref().ptr());
  }
  return plain;
}

// A leaf that has been read. An Array is a kilobyte, so one is kept only for its strides.
struct LeafSource {
  Operand x;
  LeafExtent extent;
  size_t first_word;  // Of its description.
  const char* data;
  std::unique_ptr<Array> strided;
};

}  // namespace

nb::object pack_tree(const Tree& tree, Limits limits) {
  tree.require_distinct_paths();
  const nb::object containers = pickle_containers(tree);
  const PackedHead head{digest_of_keys(tree), std::ssize(tree.leaves),
                        PyBytes_GET_SIZE(containers.ptr())};
  SmallVector<LeafSource, kFewLeaves> sources;
  sources.make(head.leaves);
  std::vector<i64> words;
  words.reserve(3 * head.leaves);
  i64 end = start_of_leaves(head);
  for (const Tree::Leaf* leaf = tree.leaves.data(); LeafSource& source : sources) {
    Array array;
    source.x.read(leaf++->value, limits, array);
    words.resize((source.first_word = words.size()) + array.description_words());
    array.describe(&words[source.first_word]);
    source.extent = {end, Description(&words[source.first_word])};
    source.data = array.data;
    if (array.ndim > 0 && !View(array).contiguous())
      source.strided = std::make_unique<Array>(array);
    end = source.extent.end();
  }
  if (end > limits.max_bytes) raise_from_callback<"oversized_tree">(end, limits.max_bytes);

  Array whole;
  whole.dtype = Dtype::uint8;
  whole.ndim = 1;
  whole.shape[0] = end;
  const nb::object packed = make_ndarray(dtype_of(whole), whole);
  // So that padding sends no stale memory. None is longer than a word.
  const auto clear_word_before = [&](i64 offset) { std::memset(whole.data + offset - 8, 0, 8); };
  clear_word_before(start_of_leaves(head));
  std::memcpy(whole.data, &head, sizeof head);
  std::memcpy(whole.data + sizeof head, PyBytes_AS_STRING(containers.ptr()), head.pickle_bytes);
  for (const Tree::Leaf* leaf = tree.leaves.data(); const LeafSource& source : sources) {
    const LeafExtent& extent = source.extent;
    clear_word_before(extent.data);
    clear_word_before(extent.end());
    i64* const start = reinterpret_cast<i64*>(whole.data + extent.start);
    *start = leaf++->path;
    std::ranges::copy(Description(&words[source.first_word]).words(), start + 1);
    if (extent.bytes == 0) continue;
    source.strided ? View(*source.strided).read(0, extent.bytes, whole.data + extent.data)
                   : copy_bytes(whole.data + extent.data, source.data, extent.bytes);
  }
  return packed;
}

nb::object unpack_tree(nb::handle packed, nb::handle like, std::shared_ptr<Tree> tree) {
  Memory memory;
  if (!read_memory(packed, memory)) throw nb::type_error("expected a tree's bytes");
  const auto head = read_as<PackedHead>(memory.data);
  if (like && !tree) tree = std::make_shared<Tree>(like);
  const bool is_alike = like && digest_of_keys(*tree) == head.digest;
  if (!is_alike && head.pickle_bytes == 0) {
    throw nb::type_error(
        "the root's tree has a container that cannot be pickled; pass a tree with the same keys as "
        "x on every rank");
  }
  if (!is_alike) {
    tree = std::make_shared<Tree>(
        unpickle({memory.data + sizeof head, size_t(head.pickle_bytes)}, {}));
  }

  const auto changed = [] {
    return nb::type_error("a key or a container of the root's tree has changed in being pickled");
  };
  if (std::ssize(tree->leaves) != head.leaves) throw changed();
  std::vector<Tree::Leaf*> by_path;  // Only if its order is not the root's.
  const auto find_leaf = [&](i64 index, u64 path) {
    if (tree->leaves[index].path == path) return &tree->leaves[index];
    if (by_path.empty()) {
      for (Tree::Leaf& leaf : tree->leaves) by_path.push_back(&leaf);
      std::ranges::sort(by_path, {}, &Tree::Leaf::path);
    }
    const auto found = std::ranges::lower_bound(by_path, path, {}, &Tree::Leaf::path);
    if (found == by_path.end() || (*found)->path != path) throw changed();
    return *found;
  };

  Invocation maker(false);
  for (i64 index = 0, start = start_of_leaves(head); index < head.leaves; ++index) {
    const i64* const words = reinterpret_cast<const i64*>(memory.data + start);
    nb::object& value = find_leaf(index, words[0])->value;
    const Description description(words + 1);
    const LeafExtent extent(start, description);
    char* const data = memory.data + extent.data;
    Array array;
    array.take_spec(description);
    if (is_alike) maker.x.classify(value);
    if (extent.is_view) {
      array.lay_over(data);
      Operand made;
      made.holder = wrap_view(array, packed);
      Block none;
      value = maker.fresh_result(made, array, none);
    } else {
      value = make_leaf(maker, array, [&](char* to) { copy_bytes(to, data, extent.bytes); });
    }
    start = extent.end();
  }
  return tree->rebuild();
}

}  // namespace rankmesh
