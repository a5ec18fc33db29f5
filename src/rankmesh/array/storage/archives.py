"""Reading .npz files."""

import contextlib
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import IO, Any, Self, Unpack

from rankmesh.array.agreement import agree, sharing_errors
from rankmesh.array.making import Maker, Placing
from rankmesh.array.npy import read_header
from rankmesh.array.sharded import ShardedArray
from rankmesh.array.storage.checksums import Part, joined
from rankmesh.array.storage.loading import load_array
from rankmesh.array.storage.zip_records import data_offset
from rankmesh.comm.communicator import Communicator


class Archive(Mapping[str, ShardedArray]):
    """The arrays of a .npz file, which `load` gives. Looking one up reads it, and is collective.

    The file stays open until `close`, so a later save under its name changes nothing here.
    """

    __module__ = "rankmesh.array"
    __eq__, __hash__ = object.__eq__, object.__hash__  # A mapping's would read every array.

    def __init__(self, comm: Communicator, path: str, file: IO[bytes], placing: Placing) -> None:
        self._comm, self._path, self._file, self._placing = comm, path, file, placing
        self._close = weakref.finalize(self, file.close)
        names = None
        with sharing_errors(self._comm), _naming(path):
            if self._comm.rank == 0:
                self._zip = zipfile.ZipFile(file)
                names = {name.removesuffix(".npy"): name for name in self._zip.namelist()}
        self._names: dict[str, str] = self._comm.broadcast_object(names)

    @property
    def files(self) -> list[str]:
        """The arrays' names."""
        return list(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __repr__(self) -> str:
        return f"<Archive {self._path!r} of {self.files}>"

    def __getitem__(self, name: str) -> ShardedArray:
        return self.load(name)

    def load(self, name: str, **placing: Unpack[Placing]) -> ShardedArray:
        """One array. `split`, `sizes` and `ghost` take the place of those given to `ra.load`."""
        comm, label = self._comm, f"{name!r} in {self._path}"
        agree(comm, f"load({label})")
        if name not in self._names:
            raise KeyError(f"{self._path} has no {name!r}, only {self.files}")
        found = stream = None
        with contextlib.ExitStack() as stack:
            with sharing_errors(comm), _naming(label):
                if self._file.closed:
                    raise ValueError(f"{self._path} has been closed")
                if comm.rank == 0:
                    member = self._zip.getinfo(self._names[name])
                    stream = stack.enter_context(self._zip.open(member))
                    header = read_header(stream, label, member.file_size)
                    found = member, header, data_offset(self._file, member.header_offset)
            member, header, start = comm.broadcast_object(found)
            inherited = _that_fits(self._placing, len(header.shape))
            if "split" in placing:
                inherited.pop("sizes", None)
            maker = Maker("load", **inherited | placing)
            with maker.checking():
                if maker.ranks.comm.group != comm.group:
                    raise ValueError(f"over must have the ranks that opened {self._path}, in order")
            if member.compress_type != zipfile.ZIP_STORED:  # It can only be read from its start.
                with _naming(label):
                    array, _ = load_array(maker, label, header, stream, is_stream=True)
                    with sharing_errors(comm):
                        while stream and stream.read(2**20):  # At its end, zipfile checks the CRC.
                            pass
                return array
        moved = header._replace(offset=start + header.offset)
        array, own = load_array(maker, label, moved, self._file, is_summed=True)
        parts = comm.gather_object(own)
        with sharing_errors(comm):
            if parts is not None:
                end = moved.offset + array.nbytes
                rest = self._part(start, moved.offset), self._part(end, start + member.file_size)
                if joined({*parts, *rest}) != member.CRC:  # The set counts replicas once.
                    raise ValueError(f"{label} is damaged: its checksum is wrong")
        return array

    def _part(self, start: int, stop: int) -> Part:
        self._file.seek(start)
        return Part.of(start, self._file.read(stop - start))

    def close(self) -> None:
        """Closes the file. Arrays that were read stay as they are."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


@contextlib.contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{label} is truncated or damaged: {error}") from None


def _that_fits(placing: Placing, ndim: int) -> Placing:
    """One placing serves all arrays of a file, so a cut along an axis that one lacks moves."""
    fitted, split = placing.copy(), placing.get("split", 0)

    def nearest(axis: Any) -> Any:
        if not isinstance(axis, Integral):
            return axis
        return min(max(int(axis), -ndim), ndim - 1) if ndim else None

    if isinstance(split, Mapping):
        fitted["split"] = {name: nearest(axis) for name, axis in split.items()}
    else:
        fitted["split"] = nearest(split)
    if fitted["split"] != split:
        fitted.pop("sizes", None)
    if isinstance(ghost := placing.get("ghost"), list | tuple) and len(ghost) != ndim:
        del fitted["ghost"]
    return fitted
