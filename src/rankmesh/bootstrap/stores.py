"""Key-value stores, through which processes that someone else started find each other."""

import os
from pathlib import Path
from typing import Protocol


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes:
        """Blocks until the key is set."""


def look_up(store: Store, key: str) -> bytes:
    """Empty if the key is not set yet, where a store can tell.

    Torch's can, and their `get` would be deaf to Ctrl-C and to the `timeout` setting.
    """
    if hasattr(store, "check") and not store.check([key]):
        return b""
    return bytes(store.get(key))


class DirectoryStore:
    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = Path(directory).absolute()
        self._directory.mkdir(parents=True, exist_ok=True)

    def set(self, key: str, value: bytes) -> None:
        draft = self._directory / f".{key}.{os.urandom(8).hex()}"
        draft.write_bytes(value)
        draft.replace(self._directory / key)

    def get(self, key: str) -> bytes:
        """Empty if the key is not set yet."""
        try:
            return (self._directory / key).read_bytes()
        except FileNotFoundError:
            return b""

    def delete(self, key: str) -> None:
        (self._directory / key).unlink(missing_ok=True)
