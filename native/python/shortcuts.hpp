// The short way in, for calls on plain NumPy arrays and PyTorch tensors.
//
// A shortcut accepts only what is plainly right. For anything else it returns NotImplemented before
// starting, and the general path handles the call or words the error. If the call lingers or fails,
// the shortcut hands the operation to the `_linger` method of its owner, the communicator. An
// asynchronous call goes to `_hand_back` as soon as it has started.
#pragma once

#include "python/handles.hpp"

namespace rankmesh {
namespace shortcut {

nb::object barrier(TeamHandle& self, nb::handle owner);
nb::object all_reduce(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name,
                      nb::handle out);
nb::object reduce(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name, nb::handle out,
                  nb::handle root);
nb::object reduce_scatter(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle name,
                          nb::handle out, nb::handle counts);
nb::object broadcast(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                     nb::handle out);
nb::object scatter(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                   nb::handle out);
nb::object all_gather(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle out);
nb::object gather(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle root,
                  nb::handle out);
nb::object all_to_all(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle out,
                      nb::handle counts, nb::handle recv_counts);
nb::object send(TeamHandle& self, nb::handle owner, nb::handle x, nb::handle dest, nb::handle tag,
                nb::handle lane);
nb::object recv(TeamHandle& self, nb::handle owner, nb::handle source, nb::handle tag,
                nb::handle out, nb::handle any, nb::handle lane);

}  // namespace shortcut

void set_tensor_hook(nb::callable hook);

}  // namespace rankmesh
