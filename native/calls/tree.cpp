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
  for (size_t at = 0; at < text.size(); at += 8) {
    u64 word = 0;
    std::memcpy(&word, text.data() + at, std::min<size_t>(8, text.size() - at));
    hash = mix(hash, word);
  }
  return mix(mix(hash, text.size()), 0);
}

u64 extend_path(u64 path, i64 index) { return mix(mix(mix(path, 1), index), 0); }

u64 extend_path(u64 path, nb::handle key) {
  if (i64 index; read_short_int(key.ptr(), index)) return extend_path(path, index);
  const bool is_ascii = PyUnicode_CheckExact(key.ptr()) && PyUnicode_IS_ASCII(key.ptr());
  const nb::object plain = is_ascii ? nb::borrow(key) : callback<"plain_key">(key);
  if (i64 index; !is_ascii && read_short_int(plain.ptr(), index)) return extend_path(path, index);
  const bool is_text = PyUnicode_CheckExact(plain.ptr()) && PyUnicode_IS_ASCII(plain.ptr());
  const nb::object text = is_text ? plain : own(PyObject_ASCII(plain.ptr()));
  return hash_text(mix(path, 2 + is_text), {static_cast<char*>(PyUnicode_DATA(text.ptr())),
                                            size_t(PyUnicode_GET_LENGTH(text.ptr()))});
}

}  // namespace

bool is_tree(nb::handle object) {
  if (is_known_leaf(object) || object.is_none()) return false;
  if (PyDict_Check(object.ptr())) return true;
  return !PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr()) &&
         open_in_python(object).is_valid();
}

Tree::Tree(nb::handle root) {
  nodes_.reserve(16);
  leaves.reserve(16);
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
      add(child, name, extend_path(path, name), depth + 1);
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
    if (!opened.is_valid()) return leaves.push_back({nb::borrow(object), path});
    nodes_[index].opened = opened;
    const nb::object keys = opened[0], below = opened[1];
    const nb::tuple names{nb::handle(keys)}, values{nb::handle(below)};
    for (; children < Py_ssize_t(names.size()); ++children) {
      add(values[children], {}, extend_path(path, nb::handle(names[children])), depth + 1);
    }
  }
  nodes_[index].children = children;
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

nb::object Tree::rebuild() const {
  Cursor at{nodes_.data(), leaves.data()};
  return rebuild(at);
}

nb::object Tree::rebuild(Cursor& at) {
  const Node& node = *at.node++;
  if (node.sort == Sort::leaf) return at.leaf++->value;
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
