#include "calls/packed_tree.hpp"

#include "calls/invocation.hpp"
#include "calls/pickling.hpp"
#include "calls/plain_pickle.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr i64 kLongestCopiedLeaf = 4 * kKiB;  // A longer one is a view of what has arrived.
constexpr i64 kLeafAlignment = 16;

struct PackedHead {
  u64 digest;
  i64 leaves, pickle_bytes;
};

struct PackedEntry {
  u64 path;
  i64 description, data;  // Offsets.
};

u64 digest_of_keys(const Tree& tree) {
  u64 digest = tree.hollows + tree.hash_static_data();
  for (const Tree::Leaf& leaf : tree.leaves) digest += leaf.path;
  return digest;
}

// It is empty if the containers cannot be pickled, since the receivers may have their own.
nb::object pickle_containers(Tree& tree) {
  for (Tree::Leaf& leaf : tree.leaves) leaf.value = nb::int_(0);
  const nb::object containers = tree.rebuild();
  const nb::object plain = write_plain_pickle(containers);
  return plain.is_valid() ? plain : callback<"pickle_containers">(containers);
}

nb::object make_leaf(Array& array, nb::handle packed, nb::handle like) {
  Invocation maker(false);
  if (like) maker.x.classify(like);
  Operand made;
  Block block;
  if (array.bytes() > kLongestCopiedLeaf || array.dtype == Dtype::opaque) {
    made.holder = wrap_view(array, packed);
  } else {
    if (!(block = allocate_block(array.bytes()))) throw std::bad_alloc();
    copy_bytes(block.get(), array.data, array.bytes());
    array.data = block.get();
  }
  return maker.fresh_result(made, array, block);
}

}  // namespace

nb::object pack_tree(Tree& tree, Limits limits) {
  struct Source {
    Source() {}  // Not zeroed: an array is a kilobyte.
    Operand x;
    Array array;
  };
  std::vector<Source> sources(tree.leaves.size());
  for (size_t index = 0; auto& [x, array] : sources)
    x.read(tree.leaves[index++].value, limits, array);
  const nb::object containers = pickle_containers(tree);
  const PackedHead head{digest_of_keys(tree), std::ssize(sources),
                        PyBytes_GET_SIZE(containers.ptr())};
  const i64 pickle_start = sizeof head + head.leaves * sizeof(PackedEntry);
  std::vector<PackedEntry> entries;
  entries.reserve(head.leaves);
  i64 end = pickle_start + head.pickle_bytes;
  for (const auto& [x, array] : sources) {
    const i64 description = round_up(end, 8);
    const i64 data = round_up(description + 8 * array.description_words(), kLeafAlignment);
    entries.push_back({tree.leaves[entries.size()].path, description, data});
    end = data + array.bytes();
  }
  if (end > limits.max_bytes) raise_from_callback<"oversized_tree">(end, limits.max_bytes);
  const nb::object packed = own(PyBytes_FromStringAndSize(nullptr, end));
  char* const start = PyBytes_AS_STRING(packed.ptr());
  for (size_t index = 0; const auto& [x, array] : sources) {
    const PackedEntry& entry = entries[index++];
    array.describe(reinterpret_cast<i64*>(start + entry.description));
    if (array.bytes() > 0) View(array).read(0, array.bytes(), start + entry.data);
  }
  std::ranges::sort(entries, {}, &PackedEntry::path);
  if (std::ranges::adjacent_find(entries, {}, &PackedEntry::path) != entries.end()) {
    throw nb::value_error("two keys of the tree cannot be told apart by their repr");
  }
  std::memcpy(start, &head, sizeof head);
  std::ranges::copy(entries, reinterpret_cast<PackedEntry*>(start + sizeof head));
  std::memcpy(start + pickle_start, PyBytes_AS_STRING(containers.ptr()), head.pickle_bytes);
  return packed;
}

nb::object unpack_tree(nb::handle packed, nb::handle like) {
  Memory memory;
  if (!read_memory(packed, memory)) throw nb::type_error("expected a tree's bytes");
  const auto head = read_as<PackedHead>(memory.data);
  const std::span entries(reinterpret_cast<const PackedEntry*>(memory.data + sizeof head),
                          head.leaves);
  std::optional<Tree> tree;
  const bool is_alike = like && digest_of_keys(tree.emplace(like)) == head.digest;
  if (!is_alike && head.pickle_bytes == 0) {
    throw nb::type_error(
        "the root's tree has a container that cannot be pickled; pass a tree with the same keys as "
        "x on every rank");
  }
  if (!is_alike)
    tree.emplace(unpickle(
        {reinterpret_cast<const char*>(std::to_address(entries.end())), size_t(head.pickle_bytes)},
        {}));
  for (Tree::Leaf& leaf : tree->leaves) {
    const auto entry = std::ranges::lower_bound(entries, leaf.path, {}, &PackedEntry::path);
    if (entry == entries.end() || entry->path != leaf.path) {
      throw nb::type_error("a key or a container of the root's tree has changed in being pickled");
    }
    Array array;
    array.take_spec(Description(reinterpret_cast<const i64*>(memory.data + entry->description)));
    array.lay_over(memory.data + entry->data);
    leaf.value = make_leaf(array, packed, is_alike ? nb::handle(leaf.value) : nb::handle());
  }
  return tree->rebuild();
}

}  // namespace rankmesh
