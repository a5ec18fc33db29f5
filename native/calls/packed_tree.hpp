// A tree as one array of bytes, which a rank can receive without knowing that it is a tree.
//
// After a head comes a pickle of the containers with no leaves. Then each leaf has its path, its
// description and its data, in the order of the root's tree.
#pragma once

#include "calls/tree.hpp"

namespace rankmesh {

nb::object pack_tree(const Tree& tree, Limits limits);  // Gives a NumPy array.
// If `like` has the same keys, it gives the containers, and each leaf's kind of array. `tree` is
// null, or `like` taken apart, which this uses up.
nb::object unpack_tree(nb::handle packed, nb::handle like, std::shared_ptr<Tree> tree);

}  // namespace rankmesh
