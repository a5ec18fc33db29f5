// Nested containers of arrays and numbers, as a list of leaves and back.
//
// Dicts, lists and tuples are opened here. rankmesh/buffers/trees.py opens any other container.
#pragma once

#include <vector>

#include "calls/operand.hpp"

namespace rankmesh {

// For a call's `x`, where a list or a tuple is an array.
bool is_tree(nb::handle object);

class Tree {
 public:
  struct Leaf {
    nb::object value;  // `rebuild` takes whatever is here by then.
    u64 path;          // A hash of the keys that lead to it, the same in every process.
  };

  explicit Tree(nb::handle root);
  nb::object rebuild(nb::handle every_leaf = {}) const;
  void require_distinct_paths() const;
  u64 hash_static_data() const;  // Of what registered pytrees hold beside their children.

  std::vector<Leaf> leaves;
  u64 hollows = 0;  // A hash of the paths that end in None or in an empty container.
  u64 layout = 0;   // A hash of all containers and keys, which depends on their order too.
  // It has only dicts, lists and tuples, with keys that are ASCII or small ints. `layout` then
  // stands for all but its leaves.
  bool is_plain = true;

 private:
  enum class Sort : u8 { leaf, none, dict, list, tuple, other };
  struct Node {
    nb::object key, opened;  // The second is of an `other`.
    Sort sort;
    Py_ssize_t children;
    u64 path;
  };
  struct Cursor {
    const Node* node;
    const Leaf* leaf;
    nb::handle every_leaf;
  };

  void add(nb::handle object, nb::handle key, u64 path, int depth);
  u64 path_below(u64 path, nb::handle key);
  static nb::object rebuild(Cursor& at);

  std::vector<Node> nodes_;  // Each ahead of its children.
};

}  // namespace rankmesh
