#include "calls/tree.hpp"

#include "python/callbacks.hpp"
#include "python/numpy.hpp"

namespace rankmesh {
namespace {

constexpr int kDeepestTree = 100;

// The classes of the latest arrays that Python was asked about.
PyObject* array_classes[4];

bool is_known_leaf(nb::handle object) {
  PyObject* const given = object.ptr();
  return is_ndarray(object) || PyFloat_CheckExact(given) || PyLong_CheckExact(given) ||
         std::ranges::find(array_classes, object.type().ptr()) != std::end(array_classes);
}

// Its keys, its children and how to rebuild it, or null for a leaf.
[[gnu::noinline]] nb::object open_in_python(nb::handle object) {
  if (callback<"is_array">(object).is(Py_True)) {
    static size_t next = 0;
    Py_XSETREF(array_classes[next++ % std::size(array_classes)], object.type().inc_ref().ptr());
    return {};
  }
  const nb::object opened = callback<"open_node">(object);
  return opened.is_none() ? nb::object() : opened;
}

u64 hash_text(u64 hash, std::string_view text) {
  size_t at = 0;
  for (; at + 8 <= text.size(); at += 8) hash = mix(hash, read_as<u64>(text.data() + at));
  u64 rest = 0;
  for (; at < text.size(); ++at) rest = rest << 8 | u8(text[at]);
  return mix(mix(mix(hash, rest), text.size()), 0);
}

u64 extend_path(u64 path, i64 index) { return mix(mix(mix(path, 1), index), 0); }

bool is_ascii(nb::handle key) {
  return PyUnicode_CheckExact(key.ptr()) && PyUnicode_IS_ASCII(key.ptr());
}

// `sort` tells a string from the repr of something else.
u64 extend_path(u64 path, nb::handle ascii, int sort) {
  return hash_text(mix(path, sort), {static_cast<char*>(PyUnicode_DATA(ascii.ptr())),
                                     size_t(PyUnicode_GET_LENGTH(ascii.ptr()))});
}

}  // namespace

u64 Tree::path_below(u64 path, nb::handle key) {
  constexpr int kRepr = 2, kString = 3;
  if (is_ascii(key)) return extend_path(path, key, kString);
  if (i64 index; read_short_int(key.ptr(), index)) return extend_path(path, index);
  is_plain = false;
  const nb::object plain = callback<"plain_key">(key);
  if (is_ascii(plain)) return extend_path(path, plain, kString);
  if (i64 index; read_short_int(plain.ptr(), index)) return extend_path(path, index);
  return extend_path(path, own(PyObject_ASCII(plain.ptr())), kRepr);
}

bool is_tree(nb::handle object) {
  if (is_known_leaf(object) || object.is_none()) return false;
  if (PyDict_Check(object.ptr())) return true;
  return !PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr()) &&
         open_in_python(object).is_valid();
}

Tree::Tree(nb::handle root) {
  const size_t children = PyDict_CheckExact(root.ptr())   ? PyDict_GET_SIZE(root.ptr())
                          : PyList_CheckExact(root.ptr()) ? PyList_GET_SIZE(root.ptr())
                                                          : 0;
  nodes_.reserve(children + 16);
  leaves.reserve(children + 16);
  add(root, {}, 0, 0);
}

// Python may run for any key or child, and change a container. So each is kept, and counted.
void Tree::add(nb::handle object, nb::handle key, u64 path, int depth) {
  if (depth > kDeepestTree)
    throw nb::value_error("the tree is over 100 levels deep, or holds itself");
  PyObject* const given = object.ptr();
  const size_t index = nodes_.size();
  nodes_.push_back({nb::borrow(key), {}, Sort::none, 0, path});
  Py_ssize_t children = 0;
  if (PyDict_CheckExact(given)) {
    nodes_[index].sort = Sort::dict;
    PyObject *name, *child;
    for (Py_ssize_t position = 0; PyDict_Next(given, &position, &name, &child); ++children) {
      const nb::object kept[] = {nb::borrow(name), nb::borrow(child)};
      add(child, name, path_below(path, name), depth + 1);
    }
  } else if (PyList_CheckExact(given) || PyTuple_CheckExact(given)) {
    nodes_[index].sort = PyList_CheckExact(given) ? Sort::list : Sort::tuple;
    for (; children < PySequence_Fast_GET_SIZE(given); ++children) {
      add(nb::borrow(PySequence_Fast_ITEMS(given)[children]), {}, extend_path(path, children),
          depth + 1);
    }
  } else if (!object.is_none()) {
    const nb::object opened = is_known_leaf(object) ? nb::object() : open_in_python(object);
    nodes_[index].sort = opened.is_valid() ? Sort::other : Sort::leaf;
    if (!opened.is_valid()) {
      layout = mix(layout, path);
      return leaves.push_back({nb::borrow(object), path});
    }
    is_plain = false;
    nodes_[index].opened = opened;
    const nb::object keys = opened[0], below = opened[1];
    const nb::tuple names{nb::handle(keys)}, values{nb::handle(below)};
    for (; children < Py_ssize_t(names.size()); ++children) {
      add(values[children], {}, path_below(path, names[children]), depth + 1);
    }
  }
  nodes_[index].children = children;
  layout = mix(mix(layout, path), u64(nodes_[index].sort));
  if (children == 0) hollows += mix(mix(path, object.is_none()), 0);
}

u64 Tree::hash_static_data() const {
  u64 hash = 0;
  for (const Node& node : nodes_) {
    if (node.sort != Sort::other || nb::object(node.opened[3]).is_none()) continue;
    const auto text = nb::cast<nb::bytes>(callback<"describe_static">(node.opened));
    hash += hash_text(node.path, {text.c_str(), text.size()});
  }
  return hash;
}

void Tree::require_distinct_paths() const {
  if (is_plain) return;
  std::vector<u64> paths;
  for (const Leaf& leaf : leaves) paths.push_back(leaf.path);
  std::ranges::sort(paths);
  if (std::ranges::adjacent_find(paths) != paths.end()) {
    throw nb::value_error("two keys of the tree cannot be told apart by their repr");
  }
}

nb::object Tree::rebuild(nb::handle every_leaf) const {
  Cursor at{nodes_.data(), leaves.data(), every_leaf};
  return rebuild(at);
}

nb::object Tree::rebuild(Cursor& at) {
  const Node& node = *at.node++;
  if (node.sort == Sort::leaf)
    return nb::borrow(at.every_leaf ? at.every_leaf : nb::handle(at.leaf++->value));
  if (node.sort == Sort::none) return nb::none();
  if (node.sort == Sort::dict) {
    nb::dict made;
    for (Py_ssize_t child = 0; child < node.children; ++child) {
      const nb::handle key = at.node->key;
      if (PyDict_SetItem(made.ptr(), key.ptr(), rebuild(at).ptr()) != 0) throw nb::python_error();
    }
    return made;
  }
  nb::list made;
  for (Py_ssize_t child = 0; child < node.children; ++child) made.append(rebuild(at));
  if (node.sort == Sort::other) return call_python(nb::object(node.opened[2]), made);
  return node.sort == Sort::list ? nb::object(made) : nb::object(nb::tuple(made));
}

}  // namespace rankmesh
