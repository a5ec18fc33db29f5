// Pickles of small, plain data: None, numbers, strings and bytes, in tuples, lists and dicts.
//
// That is most of what programs send, and the pickle module spends several times as long on setting
// up as on such data. The bytes are the very same as its protocol 5 gives.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace rankmesh {

// Both give null for anything else, and run none of the program's code.
nanobind::object write_plain_pickle(nanobind::handle object);
nanobind::object read_plain_pickle(std::string_view data);

}  // namespace rankmesh
