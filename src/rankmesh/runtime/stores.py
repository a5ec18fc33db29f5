"""Where processes that someone else started leave word for each other."""

import os
import time
from pathlib import Path
from typing import Protocol

from rankmesh import errors


class Store(Protocol):
    def set(self, key: str, value: bytes, /) -> object: ...

    def get(self, key: str, /) -> bytes:
        """Blocks until the key is set."""


class DirectoryStore:
    def __init__(self, directory: str | os.PathLike[str], deadline: float) -> None:
        self._directory = Path(directory)
        self._deadline = deadline
        self._directory.mkdir(parents=True, exist_ok=True)

    def set(self, key: str, value: bytes) -> None:
        draft = self._directory / f".{key}.{os.getpid()}"
        draft.write_bytes(value)
        draft.replace(self._directory / key)

    def get(self, key: str) -> bytes:
        while True:
            try:
                return (self._directory / key).read_bytes()
            except FileNotFoundError:
                if time.monotonic() > self._deadline:
                    raise errors.TimeoutError(
                        f"connect timed out waiting for rank 0 in {self._directory}", [0]
                    ) from None
                time.sleep(0.01)

    def delete(self, key: str) -> None:
        (self._directory / key).unlink(missing_ok=True)
