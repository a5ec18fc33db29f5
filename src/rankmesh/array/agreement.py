"""Making sure that all ranks make the same call on sharded arrays, before anything moves."""

import contextlib
import hashlib
import pickle
from collections.abc import Iterator

from rankmesh._native import find_site
from rankmesh.buffers.buffer import pickle_fully
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.calls import table_of_calls
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.engines.network.collectives.hashes import hash_of
from rankmesh.errors import Error, MismatchError


def agree(comm: Communicator, call: str, *details: object) -> int:
    """Returns a tag that only this call's messages have. `details` are compared, and not shown."""
    record_hash = hash_of(repr((call, details)).encode())
    if comm.all_reduce(record_hash, "max").tobytes() == record_hash.tobytes():
        return int(record_hash[0]) % 2**62
    variant = hashlib.blake2b(repr(details).encode(), digest_size=3).hexdigest()
    everyone = comm.all_gather_object((call, variant, name_site(*find_site())))
    looks_alike = len({text for text, _, _ in everyone}) == 1
    calls = {
        rank: (f"{text} with blocks #{mark}" if looks_alike else text, site)
        for rank, (text, mark, site) in enumerate(everyone)
    }
    listing = table_of_calls(calls, comm.group.ranks)
    error = MismatchError(f"ranks disagree on a call on sharded arrays of {comm.name!r}\n{listing}")
    error._follows_refusal = any(_REFUSED in text for text, _, _ in everyone)
    raise error


_REFUSED = ", refused with "


@contextlib.contextmanager
def refusing(comm: Communicator, name: str) -> Iterator[None]:
    """Goes around what precedes `agree`, so that the others hear of this rank's error."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        with contextlib.suppress(Error, ValueError):
            agree(comm, f"{name}{_REFUSED}{name_error(error)}")
        raise


def _portable(error: Exception) -> Exception:
    """An exception may not survive pickling, which is how the other ranks get it."""
    try:
        pickle.loads(pickle_fully(error))
    except Exception:
        substitute = RuntimeError(f"the function raised {name_error(error)}")
        substitute.__cause__ = error
        return substitute
    return error


@contextlib.contextmanager
def sharing_errors(comm: Communicator) -> Iterator[None]:
    """If any rank raises an error inside, all raise that of the first such rank."""
    own = None
    try:
        yield
    except Error:
        raise
    except Exception as error:
        own = _portable(error)
    for rank, found in enumerate(comm.all_gather_object(own)):
        if found:
            raised = own if own and rank == comm.rank else found
            raised.add_note(f"Raised on rank {comm.group[rank]}.")
            raise raised
