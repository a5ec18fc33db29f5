"""native/xla/abi.hpp must agree with the header of the installed jaxlib."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "native"
HEAD = {"head.struct_size": "struct_size", "head.extensions": "extension_start"}
LIST = HEAD | {"count": "size", "types": "types"}
# Each of our structs, XLA's name for it, and the same for its fields.
STRUCTS = [
    ("Extension", "MetadataBase", {"struct_size": "struct_size", "type": "type", "next": "next"}),
    ("Version", "Api_Version", HEAD | {name: name for name in ("major_version", "minor_version")}),
    ("Metadata", "Metadata", {"version": "api_version", "traits": "traits"}),
    ("MetadataExtension", "Metadata_Extension", {"base": "extension_base", "metadata": "metadata"}),
    ("NewError", "Error_Create_Args", HEAD | {"message": "message", "code": "errc"}),
    ("Api", "Api", {"version": "api_version", "make_error": "XLA_FFI_Error_Create"}),
    ("Buffer", "Buffer", {"data": "data"}),
    ("Buffers", "Args", LIST | {"items": "args"}),
    ("Buffers", "Rets", LIST | {"items": "rets"}),
    ("Scalar", "Scalar", {"value": "value"}),
    ("Attributes", "Attrs", LIST | {"items": "attrs"}),
    (
        "CallFrame",
        "CallFrame",
        HEAD | {"api": "api", "arguments": "args", "results": "rets", "attributes": "attrs"},
    ),
]
CLAIMS = [
    "kMajorVersion == XLA_FFI_API_MAJOR",
    "kOldestMinorVersion <= XLA_FFI_API_MINOR",
    "kMetadataExtension == XLA_FFI_Extension_Metadata",
    "kUnknownError == XLA_FFI_Error_Code_UNKNOWN",
    "sizeof(CallFrame) <= XLA_FFI_CallFrame_STRUCT_SIZE",
    "offsetof(NewError, code) + sizeof(int) == XLA_FFI_Error_Create_Args_STRUCT_SIZE",
]


@pytest.mark.needs("jaxlib")
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_our_declarations_match_jaxlibs():
    claims = list(CLAIMS)
    for ours, theirs, fields in STRUCTS:
        for own, other in fields.items():
            claims.append(f"offsetof({ours}, {own}) == offsetof(XLA_FFI_{theirs}, {other})")
            claims.append(f"sizeof({ours}().{own}) == sizeof(XLA_FFI_{theirs}().{other})")
    source = '#include "xla/abi.hpp"\n#include "xla/ffi/api/c_api.h"\n'
    source += "using namespace rankmesh::xla;\n"
    # Its own name differs between releases.
    source += "using XLA_FFI_MetadataBase = decltype(XLA_FFI_Metadata_Extension::extension_base);\n"
    source += "".join(f"static_assert({claim});\n" for claim in claims)
    include = Path(find_spec("jaxlib").submodule_search_locations[0], "include")
    command = ["c++", "-std=c++20", "-fpermissive", "-fsyntax-only", "-xc++", "-"]
    done = subprocess.run(
        [*command, f"-I{NATIVE}", f"-I{include}"],
        input=source,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
