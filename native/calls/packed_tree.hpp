// A tree as one array of bytes, which a rank can receive without knowing that it is a tree.
//
// After a head come an entry for each leaf, a pickle of the containers with no leaves, and then
// each leaf's description and data.
#pragma once

#include "calls/tree.hpp"

namespace rankmesh {

nb::object pack_tree(Tree& tree, Limits limits);  // Gives bytes, and uses the tree up.
// If `like` has the same keys, it gives the containers, and each leaf's kind of array.
nb::object unpack_tree(nb::handle packed, nb::handle like);

}  // namespace rankmesh
